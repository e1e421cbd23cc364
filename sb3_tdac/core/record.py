"""The record of transitions, and the arrays through which a driver hands them to an engine."""

from typing import NamedTuple, Self

import numpy as np

from sb3_tdac.core.spaces import Batch, concatenate, take
from tdac_envs.compiler.jit import helper

# How a step ended. One that is both terminated and truncated is a termination.
CONTINUED, TRUNCATED, TERMINATED = range(3)


@helper
def leads_to_restart(ending: int, per_episode: bool) -> bool:
    """Whether a step's successor is the next episode's first state. A time limit only counts if episodes do."""
    return ending == TERMINATED or (per_episode and ending == TRUNCATED)


@helper
def copy(source: np.ndarray, out: np.ndarray) -> None:
    """For kernels, in which assigning a slice would allocate."""
    for i in range(len(out)):
        out[i] = source[i]


class Steps(NamedTuple):
    """
    Transitions, one for each row, that have been checked against their spaces.

    :param actions: As the environment got them.
    :param next_observations: On an episode's last step, its own last observation.
    :param endings: ``CONTINUED``, ``TRUNCATED`` or ``TERMINATED``.
    :param streams: Which environment of a vector each row comes from.
    :param starts: Whether the row is the first of an episode.
    :param masks: Which actions were allowed, if the task has masks.
    :param infos: A column for each named number of ``info`` that was asked for.
    """

    observations: Batch
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Batch
    endings: np.ndarray
    streams: np.ndarray
    starts: np.ndarray
    masks: np.ndarray | None = None
    infos: dict[str, np.ndarray] | None = None

    @property
    def terminations(self) -> np.ndarray:
        return self.endings == TERMINATED

    @property
    def truncations(self) -> np.ndarray:
        return self.endings == TRUNCATED

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)._make(None if column is None else take(column, rows) for column in self)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls._make(
            None if column[0] is None else concatenate(list(column)) for column in zip(*parts, strict=True)
        )


class Exchange(NamedTuple):
    """
    The present step of each stream, encoded as float64 vectors. A driver fills in ``observations`` and ``masks``, and
    the engine ``actions``. The driver then fills in the rest; after an episode's end, ``observations`` too, with the
    next episode's first.

    :param masks: Has no columns if the task has no masks.
    :param raw_rewards: ``rewards`` before any ``VecNormalize`` scaled them.
    :param infos: The numbers of ``info`` that the engine's ``Goal`` names.
    :param rates: The step sizes of this update.
    """

    observations: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    raw_rewards: np.ndarray
    next_observations: np.ndarray
    endings: np.ndarray
    infos: np.ndarray
    rates: np.ndarray

    @classmethod
    def zeros(
        cls, n_streams: int, n_inputs: int, n_flags: int, n_components: int, n_rates: int, n_infos: int = 0
    ) -> Self:
        return cls(
            observations=np.zeros((n_streams, n_inputs)),
            masks=np.ones((n_streams, n_flags), bool),
            actions=np.zeros((n_streams, n_components)),
            rewards=np.zeros(n_streams),
            raw_rewards=np.zeros(n_streams),
            next_observations=np.zeros((n_streams, n_inputs)),
            endings=np.zeros(n_streams, np.int64),
            infos=np.zeros((n_streams, n_infos)),
            rates=np.zeros(n_rates),
        )
