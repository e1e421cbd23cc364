"""A table with a row for each decision, as the arguments of ``Transitions``."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac.core.errors import check_choice
from sb3_tdac.logs.cells import Cells
from sb3_tdac.logs.columns import check_size
from sb3_tdac.logs.frames import as_observations, find_series, read_column
from sb3_tdac.logs.layout import Layout
from sb3_tdac.logs.steps import TableSteps, link_rows
from sb3_tdac.logs.table_actions import read_actions, read_chances, read_masks

Name = str | int


class Roles(NamedTuple):
    """The names of the columns, as ``Transitions.from_dataframe`` takes them."""

    observation: Name | Sequence[Name]
    action: Name | Sequence[Name]
    infos: Name | Sequence[Name]
    action_masks: Mapping[Any, Name] | None
    reward: Name
    episode: Name | None
    time: Name | None
    terminated: Name | None
    propensity: Name | None
    cluster: Name | None


_SINGLE = Roles._fields[4:]


class _Found(NamedTuple):
    """The columns of :class:`Roles`, without the empty rows."""

    observed: list[Cells]
    acted: list[Cells]
    infos: list[Cells]
    allowed: dict[Any, Cells]
    reward: Cells
    episode: Cells | None
    time: Cells | None
    terminated: Cells | None
    propensity: Cells | None
    cluster: Cells | None


def read_table(table: Any, roles: Roles, gaps: str, action_type: str | None) -> tuple[dict, Layout, np.ndarray]:
    """The arguments, what their numbers stand for, and each row's weight."""
    check_choice("gaps", gaps, ("error", "skip", "join"))
    if action_type is not None:
        check_choice("action_type", action_type, ("label", "amount"))
    roles, one_off = _one_off(roles)
    found = _find_columns(table, roles)
    rewards, read = found.reward.numbers(), [read_column(cells) for cells in found.observed]
    columns, entries = [column for column, _ in read], [own for _, own in read]
    actions, action_space, labels = read_actions(found.acted, action_type)
    layout = Layout(columns, [cells.name for cells in found.acted], labels, action_type)
    check_size(len(rewards), len(layout.entry_names), len(labels))
    contents = dict(zip(found.observed, entries, strict=True)) | {found.reward: rewards}
    contents |= dict(zip(found.acted, actions.reshape(len(actions), -1).T, strict=True))
    contents |= {cells: cells.numbers() for cells in found.infos if cells not in contents}
    if found.propensity is not None:
        contents[found.propensity] = read_chances(found.propensity, action_space)
    steps = _link(found, contents, one_off, gaps)
    now, following = (
        as_observations(columns, [own[rows] for own in entries], len(rows)) for rows in (steps.rows, steps.successors)
    )
    arguments = {
        "observations": now,
        "actions": actions[steps.rows],
        "rewards": rewards[steps.rows],
        "next_observations": following,
        "terminations": steps.terminations,
        "truncations": steps.truncations,
        "behavior_log_probs": None if found.propensity is None else np.log(contents[found.propensity][steps.rows]),
        "episode_ids": steps.episode_ids,
        "episode_starts": steps.starts,
        "cluster_ids": _clusters(found.cluster, steps),
        "infos": {cells.name: cells.numbers()[steps.rows] for cells in found.infos},
        "observation_space": spaces.Box(-np.inf, np.inf, now.shape[1:], np.float64),
        "action_space": action_space,
    }
    if found.allowed:
        masks = read_masks(found.allowed, actions, labels, ~found.acted[0].missing)
        arguments |= {"action_masks": masks[steps.rows], "next_action_masks": masks[steps.successors]}
    return arguments, layout, steps.weights


