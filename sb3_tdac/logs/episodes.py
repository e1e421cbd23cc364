"""How the rows of a log join into episodes."""

from typing import NamedTuple

import numpy as np

from sb3_tdac.core.spaces import Batch, take
from sb3_tdac.logs.columns import CHUNK_NUMBERS

MOST_STREAMS = 256  # environments whose rows take turns
JOINED = 0.8  # the share of rows that lead to the next one, in a log of episodes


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


def link(observations: Batch, next_observations: Batch, flagged: np.ndarray, episode_ids: np.ndarray | None) -> Links:
    now, following = fingerprints(observations), fingerprints(next_observations)
    if episode_ids is None:
        streams = np.arange(len(now)) % _count_streams(now, following)
    else:
        _, firsts, labels = np.unique(episode_ids, return_index=True, return_inverse=True)
        streams = firsts[labels]
    order = np.argsort(streams, kind="stable")
    return Links(order, streams[order], now[order], following[order], flagged[order])


def _count_streams(now: np.ndarray, following: np.ndarray) -> int:
    """The distance at which rows follow on from each other, or 1 if there is none."""
    now, following = now[: 16 * MOST_STREAMS], following[: 16 * MOST_STREAMS]
    distances = range(1, min(MOST_STREAMS, len(now) // 4) + 1)
    shares = [np.mean(following[:-distance] == now[distance:]) for distance in distances]
    return int(np.argmax(shares)) + 1 if shares and max(shares) > max(shares[0], 0.5) and shares[0] < 1 else 1


def parts_of(column: Batch) -> list[np.ndarray]:
    return [column[key] for key in sorted(column)] if isinstance(column, dict) else [column]


def flat(column: Batch) -> np.ndarray:
    return np.hstack([part.reshape(len(part), -1) for part in parts_of(column)], dtype=np.float32)


def fingerprints(column: Batch) -> np.ndarray:
    """A number for each row, the same for rows that are equal in float32."""
    width, n_rows = flat(take(column, slice(1))).shape[1], len(parts_of(column)[0])
    factors, size = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64), CHUNK_NUMBERS // width + 1
    with np.errstate(over="ignore"):  # Adding 0 turns -0 into 0.
        chunks = ((flat(take(column, slice(at, at + size))) + 0).view(np.uint32) for at in range(0, n_rows, size))
        return np.concatenate([chunk @ factors for chunk in chunks])
