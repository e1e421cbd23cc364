"""How the rows of a log join into episodes, and which only cross a vector environment's automatic reset."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from sb3_tdac.core.errors import warn
from sb3_tdac.core.spaces import Batch, take
from sb3_tdac.logs.columns import CHUNK_NUMBERS

MOST_STREAMS = 256  # environments whose rows take turns
JOINED = 0.8  # the share of rows that lead to the next one, in a log of episodes
MODES = ("disabled", "next_step", "same_step")  # Gymnasium's names for automatic resets
_EFFECT = "evaluate_policies and imitate leave such rows out, but learn_from learns wrong values from them."
_OVERRULE = "This is a guess: to settle it, pass autoreset={!r} or 'disabled', or set the log's attribute of that name."


class Links(NamedTuple):
    """
    The rows of one stream after another. A stream has one episode label, or else is one environment's rows.

    :param order: The log's row at each place. The other columns are in this order.
    :param now: A fingerprint of the observation, and ``following`` of the next one.
    :param flagged: Whether the row is a termination or a truncation.
    """

    order: np.ndarray
    streams: np.ndarray
    now: np.ndarray
    following: np.ndarray
    flagged: np.ndarray
    terminated: np.ndarray
    is_labelled: bool

    @property
    def last(self) -> np.ndarray:
        return np.append(np.diff(self.streams) != 0, True)

    @property
    def ends(self) -> np.ndarray:
        return self.flagged | self.last

    @property
    def joins(self) -> np.ndarray:
        """Whether the next row begins with this one's next observation."""
        return np.append(self.following[:-1] == self.now[1:], False)

    @property
    def are_chained(self) -> bool:
        inner = ~self.ends
        return bool(self.joins[inner].sum() >= JOINED * inner.sum())

    def followed(self, rows: np.ndarray) -> np.ndarray:
        """The places of those marked rows whose next row comes from the same environment, as far as can be told."""
        return np.flatnonzero((rows & (~self.last | self.is_labelled))[:-1])

    def resets(self, mode: str) -> np.ndarray:
        """Marks the rows that are no steps of the task, if the automatic resets are of this kind."""
        marks = np.zeros_like(self.flagged)
        if mode == "next_step":
            ends = self.followed(self.flagged)
            marks[ends + 1] = self.joins[ends] & ~self.flagged[ends + 1]
        elif mode == "same_step":  # A termination does not need its last observation.
            cuts = self.followed(self.ends & ~self.terminated)
            marks[cuts] = self.joins[cuts]
        return marks


def link(columns: dict[str, Any]) -> Links:
    """:param columns: A log's, by name."""
    now = fingerprints(columns["observations"])
    following = fingerprints(columns["next_observations"])
    if is_labelled := "episode_ids" in columns:
        _, firsts, labels = np.unique(columns["episode_ids"], return_index=True, return_inverse=True)
        streams = firsts[labels]
    else:
        streams = np.arange(len(now)) % _count_streams(now[: 16 * MOST_STREAMS], following[: 16 * MOST_STREAMS])
    order = np.argsort(streams, kind="stable")
    terminated = columns["terminations"][order]
    flagged = terminated | columns["truncations"][order]
    return Links(order, streams[order], now[order], following[order], flagged, terminated, is_labelled)


