"""
Rows that only cross a vector environment's automatic reset.

Arrays from elsewhere do not say whether they have any, so ``Transitions`` guesses once, when it is made, and says so.
"""

from typing import TYPE_CHECKING

import numpy as np
import scipy

from sb3_tdac.core.spaces import take
from sb3_tdac.logs.columns import CHUNK_NUMBERS
from sb3_tdac.logs.episodes import Links, flat, link, parts_of

if TYPE_CHECKING:
    from sb3_tdac.logs.transitions import Transitions

MODES = ("disabled", "next_step", "same_step")  # Gymnasium's names
_EFFECT = "evaluate_policies and imitate leave such rows out, but learn_from learns wrong values from them."
_OVERRULE = "This is a guess: to settle it, pass autoreset={!r} or 'disabled', or set the log's attribute of that name."


def reset_rows(log: "Transitions", links: Links, mode: str | None) -> np.ndarray:
    """Marks, in the order of ``links``, the rows that are no steps of the task if the resets are of this kind."""
    marks = np.zeros(len(links.order), bool)
    if mode == "next_step":
        ends = _followed(log, links, links.flagged)
        marks[ends + 1] = links.joins[ends] & ~links.flagged[ends + 1]
    elif mode == "same_step":  # A termination does not need its last observation.
        cuts = _followed(log, links, links.ends & ~log.terminations[links.order])
        marks[cuts] = links.joins[cuts]
    return marks


def guess_resets(log: "Transitions") -> tuple[str, str | None]:
    """The mode, and a warning if there are resets. Looks only at the log's beginning, so a long log takes no longer."""
    width = sum(part[:1].size for part in parts_of(log.observations))
    head = slice(min(max(CHUNK_NUMBERS // width, 500), 100_000))
    flagged, ids = log.terminations[head] | log.truncations[head], log.episode_ids
    links = link(
        take(log.observations, head), take(log.next_observations, head), flagged, None if ids is None else ids[head]
    )
    if links.are_chained and _are_idle(log, links, idle := reset_rows(log, links, "next_step")):
        return "next_step", (
            f"Row {links.order[idle].min()}, like each row after an episode's end, leads from the last observation to "
            "the next episode's first with no reward: it is the automatic reset of a Gymnasium vector environment. "
            f"{_EFFECT} Drop them. {_OVERRULE.format('next_step')}"
        )
    if links.are_chained and _are_lost(log, links, lost := reset_rows(log, links, "same_step")):
        return "same_step", (
            f"Row {links.order[lost].min()} ends an episode, but like the others that do, its next observation is the "
            f"next episode's first, as after an automatic reset. {_EFFECT} Log the last observation: in SB3, "
            f"info['terminal_observation']. {_OVERRULE.format('same_step')}"
        )
    return "disabled", None


def _followed(log: "Transitions", links: Links, rows: np.ndarray) -> np.ndarray:
    """Those whose next row comes from the same environment, as far as can be told."""
    return np.flatnonzero(rows[:-1] & (~links.last[:-1] | (log.episode_ids is not None)))


def _are_idle(log: "Transitions", links: Links, idle: np.ndarray) -> bool:
    """Gymnasium's vector environments spend a step, with no reward, on each reset."""
    ends, rewards = links.order[_followed(log, links, links.flagged)], log.rewards[links.order]
    moves = (links.now != links.following)[idle].sum()
    # Sparse rewards are 0 by chance, and a few truncations may land where the next episode starts.
    enough = len(ends) >= (1 if log.terminations[ends].any() and rewards[~idle].all() else 5)
    return bool(enough and not rewards[idle].any() and min(idle.sum(), 2 * moves) >= 0.9 * len(ends))


def _are_lost(log: "Transitions", links: Links, lost: np.ndarray) -> bool:
    """SB3's return the next episode's first observation in place of the last."""
    cuts = _followed(log, links, links.ends & ~log.terminations[links.order])
    if len(cuts) < 3 or lost[cuts].mean() < 0.9 or links.ends.mean() > 0.5:
        return False
    # A long run that was only cut into pieces joins up too, but its last steps are like any others.
    steps = np.flatnonzero(~links.ends)
    steps = steps[:: len(steps) // 2000 + 1]
    same = links.following == links.following[cuts[0]]
    gather = same[cuts].all() and same[steps].mean() ** (len(cuts) - 1) < 1e-3
    return bool(gather or _jump(log, links.order[cuts[:2000]], links.order[steps]))


def _jump(log: "Transitions", cuts: np.ndarray, steps: np.ndarray) -> bool:
    """Whether the observation changes more in the rows ``cuts`` than in ``steps``."""
    rows = np.concatenate([cuts, steps])
    moves = np.abs(flat(take(log.next_observations, rows)) - flat(take(log.observations, rows)))
    sizes = (moves / (moves.mean(axis=0) + 1e-30)).sum(axis=1)
    n_large = (sizes[: len(cuts)] > np.quantile(sizes[len(cuts) :], 0.95)).sum()
    return bool(n_large > len(cuts) / 4 and scipy.special.bdtrc(n_large - 1, len(cuts), 0.05) < 1e-3)
