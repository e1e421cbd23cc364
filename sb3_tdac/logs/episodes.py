"""How the rows of a log join into episodes, and which of them only cross an automatic reset."""

from typing import NamedTuple, Self

import numpy as np
import scipy

from sb3_tdac.core.spaces import Batch, take
from sb3_tdac.logs.columns import CHUNK_NUMBERS

MOST_STREAMS = 256  # environments whose rows take turns
JOINED = 0.8  # the share of rows that lead to the next one, in a log of episodes
N_WINDOWS = 64


class Chain(NamedTuple):
    """The columns of a log that a value rests on. ``weights`` and ``starts`` come only from a table."""

    observations: Batch
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Batch
    terminations: np.ndarray
    truncations: np.ndarray
    behavior_log_probs: np.ndarray | None = None
    episode_ids: np.ndarray | None = None
    weights: np.ndarray | None = None
    starts: np.ndarray | None = None

    def rows(self, some: np.ndarray | slice) -> Self:
        return type(self)._make(None if column is None else take(column, some) for column in self)

    def thinned(self, most_rows: int, most_bytes: int) -> Self:
        """All rows if they fit, or else evenly spaced windows of them."""
        row_bytes = sum(part[:1].nbytes for column in self if column is not None for part in _parts(column))
        most, n_rows = max(min(most_rows, most_bytes // row_bytes), 1), len(self.rewards)
        if n_rows <= most:
            return self
        length = max(most // N_WINDOWS, 1)
        firsts = np.linspace(0, n_rows - length, most // length).astype(np.int64)
        return self.rows((firsts[:, None] + np.arange(length)).ravel())


class Arrangement(NamedTuple):
    """
    :param order: The rows to use, one episode after another.
    :param episodes: For each of those, its episode, counted from 0.
    :param starts: The places in ``order`` at which an episode starts; all of them if the rows form no episodes.
    :param in_order: False if rows that share an episode's label do not follow on from each other.
    """

    order: np.ndarray
    episodes: np.ndarray
    starts: np.ndarray
    in_order: bool


def arrange(chain: Chain) -> Arrangement:
    """Leaves out the rows that cross an automatic reset."""
    links = _Links(chain)
    idle = links.idle_steps()
    kept, chained = ~(idle | links.lost_endings()), links.are_chained
    if chain.episode_ids is None and not chained:
        return Arrangement(links.order, np.zeros(len(kept), np.int64), np.arange(len(kept)), True)
    begins = np.append(True, links.ends[:-1])
    begins[1:] |= idle[:-1] | (~links.joins[:-1] if chain.episode_ids is None else False)
    groups = begins.cumsum() if chain.episode_ids is None else links.streams
    starts = begins if chain.starts is None else chain.starts[links.order]
    episodes = np.unique(groups[kept], return_inverse=True)[1]
    return Arrangement(links.order[kept], episodes, np.flatnonzero(starts[kept]), chained or chain.starts is not None)


def reset_warning(chain: Chain) -> str | None:
    """Looks only at the log's beginning, so a long log takes no longer."""
    width = sum(part[:1].size for part in _parts(chain.observations))
    links = _Links(chain.rows(slice(min(max(CHUNK_NUMBERS // width, 500), 100_000))))
    if (idle := links.idle_steps()).any():
        return (
            f"Row {links.order[idle].min()}, like each row after an episode's end, leads from the last observation to "
            "the next episode's first with no reward: it is the automatic reset of a Gymnasium vector environment. "
            "evaluate_policies leaves such rows out, but learn_from learns wrong values from them. Drop them."
        )
    if (lost := links.lost_endings()).any():
        return (
            f"Row {links.order[lost].min()} ends an episode, but like the others that do, its next observation is the "
            "next episode's first, as after an automatic reset. evaluate_policies leaves such rows out, but learn_from "
            "learns wrong values from them. Log the last observation: in SB3, info['terminal_observation']."
        )
    return None


class _Links:
    """The rows of one stream after another. A stream has one episode label, or else is one environment's rows."""

    def __init__(self, chain: Chain) -> None:
        now, following = _fingerprints(chain.observations), _fingerprints(chain.next_observations)
        if chain.episode_ids is None:
            streams = np.arange(len(now)) % _count_streams(now, following)
        else:
            _, firsts, labels = np.unique(chain.episode_ids, return_index=True, return_inverse=True)
            streams = firsts[labels]
        self.chain, self.order = chain, np.argsort(streams, kind="stable")
        self.streams, self._now, self._following = streams[self.order], now[self.order], following[self.order]
        self.terminations = chain.terminations[self.order]
        self.flagged = self.terminations | chain.truncations[self.order]
        self.last = np.append(np.diff(self.streams) != 0, True)
        self.ends = self.flagged | self.last
        self.joins = np.append(self._following[:-1] == self._now[1:], False)

    @property
    def are_chained(self) -> bool:
        return bool(self.joins[~self.ends].sum() >= JOINED * (~self.ends).sum())

    def _followed(self, rows: np.ndarray) -> np.ndarray:
        """Those whose next row comes from the same environment, as far as can be told."""
        return np.flatnonzero(rows[:-1] & (~self.last[:-1] | (self.chain.episode_ids is not None)))

    def idle_steps(self) -> np.ndarray:
        """Gymnasium's vector environments spend a step, with no reward, on each reset."""
        ends, idle = self._followed(self.flagged), np.zeros(len(self.order), bool)
        after = ends + 1
        idle[after] = self.joins[ends] & (self.chain.rewards[self.order[after]] == 0) & ~self.flagged[after]
        moves = (self._now != self._following)[idle].sum()
        # Sparse rewards are 0 by chance, and a few truncations may land where the next episode starts.
        enough = len(ends) >= (1 if self.terminations[ends].any() and self.chain.rewards[~idle].all() else 5)
        return idle & (enough and self.are_chained and min(idle.sum(), 2 * moves) >= 0.9 * len(ends))

    def lost_endings(self) -> np.ndarray:
        """SB3's return the next episode's first observation in place of the last, which a termination does not need."""
        cuts, lost = self._followed(self.ends & ~self.terminations), np.zeros(len(self.order), bool)
        if len(cuts) < 3 or self.joins[cuts].mean() < 0.9 or self.ends.mean() > 0.5 or not self.are_chained:
            return lost
        lost[cuts] = self.joins[cuts]
        # A long run that was only cut into pieces joins up too, but its last steps are like any others.
        steps = np.flatnonzero(~self.ends)
        steps = steps[:: len(steps) // 2000 + 1]
        return lost & (self._jump(cuts[:2000], steps) or self._gather(cuts, steps))

    def _jump(self, cuts: np.ndarray, steps: np.ndarray) -> bool:
        """Whether the observation changes more at ``cuts`` than at ``steps``."""
        rows = self.order[np.concatenate([cuts, steps])]
        before, after = (
            _flat(take(column, rows)) for column in (self.chain.observations, self.chain.next_observations)
        )
        moves = np.abs(after - before)
        sizes = (moves / (moves.mean(axis=0) + 1e-30)).sum(axis=1)
        n_large = (sizes[: len(cuts)] > np.quantile(sizes[len(cuts) :], 0.95)).sum()
        return bool(n_large > len(cuts) / 4 and scipy.special.bdtrc(n_large - 1, len(cuts), 0.05) < 1e-3)

    def _gather(self, cuts: np.ndarray, steps: np.ndarray) -> bool:
        """Whether all ``cuts`` lead to one observation, which ``steps`` rarely do."""
        same = self._following == self._following[cuts[0]]
        return bool(same[cuts].all() and same[steps].mean() ** (len(cuts) - 1) < 1e-3)


def _count_streams(now: np.ndarray, following: np.ndarray) -> int:
    """The distance at which rows follow on from each other, or 1 if there is none."""
    now, following = now[: 16 * MOST_STREAMS], following[: 16 * MOST_STREAMS]
    distances = range(1, min(MOST_STREAMS, len(now) // 4) + 1)
    shares = [np.mean(following[:-distance] == now[distance:]) for distance in distances]
    return int(np.argmax(shares)) + 1 if shares and max(shares) > max(shares[0], 0.5) and shares[0] < 1 else 1


def _parts(column: Batch) -> list[np.ndarray]:
    return [column[key] for key in sorted(column)] if isinstance(column, dict) else [column]


def _flat(column: Batch) -> np.ndarray:
    return np.hstack([part.reshape(len(part), -1) for part in _parts(column)], dtype=np.float32)


def _fingerprints(column: Batch) -> np.ndarray:
    """A number for each row, the same for rows that are equal in float32."""
    width, n_rows = _flat(take(column, slice(1))).shape[1], len(_parts(column)[0])
    factors, size = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64), CHUNK_NUMBERS // width + 1
    with np.errstate(over="ignore"):  # Adding 0 turns -0 into 0.
        chunks = ((_flat(take(column, slice(at, at + size))) + 0).view(np.uint32) for at in range(0, n_rows, size))
        return np.concatenate([chunk @ factors for chunk in chunks])
