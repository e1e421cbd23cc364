"""Fitting one head: the distribution of one number, given the present and the past."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy

from sb3_tdac.fitting import trees
from sb3_tdac.fitting.columns import Column
from sb3_tdac.fitting.curves import Curve, Data, seconds_per_step, train
from sb3_tdac.fitting.selection import FLOOR
from sb3_tdac.fitting.shapes import FEWEST_ROWS, Shape, Shaper, is_better
from sb3_tdac.fitting.tape import Input, Tape
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import AMOUNT, CHANCE, LABEL, MEAN, MOST_INPUTS, WHOLE, ZERO

MOST_NUMBERS, MOST_ROWS = 12_000_000, 30_000  # of the candidates, and of their rows
PER_NUMBER, TREE_WIDTH = 1.5e-7, 15  # seconds to choose among so many numbers; candidates that cost as much as a tree's
FEWEST_HELD = 3
NEARLY_SURE = 0.3  # the root of a tree's share of misses
MOST_MULTIPLIED = 24  # inputs
PILE = 0.02  # of the rows; so many at an end of a number's range show a bound
WALL = 1.0  # of its range; how far beyond that a reading may go
NOISE_LEAF = 25  # rows
SHAKE, MEMBER_STEPS = 0.05, 15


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
    :param scale: The size of the curve's unit, or 0 if the tree alone gives the number.
    :param pools: For each member and leaf, what :func:`trees.pool` gives.
    :param misses: What the head missed on held-out rows, in standard deviations; for labels, 1 or 0.
    :param worths: For some inputs, how much the fit would lose without them.
    :param leftovers: What the members missed on average, for each of the question's rows.
    """

    question: Question
    kind: int
    bounds: tuple[float, float]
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


