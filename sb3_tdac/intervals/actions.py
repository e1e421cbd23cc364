"""
Actions as numbers that features can be built from.

An action's *code* is a vector in which every feature is linear. The mean code under a policy therefore gives the mean
of every feature, and that is all that the estimate needs to know of the policy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.actions.laws import Law
from sb3_tdac.intervals.kernel import matern, spread_out
from sb3_tdac.intervals.sample import Sample, chunks, some_rows

N_DRAWS = 16  # that stand for a random action where the actions cannot be listed
NEAR = 0.5  # standard deviations, within which two continuous actions largely agree
FEW_ACTIONS = 4  # Among more, neighbours in an ordered set share what is learnt.
MOST_TRAITS = 8


class Choice(NamedTuple):
    """What a policy does at some observations: its mean codes, and one action drawn at each."""

    codes: np.ndarray
    drawn: np.ndarray


class Laws(NamedTuple):
    """A policy, as functions from row numbers to its law at those of a sample's states, next states and starts."""

    now: Callable[[np.ndarray], Law]
    following: Callable[[np.ndarray], Law]
    first: Callable[[np.ndarray], Law]


class Target(NamedTuple):
    """
    :param drawn: An action of the policy's at each of a sample's states.
    :param agreement: From 0 to 1, how much each logged action is what the policy would do.
    :param following: Its choices at the next states.
    :param first: Those at the starts.
    """

    drawn: np.ndarray
    agreement: np.ndarray
    following: Choice
    first: Choice


class ListedActions:
    """
    A Discrete space, whose code is an action's indicator.

    ``table`` turns a code into functions of the action. Its first column is 1, each of ``terms`` lists the columns of
    a simple model, and ``bumps`` lists those that peak at one of ``centres``, with ``similarity`` between them.
    """

    def __init__(self, space: spaces.Discrete, ordered: bool) -> None:
        self.size, self.start = int(space.n), int(space.start)
        own, line = np.eye(self.size), np.linspace(-1.7, 1.7, self.size)[:, None]
        self.ordered = ordered and self.size > FEW_ACTIONS
        self.similarity = 0.95 * matern(line, line) + 0.05 * own if self.ordered else own
        self.centres = line if self.ordered else own
        self.table = np.hstack([np.ones_like(line), line, line**2, own, self.similarity])
        indicators = 3 + np.arange(self.size)
        self.terms = [np.array([1]), np.array([2]), indicators] if self.ordered else [indicators]
        self.bumps = indicators + self.size

    def nearest(self, actions: np.ndarray) -> np.ndarray:
        return actions[:, 0].astype(np.int64) - self.start

    def traits(self, actions: np.ndarray) -> np.ndarray:
        """A few numbers that tell the actions apart: the amount, or indicators of the commonest."""
        places = self.nearest(actions)[:, None]
        return 1.0 * (places if self.ordered else places == np.argsort(-np.bincount(places[:, 0]))[:MOST_TRAITS])

    def code(self, actions: np.ndarray) -> np.ndarray:
        return (self.nearest(actions)[:, None] == np.arange(self.size)).astype(np.float32)

    def choose(self, law: Law, n_rows: int, generator: np.random.Generator) -> Choice:
        return Choice(law.table().astype(np.float32), law.sample(generator.random((n_rows, 2))))

    def compare(self, law: Law, logged: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A drawn action, and the agreement with the logged one."""
        return law.sample(generator.random((len(logged), 2))), law.table()[np.arange(len(logged)), self.nearest(logged)]


class VectorActions:
    """Any other space. The code holds 1, the components, their products and the bumps; see :class:`ListedActions`."""

    def __init__(self, logged: np.ndarray, generator: np.random.Generator) -> None:
        width = logged.shape[1]
        self._mean, self._scale = logged.mean(axis=0), np.where(np.ptp(logged, axis=0) > 0, logged.std(axis=0), 1)
        points = self._standard(logged[some_rows(len(logged), 4096, generator)])
        self.centres = points[spread_out(points, np.ones(len(points)), 12 if width == 1 else 32, generator)]
        self._centres = self.centres / np.sqrt(width)
        self.similarity = matern(self._centres, self._centres)
        self._pairs = np.triu_indices(width) if width <= 8 else np.diag_indices(width)
        ends = np.cumsum([1, width, len(self._pairs[0]), len(self.centres)])
        _, linear, quadratic, self.bumps = np.split(np.arange(ends[-1]), ends[:-1])
        self.size, self.terms, self.table = int(ends[-1]), [linear, quadratic], np.eye(ends[-1])

    def _standard(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self._mean) / self._scale

    def nearest(self, actions: np.ndarray) -> np.ndarray:
        return self.code(actions)[:, self.bumps].argmax(axis=1)

    def traits(self, actions: np.ndarray) -> np.ndarray:
        return self._standard(actions)[:, :MOST_TRAITS]

    def code(self, actions: np.ndarray) -> np.ndarray:
        x = self._standard(actions)
        products, bumps = x[:, self._pairs[0]] * x[:, self._pairs[1]], matern(x / np.sqrt(x.shape[1]), self._centres)
        return np.hstack([np.ones((len(x), 1)), x, products, bumps], dtype=np.float32)

    def _draws(self, law: Law, n_rows: int, generator: np.random.Generator) -> list[np.ndarray]:
        """Each component's draws are evenly spread from a random offset, so their mean is close, and unbiased."""
        offsets = generator.random((n_rows, len(self._mean) + 1))
        steps = generator.random((N_DRAWS, offsets.shape[1])).argsort(axis=0) / N_DRAWS
        draws = [law.sample((offsets + step) % 1) for step in steps]
        return draws[:1] if all(np.array_equal(draws[0], draw) for draw in draws) else draws

    def choose(self, law: Law, n_rows: int, generator: np.random.Generator) -> Choice:
        draws = self._draws(law, n_rows, generator)
        return Choice(np.mean([self.code(draw) for draw in draws], axis=0), draws[0])

    def compare(self, law: Law, logged: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        draws = self._draws(law, len(logged), generator)
        gaps = (((np.array(draws) - logged) / self._scale) ** 2).mean(axis=2)
        return draws[0], np.exp(-gaps / (2 * NEAR**2)).mean(axis=0)


Actions = ListedActions | VectorActions


def action_coder(space: spaces.Space, logged: np.ndarray, ordered: bool, generator: np.random.Generator) -> Actions:
    """:param ordered: Whether neighbouring Discrete actions may be alike, as amounts are and names are not."""
    return ListedActions(space, ordered) if isinstance(space, spaces.Discrete) else VectorActions(logged, generator)


def read_target(actions: Actions, sample: Sample, laws: Laws, generator: np.random.Generator) -> Target:
    def choices(law_at: Callable[[np.ndarray], Law], n_rows: int) -> Choice:
        parts = [actions.choose(law_at(rows), len(rows), generator) for rows in chunks(np.arange(n_rows))]
        return Choice(*map(np.concatenate, zip(*parts, strict=True)))

    n_rows = len(sample.actions)
    now = [actions.compare(laws.now(rows), sample.actions[rows], generator) for rows in chunks(np.arange(n_rows))]
    drawn, agreement = map(np.concatenate, zip(*now, strict=True))
    return Target(drawn, agreement, choices(laws.following, n_rows), choices(laws.first, len(sample.starts)))
