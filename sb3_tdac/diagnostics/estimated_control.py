"""An actor-critic's objective, gradient and critic error, estimated from fresh trajectories."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.actions.reading import as_law
from sb3_tdac.core.spaces import Batch, as_tensors, batch_size
from sb3_tdac.diagnostics import rollouts
from sb3_tdac.diagnostics.actor_critic import ActorCritic
from sb3_tdac.diagnostics.rollouts import Trajectory, discounted_sums, mean_square_of_mean

N_TRAJECTORIES = 4
HORIZON = 50  # steps over which a reward is credited to an action, on average


class EstimatedControl:
    """
    :param as_seen: Applies the training environment's ``VecNormalize`` to raw observations.
    :param reward_scale: What ``VecNormalize`` divides rewards by.
    """

    def __init__(
        self,
        agent: ActorCritic,
        env: VecEnv,
        as_seen: Callable[[Batch], Batch],
        reward_scale: float,
        n_steps: int,
        generator: np.random.Generator,
    ) -> None:
        self.agent, self.as_seen, self.reward_scale, self.generator = agent, as_seen, reward_scale, generator
        self.trajectories = rollouts.run(env, self._act, n_steps, N_TRAJECTORIES, generator)
        self.gains = np.array(
            [part.rewards.sum(dtype=float) / self._durations(part).sum() for part in self.trajectories]
        )
        elapsed = [self._durations(part).sum() for part in self.trajectories]
        self.objective = float(np.average(self.gains, weights=elapsed))

    @torch.no_grad()
    def _act(self, observations: Batch) -> tuple[np.ndarray, np.ndarray]:
        """PPO's score belongs to its Gaussian before clipping, so that is the action to record."""
        policy, n_rows = self.agent.policy, batch_size(observations)
        space, distribution = policy.action_space, self.agent(as_tensors(self.as_seen(observations)))
        uniform = self.generator.random((n_rows, int(np.prod(space.shape))))
        if self.agent.eta is not None:
            actions = distribution.quantile(torch.as_tensor(uniform)).numpy()
            return actions, actions.astype(space.dtype)
        if not isinstance(space, spaces.Box):
            actions = as_law(distribution.distribution, space, n_rows).sample(uniform).reshape(-1, *space.shape)
            return actions.astype(float), actions
        normal = distribution.distribution
        actions = normal.loc.numpy() + normal.scale.numpy() * scipy.special.ndtri(uniform)
        actions = np.tanh(actions) if policy.squash_output else actions
        shaped = actions.reshape(-1, *space.shape)
        executed = policy.unscale_action(shaped) if policy.squash_output else shaped.clip(space.low, space.high)
        return actions, executed.astype(space.dtype)

    def _durations(self, part: Trajectory) -> np.ndarray:
        return 1 + self.agent.reset_delay * part.terminations

    def _values(self, observations: Batch) -> np.ndarray:
        return self.reward_scale * self.agent.values(self.as_seen(observations))

    def _centred_td_errors(self, part: Trajectory, gain: float, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """On the chain that restarts on termination, and the discount of whatever follows each step."""
        duration, discount = self.agent.reset_terms() if gamma < 1 else (1 + self.agent.reset_delay, 1.0)
        following = np.where(part.terminations, self._values(part.restarts), self._values(part.next_observations))
        discounts = np.where(part.terminations, discount, gamma)
        surplus = part.rewards - gain * np.where(part.terminations, duration, 1)
        td_errors = surplus + discounts * following - self._values(part.observations)
        return td_errors, discounts * (part.terminations | ~part.dones)

    @cached_property
    def grad_norm_sq(self) -> float:
        """
        A trajectory's own mean reward depends on its actions, and as a baseline it would shrink the gradient. So each
        takes its neighbour's, and the products are between different pairs, which are independent.
        """
        gradients, n_paired = [], len(self.gains) // 2 * 2
        for part, gain in zip(self.trajectories, self.gains[np.arange(n_paired) ^ 1], strict=False):
            td_errors, discounts = self._centred_td_errors(part, gain, 1.0)
            advantages = discounted_sums(td_errors, discounts * (1 - 1 / HORIZON))
            log_probs = self.agent(as_tensors(self.as_seen(part.observations))).log_prob(torch.as_tensor(part.actions))
            gradients.append(self.agent.gradient(log_probs @ torch.as_tensor(advantages / self._durations(part).sum())))
        return mean_square_of_mean(torch.stack(gradients).reshape(n_paired // 2, 2, -1).mean(1).numpy())

    @cached_property
    def tracking_error_sq(self) -> float:
        """The squared gap between the critic and the returns that followed, which includes those returns' noise."""
        agent, gaps = self.agent, []
        for part in self.trajectories:
            if agent.eta is None:
                discounts = agent.gamma * ~part.terminations
                td_errors = (
                    part.rewards + discounts * self._values(part.next_observations) - self._values(part.observations)
                )
                gaps.append(discounted_sums(td_errors, discounts * ~part.dones))
            else:
                td_errors, discounts = self._centred_td_errors(part, self.objective, agent.gamma)
                gaps.append(discounted_sums(td_errors, discounts * (1 - 1 / HORIZON)))
        errors = np.concatenate(gaps)
        return float(np.mean(errors**2) if agent.eta is None else errors.var())

    @property
    def average_reward_error_sq(self) -> float:
        assert self.agent.eta is not None
        return mean_square_of_mean(self.reward_scale * self.agent.eta - self.gains[:, None])
