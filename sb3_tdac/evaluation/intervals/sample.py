"""The rows that an answer rests on, and the question that is put to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.spaces import Batch, concatenate, map_batch
from sb3_tdac.evaluation.intervals.units import Units
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.support import tamed
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.distributions import Distribution

LEAST_ROWS = 10
CHUNK_ROWS = 2048

# A policy: its distribution at some of a sample's points.
PolicyAt = Callable[[np.ndarray], Distribution]


class Sample(NamedTuple):
    """
    Logged transitions. The rows of an episode are together, in order of time.

    :param points: Encoded observations: those of the rows, then their next ones, then any starts from elsewhere.
    :param actions: ``[row, component]``.
    :param continues: Whether the next row follows on from this one.
    :param clusters: The same number for rows that may depend on each other.
    :param weights: How much each row counts.
    :param log_propensities: The log-probability with which each action was chosen, if it was logged.
    :param starts: The points whose mean value is wanted.
    """

    points: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    continues: np.ndarray
    clusters: np.ndarray
    weights: np.ndarray
    log_propensities: np.ndarray | None
    starts: np.ndarray

    @property
    def n_rows(self) -> int:
        return len(self.rewards)

    @property
    def states(self) -> np.ndarray:
        return self.points[: self.n_rows]

    @property
    def starts_are_rows(self) -> bool:
        return bool(self.starts[0] < self.n_rows)

    @property
    def start_shares(self) -> np.ndarray:
        weights = self.weights[self.starts] if self.starts_are_rows else np.ones(len(self.starts))
        return weights / weights.sum()

    def take(self, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """The rows of some whole episodes, and the former number of each of their points."""
        places = np.concatenate([rows, rows + self.n_rows])
        columns = (None if column is None else column[rows] for column in self[1:-1])
        starts = np.flatnonzero(np.isin(rows, self.starts))
        return type(self)._make([self.points[places], *columns, starts]), places


class Names(NamedTuple):
    """Words for messages: a label for each column and for each Discrete action. Left empty, they are numbered."""

    columns: Sequence[str] = ()
    actions: Sequence[object] = ()

    def column(self, index: int) -> str:
        return self.columns[index] if index < len(self.columns) else f"column {index}"

    def action(self, action: int) -> str:
        return repr(self.actions[action]) if self.actions else str(action)


@dataclass(frozen=True)
class Problem:
    """
    :param gamma: The discount, or ``None`` for reward per step.
    :param seed: Each use of it starts afresh, so that no policy's result depends on those before it.
    :param ordered: Whether Discrete actions may be amounts, as numbers may and names may not.
    """

    sample: Sample
    action_space: spaces.Space
    gamma: float | None
    seed: int
    names: Names
    ordered: bool

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def units(self) -> Units:
        return Units(self.sample.clusters, not self.sample.terminations.all(), self.generator())

    @cached_property
    def resolution(self) -> float:
        """A difference of values that is too small to mean anything, even where there is no noise."""
        return float(1e-4 * self.sample.rewards.std() + 1e-6 * np.abs(self.sample.rewards).mean()) * self.horizon

    @cached_property
    def horizon(self) -> float:
        """About how many rewards a value adds up."""
        return 1.0 if self.gamma is None else float(1 / (1 - self.gamma * (1 - self.sample.terminations.mean())))

    def passed_on(self, weights: np.ndarray) -> np.ndarray:
        """What each row inherits of the weight of the row before it."""
        return np.roll(weights * self.sample.continues, 1) * (1 if self.gamma is None else self.gamma)


def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Row numbers, a few at a time, so that their features never fill the memory."""
    for first in range(0, len(rows), CHUNK_ROWS):
        yield rows[first : first + CHUNK_ROWS]


def some(rows: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= most else np.sort(generator.choice(rows, most, replace=False))


class ArrangedRows:
    def __init__(self, log: Transitions, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.history = history_of(log, observation_space, action_space)

    def __len__(self) -> int:
        return len(self.history.rows)

    @cached_property
    def observations(self) -> Batch:
        """The rows' observations, and then their next ones. A policy is not asked about a terminal observation."""
        steps = self.history.steps
        now = steps.observations
        following = steps.next_observations
        ended = steps.terminations
        return concatenate([now, map_batch(lambda last, live: np.where(ended, live.T, last.T).T, following, now)])

    def sample(self) -> Sample:
        history = self.history
        steps = self.history.steps
        actions = steps.actions.reshape(len(self), -1).astype(np.float64)
        if isinstance(self.action_space, spaces.Box):
            actions = np.apply_along_axis(tamed, 0, actions)
        return Sample(
            points=Encoder(self.observation_space)(self.observations),
            actions=actions,
            rewards=steps.rewards.astype(np.float64),
            terminations=steps.terminations,
            continues=steps.endings == CONTINUED,
            clusters=history.clusters,
            weights=history.weights,
            log_propensities=history.log_probs,
            starts=np.flatnonzero(steps.starts),
        )
