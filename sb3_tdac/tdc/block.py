"""Turns transitions into the numbers that an update needs, asking the policies about many rows at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_tdac.core.actions.laws import Law
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import map_batch
from sb3_tdac.policies.policy import BoundPolicy, as_rows
from sb3_tdac.tdc.coverage import check_density, check_support, masks_matter, name_state
from sb3_tdac.tdc.engine import Block, Rows
from sb3_tdac.tdc.estimate import Estimand
from sb3_tdac.tdc.parts import Parts


class Recipe(NamedTuple):
    """:param generator: Draws the target's next action, where action values cannot average over it."""

    parts: Parts
    estimand: Estimand
    generator: np.random.Generator

    def block(self, rows: Rows) -> Block:
        parts, steps = self.parts, rows.steps
        inputs = next_inputs = parts.action_inputs(steps.actions)
        ratios = np.ones(len(steps.rewards))
        if parts.action_values:
            next_inputs = self._next_inputs(steps)
        elif rows.behavior_log_probs is not None or self.estimand.behavior not in (None, self.estimand.target):
            ratios = self._ratios(steps, rows.behavior_log_probs)
        columns = (
            *(parts.encoder(rows.seen), *inputs, parts.encoder(rows.next_seen), *next_inputs),
            *(steps.rewards, np.where(steps.terminations, 0.0, self.estimand.gamma), ratios),
        )
        return Block._make(np.ascontiguousarray(column, np.float64) for column in columns)

    def draw(self, n_rows: int) -> np.ndarray:
        """All that :meth:`block` takes from the generator for this many rows."""
        needs_draws = self.parts.action_values and not self.parts.has_heads
        return self.estimand.target.uniform(n_rows, self.generator) if needs_draws else np.zeros((n_rows, 0))

    def _next_inputs(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        target = self.estimand.target
        if steps.masks is not None and masks_matter(target, steps.observations, steps.masks):
            raise ValueError(
                "The target policy depends on the environment's action masks, but action values need its actions in "
                "states whose masks are not known. Use action_values=False, or a target that avoids the forbidden "
                "actions by itself."
            )

        # A terminal observation may be one that the policy cannot read, and its value is not used.
        def live(following: np.ndarray, current: np.ndarray) -> np.ndarray:
            return np.where(steps.terminations.reshape(-1, *[1] * (current.ndim - 1)), current, following)

        law = target(map_batch(live, steps.next_observations, steps.observations))
        return target_inputs(self.parts, target, law, lambda: self.draw(len(steps.rewards)))

    def _ratios(self, steps: Steps, logged: np.ndarray | None) -> np.ndarray:
        target, behavior = self.estimand.target, self.estimand.behavior
        actions, law = as_rows(steps.actions), target(steps.observations, steps.masks)
        check_density(law, "target")
        if logged is None:
            assert behavior is not None
            behavior_law = behavior(steps.observations, steps.masks)
            check_support(law, behavior_law, target, steps.observations)
            logged = behavior_law.log_prob(actions)
            if (impossible := logged == -np.inf).any():
                row = impossible.argmax()
                raise ValueError(
                    f"The action {steps.actions[row]} was taken in {name_state(target, steps.observations, row)}, "
                    "where behavior_policy never takes it, so that is not the policy behind this data. Pass the one "
                    "that was."
                )
        return np.exp(law.log_prob(actions) - logged)


def target_inputs(
    parts: Parts, target: BoundPolicy, law: Law, uniform: Callable[[], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The extras and heads of the target's action: averaged over Discrete actions, else sampled."""
    if parts.has_heads:
        table = np.ascontiguousarray(law.table())
        return np.zeros((len(table), 0)), table
    return parts.action_inputs(target.as_actions(law.sample(uniform())))
