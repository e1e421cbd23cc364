"""Which actions a log has shown: the region that they fill together, and the wild cells that do not count."""

from typing import Any

import numpy as np
import scipy

from sb3_tdac.core.errors import warn

WILD = 3  # ranges beyond the range of nearly all of a column's numbers
N_CENTRES, MOST_ACTIONS = 128, 2000  # logged actions that stand for all, and that show how far apart they lie
TOLERANCE = 0.1  # standard deviations, within which any action counts as shown


class ActionRegion:
    """
    Each of several amounts may be ordinary, and yet their combination new: shares that do not sum to 1, or heating
    and cooling at once. An action is inside if it is no further from the logged ones than they are from each other.

    :ivar matrix: From an action to coordinates in which that distance is 1. ``centres`` are in those.
    """

    def __init__(self, actions: np.ndarray, rng: np.random.Generator) -> None:
        scale = spread_of(actions)
        variances, axes = np.linalg.eigh(np.cov(actions / scale, rowvar=False))
        axes /= scale[:, None]
        spreads = np.sqrt(np.abs(variances))
        distinct = rng.permutation(np.unique(actions, axis=0))[:MOST_ACTIONS] @ axes
        white = distinct / spreads.clip(TOLERANCE)
        gaps = scipy.spatial.distance.cdist(white, white[:N_CENTRES])
        radius = np.quantile(np.where(gaps > 0, gaps, gaps.max()).min(axis=1), 0.999)
        units = (radius * spreads).clip(TOLERANCE)
        self.matrix = axes / units
        self.centres = distinct[:N_CENTRES] / units

    def distances(self, actions: np.ndarray) -> np.ndarray:
        return scipy.spatial.KDTree(self.centres).query(actions @ self.matrix)[0]


def spread_of(actions: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(actions, axis=0) > 0, actions.std(axis=0), 1e-3 * np.abs(actions[0]) + 1e-9)


def wild_actions(amounts: np.ndarray) -> np.ndarray:
    """
    Marks the few amounts that a wide gap parts from all the others, as it does a historian's code for a failed
    reading. A long tail has no such gap.
    """
    is_wild = np.zeros(len(amounts), bool)
    low, high = np.nanquantile(amounts, [0.01, 0.99], method="nearest")
    for signed, far_end, near_end in (amounts, low, high), (-amounts, -high, -low):
        tail = np.unique(signed[signed >= near_end])
        beyond_gap = tail[1:][np.diff(tail) > WILD * (tail[:-1] - far_end)]
        if high > low and len(beyond_gap):
            is_wild |= signed >= beyond_gap[0]
    return is_wild


def tamed(amounts: np.ndarray) -> np.ndarray:
    """Wild amounts are drawn in, so that they speak for no others and yet do not set the scale."""
    tame = amounts[~wild_actions(amounts)]
    return amounts.clip(tame.min() - np.ptp(tame), tame.max() + np.ptp(tame))


def warn_of_wild_actions(name: object, amounts: np.ndarray, row_names: Any) -> None:
    if (is_wild := wild_actions(amounts)).any():
        first = is_wild.argmax()
        warn(
            f"The action {name!r} is {amounts[first]:g} at row {row_names[first]}, far from all its other values, "
            f"which lie from {np.nanmin(amounts[~is_wild]):g} to {np.nanmax(amounts[~is_wild]):g}. The "
            f"{is_wild.sum():,} such row(s) speak for no new policy, and a fitted one keeps to that range. If it is a "
            "code for a failed reading, drop the row and pass gaps='skip'.",
            "wild_action",
        )
