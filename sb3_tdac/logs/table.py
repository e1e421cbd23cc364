"""A table with a row for each decision, as the arguments of ``Transitions``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac.core.errors import check_choice
from sb3_tdac.core.spaces import take
from sb3_tdac.logs.cells import Cells
from sb3_tdac.logs.columns import check_size
from sb3_tdac.logs.frames import as_observations, find_series, read_column
from sb3_tdac.logs.layout import Layout
from sb3_tdac.logs.steps import TableSteps, link_rows, marked
from sb3_tdac.logs.table_actions import read_actions, read_chances, read_masks


class Roles(NamedTuple):
    """The columns that ``Transitions.from_dataframe`` takes: at first their names, and then their ``Cells``."""

    observation: Any
    action: Any
    infos: Any
    action_masks: Any
    reward: Any
    episode: Any
    time: Any
    terminated: Any
    propensity: Any
    cluster: Any


_SINGLE = Roles._fields[4:]  # those that are one column at most


def read_table(table: Any, roles: Roles, gaps: str, action_type: str | None) -> tuple[dict, Layout, np.ndarray]:
    """The arguments, what their numbers stand for, and each row's weight."""
    check_choice("gaps", gaps, ("error", "skip", "join"))
    if action_type is not None:
        check_choice("action_type", action_type, ("label", "amount"))
    found = _find_columns(table, roles)
    is_unlinked = not (found.observation or found.episode or found.time or found.terminated)
    is_one_off = roles.terminated is True or is_unlinked
    columns = []
    entries = []
    for cells in found.observation:
        column, own = read_column(cells)
        columns.append(column)
        entries.append(own)
    actions, action_space, labels = read_actions(found.action, action_type)
    layout = Layout(columns, [cells.name for cells in found.action], labels, action_type)
    check_size(len(actions), len(layout.entry_names), len(labels))
    contents = {cells: cells.numbers() for cells in [found.reward, *found.infos]}
    infos = {cells.name: contents[cells] for cells in found.infos}
    contents |= zip(found.observation + found.action, [*entries, *actions.reshape(len(actions), -1).T], strict=True)
    if found.propensity:
        contents[found.propensity] = read_chances(found.propensity, action_space)
    decided = ~found.action[0].missing
    steps = link_rows(contents, decided, found.episode, found.time, found.terminated, is_one_off, gaps)
    if found.terminated and not steps.weights.any():
        raise ValueError(
            f"Only the rows that {found.terminated.name!r} marks can be used, since no other row has a next row in its "
            "episode, so every episode would seem to end at once. Give each episode its later rows. If each row is a "
            "decision with no later effects, pass terminated=True."
        )
    for cells in filter(None, [*found.action, found.reward, found.propensity, found.terminated, *found.infos]):
        cells.require(marked(steps.rows, len(actions)))
    now, following = (
        as_observations(columns, [own[rows] for own in entries], len(rows)) for rows in (steps.rows, steps.successors)
    )
    arguments = {
        "observations": now,
        "actions": actions[steps.rows],
        "rewards": contents[found.reward][steps.rows],
        "next_observations": following,
        "terminations": steps.terminations,
        "truncations": steps.truncations,
        "episode_ids": steps.episode_ids,
        "episode_starts": steps.starts,
        "infos": take(infos, steps.rows),
        "observation_space": spaces.Box(-np.inf, np.inf, now.shape[1:], np.float64),
        "action_space": action_space,
    }
    if found.propensity:
        arguments["behavior_log_probs"] = np.log(contents[found.propensity][steps.rows])
    if found.cluster:
        arguments["cluster_ids"] = _clusters(found.cluster, steps)
    if found.action_masks:
        masks = read_masks(found.action_masks, actions, labels, decided)
        arguments |= {"action_masks": masks[steps.rows], "next_action_masks": masks[steps.successors]}
    return arguments, layout, steps.weights


def _clusters(cluster: Cells, steps: TableSteps) -> np.ndarray:
    numbers, ids = cluster.ids()
    moves = (np.diff(numbers[steps.rows]) != 0) & (steps.episode_ids[1:] == steps.episode_ids[:-1])
    if moves.any():
        cluster.refuse(
            marked(steps.rows[1:][moves], len(numbers)),
            "but its episode's row before has another, so the episode is in two clusters. Give each episode one. "
            "If each row is a decision with no later effects, pass terminated=True.",
        )
    return ids[numbers[steps.rows]]


def _find_columns(table: Any, roles: Roles) -> Roles:
    """Without the empty rows."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"The table is a {type(table).__name__}. Pass a pandas DataFrame, as from pd.read_csv(path).")
    if roles.terminated is True:
        if roles.episode is not None:
            raise ValueError(
                f"terminated=True makes each row an episode of its own, so {roles.episode!r} cannot name episodes. If "
                "its rows belong together, pass it as cluster."
            )
        roles = roles._replace(terminated=None)
    observed, acted, infos = map(_listed, roles[:3])
    _check_roles(observed, acted, roles)
    single = roles[4:]
    allowed = roles.action_masks or {}
    names = [*observed, *acted, *infos, *allowed.values(), *(name for name in single if name is not None)]
    found = {name: Cells(np.asarray(name).item(), find_series(table, name)) for name in names}
    if (empty := np.all([cells.missing for cells in found.values()], axis=0)).all():
        raise ValueError("The table has no rows, so there is nothing to learn from. Check how it was exported.")
    if empty.any():
        found = {name: Cells(cells.name, cells.series[~empty]) for name, cells in found.items()}
    listed = ([found[name] for name in group] for group in (observed, acted, infos))
    masks = {label: found[name] for label, name in allowed.items()}
    return Roles._make([*listed, masks, *map(found.get, single)])


def _listed(names: Any) -> list[str | int]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _check_roles(observed: list[str | int], acted: list[str | int], roles: Roles) -> None:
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
