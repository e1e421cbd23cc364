"""What can be known of a user's own rule only by calling it. Each call is on a copy, so the run is left alone."""

import copy

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.record import CONTINUED, TERMINATED, Steps
from sb3_tdac.diagnostics.projected_error import ProjectedError
from sb3_tdac.tdc.engine import Block
from sb3_tdac.tdc.snapshot import Snapshot
from sb3_tdac.tdc.step import Step, Weights, follow

MOST_OUTCOMES = 20_000  # triples (s, a, s'), each of which takes a millisecond or so


class OwnRule:
    """A rule with its memory, such as a trace, as it is now."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.weights = Weights.of(copy.deepcopy(snapshot.policy).parts(), copy.deepcopy(snapshot.aux))
        self.spare_rule, self.scale = snapshot.spare_rule, float(snapshot.policy.normalizer.scale)
        self.has_learnt = snapshot.has_learnt

    def has_aux(self, block: Block, steps: Steps) -> bool:
        """Whether it moves auxiliary weights at this first row."""
        return self._directions(block, steps._replace(starts=np.ones_like(steps.starts)), 0)[1] is not None

    def update_variance(self, problem: ProjectedError) -> float:
        """``E|G - E G|^2``, in the environment's units, if the transition were the next of stream 0."""
        chances, states, actions, successors = outcomes(problem)
        if len(chances) > MOST_OUTCOMES:
            raise ValueError(
                f"The variance of a rule of your own takes a call for each of the {len(chances):,} possible "
                f"transitions, and the limit is {MOST_OUTCOMES:,}. Use a smaller MDP."
            )
        second_moment, mean = 0.0, torch.zeros(len(self.weights.theta.vector), dtype=torch.float64)
        for row, chance in enumerate(chances):
            block, steps = transitions(problem, states[[row]], actions[[row]], successors[[row]])
            steps.starts[0] = not self.has_learnt
            direction = self.scale * self._directions(block, steps, 0)[0].to("cpu", torch.float64)
            second_moment, mean = second_moment + chance * float(direction @ direction), mean + chance * direction
        return max(second_moment - float(mean @ mean), 0.0)

    def _directions(self, block: Block, steps: Steps, row: int) -> tuple[Tensor, Tensor | None]:
        step = Step(self.weights, block, steps, row, float(block.rewards[row]) / self.scale)
        return follow(self.spare_rule(), step, self.weights)


def outcomes(problem: ProjectedError) -> tuple[np.ndarray, ...]:
    """The probability, state, action and successor of every transition that can occur."""
    chances = (problem.mu[:, None] * problem.behavior)[:, :, None] * problem.mdp.transitions
    return chances[chances > 0], *np.nonzero(chances)


def transitions(
    problem: ProjectedError, states: np.ndarray, actions: np.ndarray, successors: np.ndarray
) -> tuple[Block, Steps]:
    mdp, parts, ones = problem.mdp, problem.parts, np.ones(len(states))
    rewards, ends = mdp.rewards[(states, actions, successors)[: mdp.rewards.ndim]], mdp.terminal[successors]
    extras, heads = parts.action_inputs(actions)
    next_heads = problem.target[successors] if parts.action_values else heads
    ratios = ones if parts.action_values else problem.target[states, actions] / problem.behavior[states, actions]
    here, there = (parts.encoder(problem.observations[rows]) for rows in (states, successors))
    block = Block(here, extras, heads, there, extras, next_heads, rewards, problem.gamma * ~ends, ratios)
    endings, streams = np.where(ends, TERMINATED, CONTINUED), np.zeros(len(states), np.int64)
    return block, Steps(mdp.features[states], actions, rewards, mdp.features[successors], endings, streams, ones > 0)
