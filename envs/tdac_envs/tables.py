"""Checks on the arrays that describe a finite MDP or a policy."""

import numpy as np
from numpy.typing import ArrayLike

MAX_STATES = 5_000
MAX_TRANSITION_ENTRIES = 200_000_000


def check_size(n_states: int, n_actions: int) -> None:
    """Refuse an MDP whose dense tables would not fit, before they are allocated."""
    if n_states > MAX_STATES or n_states**2 * n_actions > MAX_TRANSITION_ENTRIES:
        raise ValueError(
            f"An MDP with {n_states:,} states and {n_actions:,} actions is too large for dense tables: the limits "
            f"are {MAX_STATES:,} states and {MAX_TRANSITION_ENTRIES:,} transition entries. Merge states, or write "
            "it as an ordinary Gymnasium environment."
        )


def shape_of(name: str, values: ArrayLike) -> tuple[int, ...]:
    """The shape of a table, without copying one that is already an array."""
    try:
        return np.shape(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length, so it is not a table. Fill in every row.") from error


def finite_table(name: str, values: ArrayLike, *shapes: tuple[int, ...]) -> np.ndarray:
    """A read-only float64 copy of ``values``, which must be finite and have one of ``shapes``."""
    shape = shape_of(name, values)
    if shape not in shapes:
        raise ValueError(
            f"{name} has shape {shape}, which does not fit the MDP's states and actions. "
            f"Give it shape {' or '.join(map(str, shapes))}."
        )
    table = np.array(values, dtype=np.float64)
    _refuse_first(name, table, ~np.isfinite(table), "is {}, so nothing can be computed from it. Make it finite.")
    table.flags.writeable = False
    return table


def probability_table(
    name: str, values: ArrayLike, shape: tuple[int, ...], unused: np.ndarray | None = None
) -> np.ndarray:
    """
    Like :func:`finite_table`, with a probability distribution along the last axis.

    :param unused: Marks the leading indices whose rows are never read, and so may be all zero.
    """
    table = finite_table(name, values, shape)
    _refuse_first(name, table, table < 0, "is {}, which is not a probability. Make it 0 or more.")
    sums = table.sum(axis=-1)
    wrong = np.abs(sums - 1) > 1e-6
    if unused is not None:
        wrong[unused] &= sums[unused] != 0
    _refuse_first(name, sums, wrong, "sums to {}, so it is not a probability distribution. Make it sum to 1.")
    # Rows that were rounded to float32 would otherwise leak probability in the exact solutions.
    table = table / np.where((np.abs(sums - 1) > 1e-12) & (sums > 0), sums, 1)[..., None]
    table.flags.writeable = False
    return table


def _refuse_first(name: str, table: np.ndarray, wrong: np.ndarray, problem: str) -> None:
    if wrong.any():
        index = np.unravel_index(np.argmax(wrong), wrong.shape)
        entry = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise ValueError(f"{entry} {problem.format(f'{table[index]:.8g}')}")
