"""A head's members, and their noise."""

from dataclasses import replace

import numpy as np
import scipy

from sb3_tdac.fitting import trees
from sb3_tdac.fitting.curves import seconds_per_step, train
from sb3_tdac.fitting.heads import Head, scaling_of
from sb3_tdac.fitting.selection import FLOOR
from sb3_tdac.fitting.shapes import FEWEST_ROWS
from sb3_tdac.fitting.tape import Input, Tape
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import CHANCE, LABEL, MEAN, MOST_INPUTS

NOISE_LEAF, MOST_NOISE_ROWS = 25, 10_000  # rows
SHAKE, MEMBER_STEPS = 0.05, 15


class Members:
    """
    :param resamples: For each member, a weight for each unit of the tape.
    :ivar spent: Seconds of the budget.
    """

    def __init__(self, tape: Tape, resamples: np.ndarray, rng: np.random.Generator) -> None:
        self.tape, self.resamples, self.rng, self.spent = tape, resamples, rng, 0.0

    def add_to(self, head: Head, seconds: float, most_rows: int) -> Head:
        """Each member is fitted again to all the rows, with its own weights for their units."""
        tape, rows = self.tape, head.question.rows
        weights = self.resamples[:, tape.units[rows]] * (tape.weights[rows] + 1e-9)
        depth = max((tape.lag_of(one.slot) for one in [*head.inputs, *head.tree.inputs]), default=0)
        is_known = tape.ages[rows] >= min(depth, np.quantile(tape.ages[rows], 0.25))
        target, curves = head.target, np.zeros(weights.shape)
        if head.scale:
            head, curves = self._curves(head, weights, is_known, seconds)
        else:
            head.curves = head.curves * len(weights)
        left = target - head.scale * scipy.special.expit(curves)
        if head.scale and head.kind != CHANCE:
            values = head.question.values
            left = values - np.clip(values - target + head.centre + head.scale * curves, *head.bounds)
        if head.scale and head.kind != CHANCE and head.error > FLOOR:
            some = tape.some(np.flatnonzero(is_known), min(most_rows, MOST_NOISE_ROWS), self.rng)
            head.tree = self._noise_tree(head, rows[some], curves.mean(0)[some], left.mean(0)[some])
        x = tape.read(head.tree.inputs, rows)
        x[:, [one.slot == MEAN for one in head.tree.inputs]] = curves.mean(0)[:, None]
        head.leaves, head.leftovers = head.tree.leaves(x), left.mean(0)
        head.pools = self._pools(head, left, weights, is_known)
        if not head.scale and head.kind != LABEL:
            head.leftovers = head.leftovers - np.array([mean for _, mean in head.pools[0]])[head.leaves]
        return head

    def _noise_tree(self, head: Head, rows: np.ndarray, means: np.ndarray, left: np.ndarray) -> Tree:
        """
        A reading may have calm and rough spells of its own. Control errors and actions then show the spell, and a
        policy would seem to cause it. So if its recent swing tells its noise, only what moves its mean may do so too.
        """

        def grown(inputs: list[Input]) -> Tree:
            x = np.column_stack([self.tape.read(inputs, rows), means])
            return Tree.grow([*inputs, Input(MEAN)], x, trees.classes_of(left), NOISE_LEAF)

        own, slot = [one for one in head.inputs if not one.times], head.question.slot
        swings = [Input(self.tape.swing_of(slot))] * (self.tape.lag_of(slot) == -1)
        tree = grown([*dict.fromkeys([*head.question.bendable, *own, *swings])])
        return grown(own + swings) if {*swings} & {*tree.inputs} else tree

    def _curves(self, head: Head, weights: np.ndarray, is_known: np.ndarray, seconds: float) -> tuple[Head, np.ndarray]:
        tape, rows, curve = self.tape, head.question.rows, head.curves[0]
        forced = [one for one in head.question.forced if one not in head.inputs and head.error > FLOOR]
        forced = forced[: MOST_INPUTS - len(head.inputs)]
        head.inputs, head.scaling = head.inputs + forced, np.hstack([head.scaling, scaling_of(tape.read(forced, rows))])
        curve = replace(curve, line=np.append(curve.line, np.zeros(len(forced))))
        x, size = (tape.read(head.inputs, rows) - head.scaling[0]) * head.scaling[1], len(curve.vector)
        n_steps = len(weights) * (MEMBER_STEPS if len(curve.units) else 2)
        most = max(int(len(rows) * min(seconds / n_steps / seconds_per_step(len(rows), size), 1)), FEWEST_ROWS)
        head.curves = []
        for own in weights:
            some = tape.some(np.flatnonzero(is_known), most, self.rng)
            data = head.data(tape, x[some], some)._replace(weights=own[some] / own[some].mean())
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