def _one_off(roles: Roles) -> tuple[Roles, bool]:
    """Whether each row is a decision with no later effects, though no column says so."""
    if roles.terminated is not True:
        unlinked = roles.episode is None and roles.time is None and roles.terminated is None
        return roles, unlinked and not _listed(roles.observation)
    if roles.episode is not None:
        raise ValueError(
            f"terminated=True makes each row an episode of its own, so {roles.episode!r} cannot name episodes. If its "
            "rows belong together, pass it as cluster."
        )
    return roles._replace(terminated=None), True


def _link(found: _Found, contents: dict[Cells, np.ndarray], one_off: bool, gaps: str) -> TableSteps:
    decided, terminated = ~found.acted[0].missing, found.terminated
    steps = link_rows(contents, decided, found.episode, found.time, terminated, one_off, gaps)
    if terminated is not None and not steps.weights.any():
        raise ValueError(
            f"Only the rows that {terminated.name!r} marks can be used, since no other row has a next row in its "
            "episode, so every episode would seem to end at once. Give each episode its later rows. If each row is a "
            "decision with no later effects, pass terminated=True."
        )
    used = np.bincount(steps.rows, minlength=len(decided)) > 0
    for cells in filter(None, [*found.acted, found.reward, found.propensity, terminated, *found.infos]):
        cells.require(used)
    return steps


def _clusters(cluster: Cells | None, steps: TableSteps) -> np.ndarray | None:
    if cluster is None:
        return None
    numbers, ids = cluster.ids()
    moves = (np.diff(numbers[steps.rows]) != 0) & (steps.episode_ids[1:] == steps.episode_ids[:-1])
    if moves.any():
        cluster.refuse(
            np.isin(np.arange(len(numbers)), steps.rows[1:][moves]),
            "but its episode's row before has another, so the episode is in two clusters. Give each episode one. "
            "If each row is a decision with no later effects, pass terminated=True.",
        )
    return ids[numbers[steps.rows]]


def _find_columns(table: Any, roles: Roles) -> _Found:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"The table is a {type(table).__name__}. Pass a pandas DataFrame, as from pd.read_csv(path).")
    observed, acted, infos = map(_listed, roles[:3])
    _check_roles(observed, acted, roles)
    single, allowed = [getattr(roles, role) for role in _SINGLE], roles.action_masks or {}
    names = [*observed, *acted, *infos, *allowed.values(), *(name for name in single if name is not None)]
    found = {
        name: Cells(name.item() if isinstance(name, np.generic) else name, find_series(table, name)) for name in names
    }
    if (empty := np.all([cells.missing for cells in found.values()], axis=0)).all():
        raise ValueError("The table has no rows, so there is nothing to learn from. Check how it was exported.")
    if empty.any():
        found = {name: Cells(cells.name, cells.series[~empty]) for name, cells in found.items()}
    listed = ([found[name] for name in group] for group in (observed, acted, infos))
    masks = {label: found[name] for label, name in allowed.items()}
    return _Found._make([*listed, masks, *(None if name is None else found[name] for name in single)])


def _listed(names: Any) -> list[Name]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _check_roles(observed: list[Name], acted: list[Name], roles: Roles) -> None:
    for role in _SINGLE:
        if pd.api.types.is_list_like(name := getattr(roles, role)) or (name is None and role == "reward"):
            raise TypeError(f"{role} is a {type(name).__name__}. Give the name of one column of the table.")
    if not isinstance(roles.action_masks, Mapping | None):
        raise TypeError("action_masks is no dict. Give each action its yes/no column, as in {'call': 'has_phone'}.")
    if not acted:
        raise ValueError("action names no column, so no policy can be described. Name at least one.")
    outcomes = [*acted, roles.reward, roles.terminated, roles.propensity]
    if leaks := [name for name in observed if name in outcomes]:
        raise ValueError(
            f"Column {leaks[0]!r} is in the observation, but it is not known until the action is chosen, so no policy "
            "could use it. Leave it out, or add a column with its value one step earlier."
        )
    if repeated := [name for name in observed if observed.count(name) > 1]:
        raise ValueError(f"Column {repeated[0]!r} is named twice in the observation. Name it once.")
