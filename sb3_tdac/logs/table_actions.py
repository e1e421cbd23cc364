"""A table's actions, the chances with which they were taken, and where each was allowed."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.errors import warn
from sb3_tdac.logs.cells import FLAGS, MOST_LABELS, Cells, key_of, plain
from sb3_tdac.logs.columns import MOST_ACTIONS
from sb3_tdac.logs.layout import Label

MOST_LISTED = 64  # distinct numbers in an action column, beyond which they are taken for amounts


def read_actions(acted: list[Cells], action_type: str | None) -> tuple[np.ndarray, spaces.Space, list[Label]]:
    """Labels, and numbers of which there are few, are a Discrete action. Other numbers are amounts."""
    for cells in acted:
        cells.require(bool(cells.missing.all()))
        if len(acted) > 1 and (cells.kind != "number" or action_type == "label"):
            cells.refuse(~cells.missing, "but an action in several columns must be amounts. Join them into one label.")
    if acted[0].kind != "number" and action_type != "amount":
        codes, spellings = acted[0].labels(MOST_ACTIONS)
        return codes, spaces.Discrete(len(spellings)), [ways[0] for ways in spellings]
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
