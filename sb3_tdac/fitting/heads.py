"""A head: the distribution of one number, given the present and the past."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sb3_tdac.fitting.columns import Column
from sb3_tdac.fitting.curves import Curve, Data
from sb3_tdac.fitting.tape import Input, Tape
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import CHANCE, ZERO


class Question(NamedTuple):
    """
    :param values: To predict, one for each of ``rows``, which are those where the slot ``when[0]`` holds ``when[1]``.
    :param base: The slot whose change is predicted.
    :param bendable: Those of ``present`` that a curve may bend.
    :param forced: Inputs that the members get even if no effect of theirs is clear, so that their spread shows it.
    """

    slot: int
    column: Column
    values: np.ndarray
    rows: np.ndarray
    present: list[Input]
    bendable: list[Input]
    past: list[Input]
    forced: Sequence[Input] = ()
    base: int = ZERO
    when: tuple[int, float] = (ZERO, 0)
    is_action: bool = False


@dataclass
class Head:
    """
    :param target: For each of the question's rows: the value, its change, or whether it is the higher of two.
    :param scale: The size of the curve's unit, or 0 if the tree alone gives the number.
    :param pools: For each member and leaf, what :func:`trees.pool` gives.
    :param misses: What the head missed on held-out rows, in standard deviations; for labels, 1 or 0.
    :param worths: For some inputs, how much the fit would lose without them.
    :param leftovers: What the members missed on average, for each of the question's rows.
    """

    question: Question
    kind: int
    bounds: tuple[float, float]
    target: np.ndarray
    centre: float = 0.0
    scale: float = 0.0
    inputs: list[Input] = field(default_factory=list)
    scaling: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    curves: list[Curve] = field(default_factory=lambda: [Curve.flat(0)])
    tree: Tree = field(default_factory=Tree.stump)
    pools: list[list[tuple[np.ndarray, float]]] = field(default_factory=list)
    misses: np.ndarray = field(default_factory=lambda: np.zeros(1))
    worths: dict[Input, float] = field(default_factory=dict)
    leftovers: np.ndarray = field(default_factory=lambda: np.zeros(0))
    leaves: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.misses**2)))

    def data(self, tape: Tape, x: np.ndarray, places: np.ndarray) -> Data:
        """What its curve is fitted to, at some places among the question's rows."""
        weights, values = tape.weights[self.question.rows[places]] + 1e-9, self.question.values[places]
        sides = 1.0 * (values >= self.bounds[1]) - (values <= self.bounds[0])
        target = (self.target[places] - self.centre) / self.scale
        return Data(x, target, weights / weights.mean(), sides, self.kind == CHANCE)


def scaling_of(x: np.ndarray) -> np.ndarray:
    """What to take off each column, and then to multiply it by. A constant one becomes 0."""
    centres, spreads = x.mean(0), x.std(0)
    return np.array([centres, np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 1e-12 * abs(centres))])