def _count_streams(now: np.ndarray, following: np.ndarray) -> int:
    """The distance at which rows follow on from each other, or 1 if there is none."""
    distances = range(1, min(MOST_STREAMS, len(now) // 4) + 1)
    shares = [np.mean(following[:-distance] == now[distance:]) for distance in distances]
    if max(shares, default=0) <= 0.5:
        return 1
    return int(np.argmax(shares)) + 1


def parts_of(column: Batch) -> list[np.ndarray]:
    return [column[key] for key in sorted(column)] if isinstance(column, dict) else [column]


def flat(column: Batch) -> np.ndarray:
    return np.hstack([part.reshape(len(part), -1) for part in parts_of(column)], dtype=np.float32)


def fingerprints(column: Batch) -> np.ndarray:
    """A number for each row, the same for rows that are equal in float32."""
    width = flat(take(column, slice(1))).shape[1]
    n_rows = len(parts_of(column)[0])
    factors = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64)
    size = CHUNK_NUMBERS // width + 1
    with np.errstate(over="ignore"):  # Adding 0 turns -0 into 0.
        chunks = ((flat(take(column, slice(at, at + size))) + 0).view(np.uint32) for at in range(0, n_rows, size))
        return np.concatenate([chunk @ factors for chunk in chunks])


def guess_resets(columns: dict[str, Any]) -> str:
    """
    Arrays from elsewhere do not say whether they cross automatic resets. This warns if they seem to, and returns the
    mode. It looks only at the log's beginning, so a long log takes no longer.
    """
    width = sum(part[:1].size for part in parts_of(columns["observations"]))
    first_rows = slice(min(max(CHUNK_NUMBERS // width, 500), 100_000))
    links = link({name: take(column, first_rows) for name, column in columns.items()})
    if links.are_chained and _are_idle(columns["rewards"][links.order], links, idle := links.resets("next_step")):
        warn(
            f"Row {links.order[idle].min()}, like each row after an episode's end, leads from the last observation to "
            "the next episode's first with no reward: it is the automatic reset of a Gymnasium vector environment. "
            f"{_EFFECT} Drop them. {_OVERRULE.format('next_step')}",
            "autoreset",
        )
        return "next_step"
    if links.are_chained and _are_lost(columns, links, lost := links.resets("same_step")):
        warn(
            f"Row {links.order[lost].min()} ends an episode, but like the others that do, its next observation is the "
            f"next episode's first, as after an automatic reset. {_EFFECT} Log the last observation: in SB3, "
            f"info['terminal_observation']. {_OVERRULE.format('same_step')}",
            "autoreset",
        )
        return "same_step"
    return "disabled"


def _are_idle(rewards: np.ndarray, links: Links, idle: np.ndarray) -> bool:
    """Gymnasium's vector environments spend a step, with no reward, on each reset."""
    ends = links.followed(links.flagged)
    n_moves = (links.now != links.following)[idle].sum()
    # Sparse rewards are 0 by chance, and a few truncations may land where the next episode starts.
    enough = len(ends) >= 5 or (links.terminated[ends].any() and rewards[~idle].all())
    return enough and not rewards[idle].any() and min(idle.sum(), 2 * n_moves) >= 0.9 * len(ends)


def _are_lost(columns: dict[str, Any], links: Links, lost: np.ndarray) -> bool:
    """SB3's return the next episode's first observation in place of the last."""
    cuts = links.followed(links.ends & ~links.terminated)
    if len(cuts) < 3 or lost[cuts].mean() < 0.9 or links.ends.mean() > 0.5:
        return False
    # A long run that was only cut into pieces joins up too, but its last steps are like any others.
    steps = np.flatnonzero(~links.ends)
    steps = steps[:: len(steps) // 2000 + 1]
    same = links.following == links.following[cuts[0]]
    if same[cuts].all() and same[steps].mean() ** (len(cuts) - 1) < 1e-3:  # All lead to one start.
        return True
    rows = links.order[np.append(cuts[:2000], steps)]
    moves = np.abs(flat(take(columns["next_observations"], rows)) - flat(take(columns["observations"], rows)))
    at_cuts, at_steps = np.split((moves / (moves.mean(axis=0) + 1e-30)).sum(axis=1), [-len(steps)])
    n_jumps = (at_cuts > np.quantile(at_steps, 0.95)).sum()
    return n_jumps > len(at_cuts) / 4 and scipy.special.bdtrc(n_jumps - 1, len(at_cuts), 0.05) < 1e-3
