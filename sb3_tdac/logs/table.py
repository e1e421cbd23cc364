"""A table with a row for each decision, as the arguments of ``Transitions``."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac.core.errors import check_choice, warn
from sb3_tdac.core.spaces import take
from sb3_tdac.logs.columns import MOST_ACTIONS, Label, Layout, check_size
from sb3_tdac.logs.frames import (
    FLAGS,
    MOST_LABELS,
    Cells,
    as_observations,
    commonest_cells,
    find_series,
    key_of,
    plain,
    read_column,
)
from sb3_tdac.logs.steps import TableSteps, link_rows, marked
from sb3_tdac.logs.support import warn_of_wild_actions

MOST_LISTED = 64  # distinct numbers in an action column, beyond which they are taken for amounts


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


def read_actions(acted: list[Cells], action_type: str | None) -> tuple[np.ndarray, spaces.Space, list[Label]]:
    """Labels, and numbers of which there are few, are a Discrete action. Other numbers are amounts."""
    for cells in acted:
        cells.require(bool(cells.missing.all()))
        if len(acted) > 1 and (cells.kind != "number" or action_type == "label"):
            cells.refuse(~cells.missing, "but an action in several columns must be amounts. Join them into one label.")
    if acted[0].kind != "number" and action_type != "amount":
        codes, spellings = acted[0].labels(MOST_ACTIONS)
        own = commonest_cells(acted[0], codes)  # Text keeps its padding, so that it matches the table's.
        labels = [own[at] if isinstance(own.get(at), str) else ways[0] for at, ways in enumerate(spellings)]
        return codes, spaces.Discrete(len(labels)), labels
    amounts = np.column_stack([cells.numbers() for cells in acted])
    distinct = np.unique(amounts[~np.isnan(amounts)])
    whole = (distinct == distinct.round()).all()
    few = len(distinct) <= (MOST_LISTED if whole else min(MOST_LISTED, len(amounts) / 2))
    if action_type == "label" or (action_type is None and len(acted) == 1 and few):
        return _listed_numbers(acted[0], amounts[:, 0], distinct, whole)
    if action_type is None and len(acted) == 1 and whole:
        warn(
            f"Column {acted[0].name!r} has {len(distinct):,} different whole numbers, which are taken for amounts, so "
            "that neighbours count as alike. If they only name categories, as ids do, values will be wrong: pass "
            "action_type='label'. If they are amounts, pass action_type='amount'.",
            "action_type",
        )
    for cells, column in zip(acted, amounts.T, strict=True):
        warn_of_wild_actions(cells.name, column, cells.series.index)
    return amounts, spaces.Box(np.nanmin(amounts, axis=0), np.nanmax(amounts, axis=0), dtype=np.float64), []


def _listed_numbers(
    cells: Cells, numbers: np.ndarray, distinct: np.ndarray, whole: bool
) -> tuple[np.ndarray, spaces.Space, list[Label]]:
    if len(distinct) > MOST_ACTIONS:
        raise ValueError(
            f"Column {cells.name!r} has {len(distinct):,} different actions, but the limit is {MOST_ACTIONS:,}. Group "
            "the rare ones, or pass action_type='amount' if they are amounts."
        )
    if cells.is_numeric and np.abs(distinct).max() >= 2**53:  # As floats, long ids would be rounded.
        exact = [int(value) for value in cells.values]
        codes, spellings = cells.groups(exact, sorted(exact))
        return codes, spaces.Discrete(len(spellings)), [ways[0] for ways in spellings]
    firsts = np.array(sorted({key_of(number): number for number in distinct[::-1]}.values()))
    labels: list[Label] = [int(number) if whole else float(number) for number in firsts]
    return firsts.searchsorted(numbers, side="right") - 1, spaces.Discrete(len(labels)), labels


def read_chances(propensity: Cells, action_space: spaces.Space) -> np.ndarray:
    chances = propensity.numbers()
    most = 1 + 1e-6 if isinstance(action_space, spaces.Discrete) else np.inf
    if (wrong := (chances <= 0) | (chances > most)).any():
        propensity.refuse(
            wrong,
            "which cannot be the probability of an action that was taken. Give one above 0 and at most 1, and not a "
            "percentage or a logarithm, or leave out propensity.",
        )
    return np.minimum(chances, 1) if most < np.inf else chances


def read_masks(allowed: dict[Any, Cells], codes: np.ndarray, labels: list[Label], decided: np.ndarray) -> np.ndarray:
    """``[row, action]``. A row that only ends an episode may leave its flags empty, and then its mask is not seen."""
    masks = np.ones((len(codes), len(labels)), bool)
    unseen = np.zeros(len(codes), bool)
    for label, cells in allowed.items():
        if (place := known_places(labels).get(key_of(label))) is None:
            raise ValueError(
                f"action_masks names the action {label!r}, but the table's list of actions is {labels[:20]}. Use one "
                "of those. Amounts cannot be masked."
            )
        cells.require(decided)
        masks[:, place] = cells.flags()
        unseen = unseen | cells.missing
        if (wrong := decided & (codes == place) & ~masks[:, place]).any():
            cells.refuse(wrong, f"but that row's action is {label!r}. The column must say where it was allowed.")
    return masks & ~unseen[:, None]


def known_places(labels: list[Label]) -> dict[str, int]:
    """The place of each label's key. Yes and no may be spelt in any way."""
    are_flags = [FLAGS.get(key_of(label)) for label in labels] == [False, True]
    places = {key_of(label): place for place, label in enumerate(labels)}
    return places | {key: int(flag) for key, flag in FLAGS.items() if are_flags}


def place_labels(used: list[Any], labels: list[Label]) -> tuple[np.ndarray, list[Label]]:
    """The place of each of ``used`` among ``labels``, to which those that are new are added."""
    places = known_places(labels)
    if all(type(label) is int for label in labels):  # Codes such as "01" were read as numbers.
        used = [int(label) if isinstance(label, str) and label.isdecimal() else label for label in used]
    new = {key_of(label): plain(label) for label in used if key_of(label) not in places}
    if len(new) > MOST_LABELS or (len(new) == len(used) > 1):
        raise ValueError(
            f"The policy takes {len(new):,} actions that the log never shows, such as {next(iter(new.values()))!r}, so "
            f"the log cannot speak for it. Make it choose among {labels[:20]}. If those are amounts, pass "
            "action_type='amount' to from_dataframe."
        )
    places |= {key: len(labels) + place for place, key in enumerate(new)}
    return np.array([places[key_of(label)] for label in used]), [*labels, *new.values()]
