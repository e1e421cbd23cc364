"""A table with a row for each decision, as the arguments of ``Transitions``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_tdac.logs.cells import Cells, key_of
from sb3_tdac.logs.layout import Column, Label, Layout
from sb3_tdac.logs.steps import link_rows

MOST_LISTED = 64  # distinct numbers in an action column, beyond which they are amounts

Name = str | int


class Roles(NamedTuple):
    """The names of the columns, as ``Transitions.from_dataframe`` takes them."""

    observation: Name | Sequence[Name]
    action: Name | Sequence[Name]
    reward: Name
    episode: Name | None
    time: Name | None
    terminated: Name | None
    propensity: Name | None


def read_table(table: Any, roles: Roles, gaps: str) -> tuple[dict[str, Any], Layout, dict[str, np.ndarray]]:
    """The arguments, what their numbers stand for, and each row's weight and whether it starts an episode."""
    observed, acted, (reward, episode, time, terminated, propensity) = _find_columns(table, roles)
    assert reward is not None
    rewards, (states, columns) = reward.numbers(), _observations(observed)
    actions, action_space, labels = _actions(acted)
    chances = None if propensity is None else _chances(propensity, action_space)
    layout = Layout(columns, [cells.name for cells in acted], labels)
    contents = dict(zip(observed, np.split(states, layout.ends[:-1], axis=1), strict=True))
    contents |= dict(zip(acted, actions.reshape(len(actions), -1).T, strict=True)) | {reward: rewards}
    if propensity is not None and chances is not None:
        contents[propensity] = chances
    steps = link_rows(contents, ~acted[0].missing, episode, time, terminated, gaps)
    if terminated is not None and not steps.weights.any():
        raise ValueError(
            f"Only the rows that {terminated.name!r} marks can be used, since no other row has a next row in its "
            "episode, so every episode would seem to end at once. Give each episode its later rows. If each row is a "
            "decision with no later effects, pass as terminated a column that is all True."
        )
    used = np.bincount(steps.rows, minlength=len(rewards)) > 0
    for cells in filter(None, [*acted, reward, propensity, terminated]):
        cells.require(used)
    arguments = {
        "observations": states[steps.rows],
        "actions": actions[steps.rows],
        "rewards": rewards[steps.rows],
        "next_observations": states[steps.successors],
        "terminations": steps.terminations,
        "truncations": steps.truncations,
        "behavior_log_probs": None if chances is None else np.log(chances[steps.rows]),
        "episode_ids": steps.episode_ids,
        "observation_space": spaces.Box(-np.inf, np.inf, states.shape[1:], np.float64),
        "action_space": action_space,
    }
    return arguments, layout, {"weights": steps.weights, "starts": steps.starts}