class HeadFitter:
    """:param resamples: For each member, a weight for each unit of the tape."""

    def __init__(self, tape: Tape, question: Question, resamples: np.ndarray, rng: np.random.Generator) -> None:
        self.tape, self.question, self.resamples, self.rng = tape, question, resamples, rng
        values, column, different = question.values, question.column, np.unique(question.values)
        self.kind = WHOLE if (different == different.round()).all() and np.abs(different).max() < 2**50 else AMOUNT
        if len(different) == 2 and (column.n_labels == 2 or (not column.n_labels and len(values) > 20)):
            self.kind, self.target = CHANCE, 1.0 * (values == different[1])
        else:
            self.kind = self.kind if column.is_ordered else LABEL
            self.target = values - tape.values(question.base, question.rows)
        self.bounds, self.spent = self._bounds(), 0.0
        if self.kind != CHANCE:
            size = (lambda numbers: len(np.unique(numbers))) if column.n_labels else np.var
            if size(self.target) >= size(values):  # Its change is no simpler than itself.
                self.question, self.target = question._replace(base=ZERO), values

    def _bounds(self) -> tuple[float, float]:
        question, column, seen = self.question, self.question.column, self.question.values
        if self.kind == CHANCE:
            return seen.min(), seen.max()
        if question.is_action or column.n_labels:
            return column.low, column.high
        if question.base != ZERO:
            seen = np.append(seen, self.tape.values(question.base, question.rows))
        low, high, reach = seen.min(), seen.max(), WALL * np.ptp(seen)
        reach = np.ceil(reach) if self.kind == WHOLE else reach
        piles = [(question.values == end).sum() > max(PILE * len(question.values), 2) for end in (low, high)]
        floor = 0 if low >= 0 and (self.kind == WHOLE or question.base == ZERO) else -np.inf
        return (
            low if piles[0] else min(max(low - reach, column.low, floor), low),
            high if piles[1] else max(min(high + reach, column.high), high),
        )

    def fit(self, seconds: float) -> Head:
        question, head = self.question, Head(self.question, self.kind, self.bounds)
        fitted, held = self._split(seconds / 2)
        if self.kind == LABEL:
            head = self._by_tree(head, fitted, held, [])[0]
        elif np.ptp(self.target) > 0 and min(len(fitted), len(held)) >= FEWEST_HELD:
            head, losses = self._by_curve(head, fitted, held, seconds * 0.7 - self.spent / 2)
            if head.error > 5 * FLOOR or self.kind == CHANCE or question.column.n_labels:
                past = [one for one in head.inputs if one in question.past]
                kind = LABEL if question.column.n_labels > 2 else self.kind
                other, its_losses = self._by_tree(
                    Head(question, kind, self.bounds, worths=head.worths), fitted, held, past
                )
                if kind == LABEL:  # Near misses count for nothing if the values only name things.
                    wins = other.error < NEARLY_SURE or not is_better(losses, its_losses)
                else:  # Steps that win by luck would hide an amount's slope.
                    wins = is_better(its_losses, losses, sure=1 if kind == CHANCE else 3)
                head = other if wins else head
        elif np.ptp(self.target) > 0:
            head.misses = np.ones(1)
        return self._with_members(head, seconds * 0.3)

    def _split(self, seconds: float) -> tuple[np.ndarray, np.ndarray]:
        """Places among the question's rows, shuffled. Rows whose past is not known as far back as most are left out."""
        question, ages = self.question, self.tape.ages[self.question.rows]
        depth = max((self.tape.lag_of(one.slot) for one in question.past), default=0)
        rows = question.rows[ages >= min(depth, np.quantile(ages, 0.25))]
        width = len(question.present + _products(question) + question.past) + TREE_WIDTH * len(question.present) + 1
        self._most = int(np.clip(min(seconds / PER_NUMBER, MOST_NUMBERS) / width, FEWEST_ROWS, MOST_ROWS))
        most, self.spent = self._most, PER_NUMBER * width * min(self._most, len(rows))
        parts = self.tape.split(self.tape.some(rows, most, self.rng), 5, self.rng)
        return self.rng.permutation(question.rows.searchsorted(parts[0])), question.rows.searchsorted(parts[1])

    def _data(self, head: Head, x: np.ndarray, places: np.ndarray) -> Data:
        weights = self.tape.weights[self.question.rows[places]] + 1e-9
        target = (self.target[places] - head.centre) / head.scale
        values = self.question.values[places]
        sides = 1.0 * (values >= self.bounds[1]) - (values <= self.bounds[0])
        return Data(x, target, weights / weights.mean(), sides, self.kind == CHANCE)

    def _by_curve(self, head: Head, fitted: np.ndarray, held: np.ndarray, seconds: float) -> tuple[Head, np.ndarray]:
        question, products = self.question, _products(self.question)
        offered, n_plain = question.present + products + question.past, len(question.present)
        head.centre, head.scale = (0.0, 1.0) if self.kind == CHANCE else (self.target.mean(), self.target.std())
        x = self.tape.read(offered, question.rows[np.concatenate([fitted, held])])
        scaling = _scaling(x)
        x -= scaling[0]
        x *= scaling[1]
        data = self._data(head, x[: len(fitted)], fitted), self._data(head, x[len(fitted) :], held)
        bendable = [at for at, one in enumerate(question.present) if one in question.bendable and scaling[1, at] > 0]
        shaper = Shaper(*data, (n_plain, n_plain + len(products)), bendable, seconds, self.rng)
        shape: Shape = shaper.best()
        self.spent += seconds - shaper.seconds
        f = shape.curve(data[1].x[:, shape.places])
        head.inputs, head.scaling = [offered[at] for at in shape.places], scaling[:, shape.places]
        head.curves, head.worths = [shape.curve], {offered[at]: worth for at, worth in shape.worths.items()}
        head.misses = data[1].y - (f > 0) if self.kind == CHANCE else data[1].errors(f)
        return head, shape.losses

    def _by_tree(self, head: Head, fitted: np.ndarray, held: np.ndarray, past: list[Input]) -> tuple[Head, np.ndarray]:
        """The losses are on the curve's scale."""
        question, tape = self.question, self.tape
        if not len(fitted) or not len(held):
            return head, np.zeros(0)
        inputs, target = question.present + past, self.target
        classes = target[fitted] if head.kind == LABEL else trees.classes_of(target[fitted])
        head.tree = Tree.grow(inputs, tape.read(inputs, question.rows[fitted]), classes, 2)
        own, other = (head.tree.leaves(tape.read(head.tree.inputs, question.rows[at])) for at in (fitted, held))
        counts, weights = np.bincount(own, minlength=head.tree.n_leaves), tape.weights[question.rows[held]] + 1e-9
        totals, weights = np.bincount(own, target[fitted], head.tree.n_leaves), weights / weights.mean()
        if head.kind == CHANCE:
            chances = ((totals + 0.1) / (counts + 0.2))[other]
            head.misses = target[held] - (chances > 0.5)
            return head, -weights * np.log(np.where(target[held] > 0, chances, 1 - chances))
        errors = head.misses = (target[held] - (totals / np.maximum(counts, 1))[other]) / (self.target.std() or 1)
        if head.kind == LABEL:
            usual = [scipy.stats.mode(target[fitted][own == leaf]).mode for leaf in range(len(counts))]
            head.misses = 1.0 * (target[held] != np.array(usual)[other])
        return head, weights * errors**2

    def _with_members(self, head: Head, seconds: float) -> Head:
        """Each member is fitted again to all the rows, with its own weights for their units."""
        tape, rows = self.tape, self.question.rows
        weights = self.resamples[:, tape.units[rows]] * (tape.weights[rows] + 1e-9)
        depth = max((tape.lag_of(one.slot) for one in [*head.inputs, *head.tree.inputs]), default=0)
        is_known = tape.ages[rows] >= min(depth, np.quantile(tape.ages[rows], 0.25))
        target, curves = self.target, np.zeros(weights.shape)
        if head.scale:
            head, curves = self._curves(head, weights, is_known, seconds)
        else:
            head.curves = head.curves * len(weights)
        left = target - head.scale * scipy.special.expit(curves)
        if head.scale and head.kind != CHANCE:
            values = self.question.values
            left = values - np.clip(values - target + head.centre + head.scale * curves, *head.bounds)
        if head.scale and head.kind != CHANCE and head.error > FLOOR:
            inputs = [*dict.fromkeys([*self.question.bendable, *(one for one in head.inputs if not one.times)])]
            some = tape.some(np.flatnonzero(is_known), min(self._most, MOST_ROWS // 3), self.rng)
            x = np.column_stack([tape.read(inputs, rows[some]), curves.mean(0)[some]])
            head.tree = Tree.grow([*inputs, Input(MEAN)], x, trees.classes_of(left.mean(0)[some]), NOISE_LEAF)
        x = tape.read(head.tree.inputs, rows)
        x[:, [one.slot == MEAN for one in head.tree.inputs]] = curves.mean(0)[:, None]
        head.leaves, head.leftovers = head.tree.leaves(x), left.mean(0)
        head.pools = self._pools(head, left, weights, is_known)
        if not head.scale and head.kind != LABEL:
            head.leftovers = head.leftovers - np.array([mean for _, mean in head.pools[0]])[head.leaves]
        return head

    def _curves(self, head: Head, weights: np.ndarray, is_known: np.ndarray, seconds: float) -> tuple[Head, np.ndarray]:
        tape, rows, curve = self.tape, self.question.rows, head.curves[0]
        forced = [one for one in self.question.forced if one not in head.inputs and head.error > FLOOR]
        forced = forced[: MOST_INPUTS - len(head.inputs)]
        head.inputs, head.scaling = head.inputs + forced, np.hstack([head.scaling, _scaling(tape.read(forced, rows))])
        curve = replace(curve, line=np.append(curve.line, np.zeros(len(forced))))
        x, size = (tape.read(head.inputs, rows) - head.scaling[0]) * head.scaling[1], len(curve.vector)
        n_steps = len(weights) * (MEMBER_STEPS if len(curve.units) else 2)
        most = max(int(len(rows) * min(seconds / n_steps / seconds_per_step(len(rows), size), 1)), FEWEST_ROWS)
        head.curves = []
        for own in weights:
            some = tape.some(np.flatnonzero(is_known), most, self.rng)
            data = self._data(head, x[some], some)._replace(weights=own[some] / own[some].mean())
            member = train(curve.shaken(SHAKE, self.rng), data, MEMBER_STEPS)[0]
            new, old = (np.average(data.losses(one(data.x)), weights=data.weights) for one in (member, curve))
            has_recovered = new < 1.1 * old + FLOOR**2
            head.curves.append(member if has_recovered else train(curve, data, MEMBER_STEPS // 3)[0])
        self.spent += n_steps * seconds_per_step(min(most, len(rows)), size)
        return head, np.array([one(x) for one in head.curves])

    def _pools(self, head: Head, left: np.ndarray, weights: np.ndarray, is_known: np.ndarray) -> list[list]:
        """A leaf shifts a curve only where that is clearly right."""
        pools: list[list] = [[] for _ in weights]
        for leaf in range(head.tree.n_leaves):
            places = np.flatnonzero((head.leaves == leaf) & is_known)
            places = places if len(places) else np.arange(len(is_known))
            own = head.leftovers[places]
            is_shifted = not head.scale or abs(own.mean()) > 3 * own.std() / np.sqrt(len(own))
            for member, errors, shares in zip(pools, left[:, places], weights[:, places], strict=True):
                order = errors.argsort()
                values, mean = trees.pool(errors[order], shares[order], head.kind == LABEL)
                member.append((values, mean) if is_shifted else (values - mean, 0.0))
        return pools


def _products(question: Question) -> list[Input]:
    """The inputs that came last are the action and the next readings, so those are kept."""
    pairs = itertools.combinations_with_replacement(question.bendable[-MOST_MULTIPLIED:], 2)
    return [one._replace(times=other) for one, other in pairs if one.slot != other.slot or np.isnan(one.label)]


def _scaling(x: np.ndarray) -> np.ndarray:
    """What to take off each column, and then to multiply it by. A constant one becomes 0."""
    centres, spreads = x.mean(0), x.std(0)
    return np.array([centres, np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 1e-12 * abs(centres))])
