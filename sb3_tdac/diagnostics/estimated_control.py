"""An actor-critic's objective, gradient and critic error, estimated from fresh trajectories."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.actions.reading import as_law
from sb3_tdac.core.record import CONTINUED, TRUNCATED
from sb3_tdac.core.spaces import Batch, as_tensors, batch_size
from sb3_tdac.diagnostics import rollouts
from sb3_tdac.diagnostics.actor_critic import ActorCritic
from sb3_tdac.diagnostics.rollouts import Trajectory, discounted_sums, mean_square_of_mean

HORIZON = 50  # decisions over which a reward is credited to an action, on average


class EstimatedControl:
    """:param as_seen: Applies the training environment's ``VecNormalize`` to raw observations."""

    def __init__(
        self,
        agent: ActorCritic,
        env: VecEnv,
        as_seen: Callable[[Batch], Batch],
        n_steps: int,
        generator: np.random.Generator,
    ) -> None:
        self.agent, self.as_seen, self.generator = agent, as_seen, generator
        self.trajectories = rollouts.run(env, self._act, n_steps, generator, agent.objective.hold, agent.takes_masks)
        self.sign = sum(part.steps.rewards.sum(dtype=float) for part in self.trajectories)
        paid, self.elapsed = np.transpose([np.sum(self._outcomes(part, 1.0)[:2], axis=1) for part in self.trajectories])
        self.gains, self.objective = paid / self.elapsed, float(paid.sum() / self.elapsed.sum())

    @torch.no_grad()
    def _act(self, observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """PPO's score belongs to its Gaussian before clipping, so that is the action to record."""
        policy, n_rows = self.agent.policy, batch_size(observations)
        space, distribution = policy.action_space, self.agent(as_tensors(self.as_seen(observations)), masks)
        uniform = self.generator.random((n_rows, int(np.prod(space.shape))))
        if self.agent.eta is not None:
            actions = distribution.quantile(torch.as_tensor(uniform)).numpy()
            return actions, actions.astype(space.dtype)
        if not isinstance(space, spaces.Box):
            parts = getattr(distribution, "distributions", None) or distribution.distribution
            actions = as_law(parts, space, n_rows).sample(uniform).reshape(-1, *space.shape)
            return actions.astype(float), actions
        normal = distribution.distribution
        actions = normal.loc.numpy() + normal.scale.numpy() * scipy.special.ndtri(uniform)
        actions = np.tanh(actions) if policy.squash_output else actions
        shaped = actions.reshape(-1, *space.shape)
        executed = policy.unscale_action(shaped) if policy.squash_output else shaped.clip(space.low, space.high)
        return actions, executed.astype(space.dtype if space.dtype.kind == "f" else np.float32)  # SB3 does not round.

    def _outcomes(self, part: Trajectory, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.agent.objective.outcomes(part.steps.rewards, part.steps.terminations, gamma, self.sign)

    def _values(self, observations: Batch) -> np.ndarray:
        return self.agent.values(self.as_seen(observations))

    def _advantages(self, part: Trajectory, gain: float, gamma: float) -> np.ndarray:
        """For each decision, on the chain that restarts on termination. The critic is trusted only at decisions."""
        steps, (pay, durations, discounts) = part.steps, self._outcomes(part, gamma)
        following = np.where(steps.terminations, self._values(part.restarts), self._values(steps.next_observations))
        td_errors = pay - gain * durations + discounts * following - self._values(steps.observations)
        fading = 1 - np.roll(part.decides, -1) / HORIZON
        return discounted_sums(td_errors, discounts * fading * (steps.endings != TRUNCATED))[part.decides]

    @cached_property
    def grad_norm_sq(self) -> float:
        """
        A trajectory's own mean reward depends on its actions, and as a baseline it would shrink the gradient. So each
        takes its neighbour's, and the products are between different pairs, which are independent.
        """
        gradients, n_paired = [], len(self.gains) // 2 * 2
        for index, part in enumerate(self.trajectories[:n_paired]):
            weights = self._advantages(part, self.gains[index ^ 1], 1.0) / self.elapsed[index]
            chosen = part.steps.take(part.decides)
            distribution = self.agent(as_tensors(self.as_seen(chosen.observations)), chosen.masks)
            log_probs = distribution.log_prob(torch.as_tensor(part.recorded[part.decides]))
            gradients.append(self.agent.gradient(log_probs @ torch.as_tensor(weights)))
        return mean_square_of_mean(torch.stack(gradients).reshape(n_paired // 2, 2, -1).mean(1).numpy())

    @cached_property
    def tracking_error_sq(self) -> float:
        """The squared gap between the critic and the returns that followed, which includes those returns' noise."""
        gamma, gaps = self.agent.gamma, []
        if self.agent.eta is not None:
            gaps = [self._advantages(part, self.objective, gamma) for part in self.trajectories]
            return float(np.concatenate(gaps).var())
        for steps, *_ in self.trajectories:
            discounts = gamma * ~steps.terminations
            following, values = self._values(steps.next_observations), self._values(steps.observations)
            td_errors = steps.rewards + discounts * following - values
            gaps.append(discounted_sums(td_errors, discounts * (steps.endings == CONTINUED)))
        return float(np.mean(np.concatenate(gaps) ** 2))

    @property
    def average_reward_error_sq(self) -> float:
        assert self.agent.eta is not None
        return mean_square_of_mean(self.agent.eta - self.gains[:, None])