def _find_columns(table: Any, roles: Roles) -> tuple[list[Cells], list[Cells], list[Cells | None]]:
    """The observation's columns, the action's, and the rest of ``roles``, without the empty rows."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"The table is a {type(table).__name__}. Pass a pandas DataFrame, as from pd.read_csv(path).")
    observed, acted = _listed(roles.observation), _listed(roles.action)
    _check_roles(observed, acted, roles)
    names = [*observed, *acted, *(name for name in roles[2:] if name is not None)]
    found = {name: Cells(name.item() if isinstance(name, np.generic) else name, _series(table, name)) for name in names}
    if (empty := np.all([cells.missing for cells in found.values()], axis=0)).all():
        raise ValueError("The table has no rows, so there is nothing to learn from. Check how it was exported.")
    if empty.any():
        found = {name: Cells(cells.name, cells.series[~empty]) for name, cells in found.items()}
    rest = [None if name is None else found[name] for name in roles[2:]]
    return [found[name] for name in observed], [found[name] for name in acted], rest


def _listed(names: Any) -> list[Name]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


def _check_roles(observed: list[Name], acted: list[Name], roles: Roles) -> None:
    for role, name in list(roles._asdict().items())[2:]:
        if pd.api.types.is_list_like(name) or (name is None and role == "reward"):
            raise TypeError(f"{role} is a {type(name).__name__}. Give the name of one column of the table.")
    if not observed or not acted:
        raise ValueError("observation and action each need a column, or no policy can be described. Name at least one.")
    outcomes = [*acted, roles.reward, roles.terminated, roles.propensity]
    if leaks := [name for name in observed if name in outcomes]:
        raise ValueError(
            f"Column {leaks[0]!r} is in the observation, but it is not known until the action is chosen, so no policy "
            "could use it. Leave it out, or add a column with its value one step earlier."
        )
    if repeated := [name for name in observed if observed.count(name) > 1]:
        raise ValueError(f"Column {repeated[0]!r} is named twice in the observation. Name it once.")


def _series(table: pd.DataFrame, name: Name) -> pd.Series:
    """A name matches whatever its case and spacing, and may be that of a level of the index."""

    def loose(title: Any) -> str:
        return key_of(str(title).replace("_", " "))

    titles = list(table.columns)
    places = [place for place, title in enumerate(titles) if title == name]
    if not places and name in table.index.names:
        return pd.Series(table.index.get_level_values(name), table.index)
    places = places or [place for place, title in enumerate(titles) if loose(title) == loose(name)]
    if len(places) > 1:
        raise ValueError(f"The table has {len(places)} columns called {name!r}, so the name is unclear. Keep one.")
    if not places:
        misread = len(titles) < 3 or sum(str(title).startswith("Unnamed") for title in titles) > len(titles) / 2
        fix = "The file seems to be misread: pass sep= or skiprows= to read_csv." if misread else "Use one of those."
        raise ValueError(f"The table has no column {name!r}. It has {', '.join(map(repr, titles[:40]))}. {fix}")
    return table.iloc[:, places[0]]


def _observations(observed: list[Cells]) -> tuple[np.ndarray, list[Column]]:
    parts, columns = [], []
    for cells in observed:
        cells.require()
        if cells.kind == "number":
            parts.append(numbers := cells.numbers())
            whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**53
            columns.append(Column(cells.name, "whole" if whole else "number", []))
        else:
            codes, spellings = cells.labels()
            parts.append(codes if cells.kind == "flag" else codes[:, None] == np.arange(len(spellings)))
            columns.append(Column(cells.name, cells.kind, spellings))
    return np.column_stack(parts).astype(np.float64, copy=False), columns


def _actions(acted: list[Cells]) -> tuple[np.ndarray, spaces.Space, list[Label]]:
    """Labels, and numbers of which there are few, are a Discrete action. Other numbers are amounts."""
    for cells in acted:
        cells.require(bool(cells.missing.all()))
        if len(acted) > 1 and cells.kind != "number":
            cells.refuse(~cells.missing, "but an action in several columns must be numbers. Join them into one label.")
    if acted[0].kind != "number":
        codes, spellings = acted[0].labels()
        return codes, spaces.Discrete(len(spellings)), [ways[0] for ways in spellings]
    amounts = np.column_stack([cells.numbers() for cells in acted])
    distinct = np.unique(amounts[~np.isnan(amounts)])
    whole = (distinct == distinct.round()).all()
    if len(acted) == 1 and len(distinct) <= (MOST_LISTED if whole else min(MOST_LISTED, len(amounts) / 2)):
        firsts = np.array(sorted({key_of(number): number for number in distinct[::-1]}.values()))
        labels: list[Label] = [int(number) if whole else float(number) for number in firsts]
        return firsts.searchsorted(amounts[:, 0], side="right") - 1, spaces.Discrete(len(labels)), labels
    return amounts, spaces.Box(np.nanmin(amounts, axis=0), np.nanmax(amounts, axis=0), dtype=np.float64), []


def _chances(propensity: Cells, action_space: spaces.Space) -> np.ndarray:
    chances = propensity.numbers()
    most = 1 + 1e-6 if isinstance(action_space, spaces.Discrete) else np.inf
    if (wrong := (chances <= 0) | (chances > most)).any():
        propensity.refuse(
            wrong,
            "which cannot be the probability of an action that was taken. Give one above 0 and at most 1, and not a "
            "percentage or a logarithm, or leave out propensity.",
        )
    return np.minimum(chances, 1) if most < np.inf else chances
