"""Choosing what a head predicts, and whether by a curve or by a tree."""

import itertools

import numpy as np
import scipy

from sb3_tdac.fitting import trees
from sb3_tdac.fitting.heads import Head, Question, scaling_of
from sb3_tdac.fitting.members import Members
from sb3_tdac.fitting.selection import NEARLY_EXACT
from sb3_tdac.fitting.shapes import FEWEST_ROWS, Shape, Shaper, is_better
from sb3_tdac.fitting.tape import Input, Tape
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import AMOUNT, CHANCE, LABEL, WHOLE, ZERO

MOST_NUMBERS, MOST_ROWS = 12_000_000, 30_000  # of the candidates, and of their rows
PER_NUMBER, TREE_WIDTH = 1.5e-7, 15  # seconds to choose among so many numbers; candidates that cost as much as a tree's
FEWEST_HELD = 3
NEARLY_SURE = 0.3  # the root of a tree's share of misses
MOST_MULTIPLIED = 24  # inputs
PILE = 0.02  # of the rows; so many at an end of a number's range show a bound
WALL = 1.0  # of its range; how far beyond that a reading may go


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
        ceiling = 0 if high <= 0 and question.base == ZERO else np.inf  # as for a cost, with its sign turned
        return (
            low if piles[0] else min(max(low - reach, column.low, floor), low),
            high if piles[1] else max(min(high + reach, column.high, ceiling), high),
        )

    def fit(self, seconds: float) -> Head:
        question, head = self.question, Head(self.question, self.kind, self.bounds, self.target)
        fitted, held = self._split(seconds / 2)
        if self.kind == LABEL:
            head = self._by_tree(head, fitted, held, [])[0]
        elif np.ptp(self.target) > 0 and min(len(fitted), len(held)) >= FEWEST_HELD:
            head, losses = self._by_curve(head, fitted, held, seconds * 0.7 - self.spent / 2)
            if head.error > NEARLY_EXACT or self.kind == CHANCE or question.column.n_labels:
                past = [one for one in head.inputs if one in question.past]
                kind = LABEL if question.column.n_labels > 2 else self.kind
                other, its_losses = self._by_tree(
                    Head(question, kind, self.bounds, self.target, worths=head.worths), fitted, held, past
                )
                if kind == LABEL:  # Near misses count for nothing if the values only name things.
                    is_nearly_sure = other.error < NEARLY_SURE and head.error > NEARLY_EXACT
                    wins = is_nearly_sure or not is_better(losses, its_losses)
                else:  # Steps that win by luck would hide an amount's slope.
                    wins = is_better(its_losses, losses, sure=1 if kind == CHANCE else 3)
                head = other if wins else head
        elif np.ptp(self.target) > 0:
            head.misses = np.array([-1.0, 1.0])  # Nothing is known, so all of it counts as noise.
        members = Members(self.tape, self.resamples, self.rng)
        head = members.add_to(head, seconds * 0.3, self._most)
        self.spent += members.spent
        return head

    def _split(self, seconds: float) -> tuple[np.ndarray, np.ndarray]:
        """Places among the question's rows, shuffled. Rows whose past is not known as far back as most are left out."""
        question, ages = self.question, self.tape.ages[self.question.rows]
        depth = max((self.tape.lag_of(one.slot) for one in question.past), default=0)
        rows = question.rows[ages >= min(depth, np.quantile(ages, 0.25))]
        width = len(question.present + _products(question) + question.past) + TREE_WIDTH * len(question.present) + 1
        self._most = int(np.clip(min(seconds / PER_NUMBER, MOST_NUMBERS) / width, FEWEST_ROWS, MOST_ROWS))
        self.spent = PER_NUMBER * width * min(self._most, len(rows))
        parts = self.tape.split(self.tape.some(rows, self._most, self.rng), 5, self.rng)
        return self.rng.permutation(question.rows.searchsorted(parts[0])), question.rows.searchsorted(parts[1])

    def _by_curve(self, head: Head, fitted: np.ndarray, held: np.ndarray, seconds: float) -> tuple[Head, np.ndarray]:
        question, products = self.question, _products(self.question)
        offered, n_plain = question.present + products + question.past, len(question.present)
        head.centre, head.scale = (0.0, 1.0) if self.kind == CHANCE else (self.target.mean(), self.target.std())
        x = self.tape.read(offered, question.rows[np.concatenate([fitted, held])])
        scaling = scaling_of(x)
        x -= scaling[0]
        x *= scaling[1]
        data = head.data(self.tape, x[: len(fitted)], fitted), head.data(self.tape, x[len(fitted) :], held)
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


def _products(question: Question) -> list[Input]:
    """The inputs that came last are the action and the next readings, so those are kept."""
    pairs = itertools.combinations_with_replacement(question.bendable[-MOST_MULTIPLIED:], 2)
    return [one._replace(times=other) for one, other in pairs if one.slot != other.slot or np.isnan(one.label)]
