"""STAC's update in torch: the reference, for any network and device."""

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.sb3.saving import LearnerState
from sb3_tdac.stac import settings as at
from sb3_tdac.stac.policies import MlpPolicy


class TorchLearner:
    """
    With ``d`` the delay of a termination, and 0 on any other step::

        delta = r - eta (1 + gamma + ... + gamma^d) + gamma^(1 + d) V(s') - V(s)
        z_critic = gamma lambda z_critic + grad V(s)
        z_actor = gamma lambda z_actor + grad (log pi(a | s) + c sign(delta) entropy)
        eta += rate delta,  or  rate (r - (1 + d) eta)
        critic = project(critic + step(delta z_critic)),  actor += step(delta z_actor)

    Each environment has its own traces, and one update is the mean of theirs.
    """

    backend = "torch"

    def __init__(self, policy: MlpPolicy, state: LearnerState, settings: np.ndarray, sums: np.ndarray) -> None:
        self.policy, self.settings, self.sums = policy, settings, sums
        self.state = dict(state.named_buffers())
        self.actor, self.critic = self.flats = FlatWeights(policy.actor), FlatWeights(policy.critic)

    @torch.no_grad()
    def act(self, observations: np.ndarray, uniform: np.ndarray, actions: np.ndarray) -> bool:
        """Fill in ``actions``; False if the actor has overflowed."""
        drawn = self.policy._distribution(self._tensor(observations)).quantile(self._tensor(uniform))
        actions[:] = drawn.cpu().numpy().reshape(actions.shape)
        return bool(np.isfinite(actions).all())

    def update(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        successors: np.ndarray,
        endings: np.ndarray,
        n_updates: int,
    ) -> bool:
        """Learn from one step of each environment; False, with the weights untouched, if that would diverge."""
        if not all(np.isfinite(row.dot(row)) for row in successors):
            return False
        settings, estimates, normalizer = self.settings, self.state["estimates"], self.policy.normalizer
        rewards = np.array([normalizer.admit(reward) for reward in rewards.tolist()])
        scale, eta = float(normalizer.scale), float(estimates[at.AVERAGE_REWARD])
        terminated = endings == at.TERMINATED
        surplus = rewards - eta * np.where(terminated, settings[at.RESET_DURATION], 1)
        discounts = np.where(terminated, settings[at.RESET_DISCOUNT], settings[at.GAMMA])
        values, td_errors = np.array(
            [
                self._trace(env, observations[[env]], actions[[env]], successors[[env]], surplus[env] / scale, discount)
                for env, discount in enumerate(discounts)
            ]
        ).T
        anchor = settings[at.ANCHOR] * float(estimates[at.MEAN_VALUE])
        actor = self._mean(td_errors, self.state["actor_traces"])
        critic = self._mean(td_errors - anchor, self.state["critic_traces"])
        if not self._step(actor, critic, n_updates):
            return False

        steps = np.where(terminated, settings[at.RESET_STEPS], 1)
        error = np.mean(rewards - eta * steps if settings[at.FROM_REWARD] else td_errors * scale)
        estimates[at.AVERAGE_REWARD] += at.average_reward_rate(settings, n_updates) * error
        estimates[at.MEAN_VALUE] += at.MEAN_VALUE_RATE * (values.mean() - estimates[at.MEAN_VALUE])
        for name in ("actor_traces", "critic_traces"):
            self.state[name][self._tensor(endings != at.CONTINUED)] = 0
        normalizer.observe(self._tensor(successors))
        self.sums += [1, np.mean((td_errors * scale) ** 2), float(critic.norm()), float(actor.norm()), eta]
        return True

    @torch.enable_grad()
    def _trace(
        self, env: int, observation: np.ndarray, action: np.ndarray, successor: np.ndarray, gain: float, discount: float
    ) -> tuple[float, float]:
        """Add one transition to its environment's traces, and return the value and the TD error."""
        policy, settings = self.policy, self.settings
        value = policy.critic(policy._inputs(self._tensor(observation))).sum()
        next_value = policy.critic(policy._inputs(self._tensor(successor))).item()
        td_error = gain + discount * next_value - value.item()
        pi = policy._distribution(self._tensor(observation))
        objective = (pi.log_prob(self._tensor(action)) + settings[at.ENT_COEF] * np.sign(td_error) * pi.entropy()).sum()
        decay = settings[at.GAMMA] * settings[at.TRACE_DECAY]
        self.state["critic_traces"][env].mul_(decay).add_(self.critic.gradient(value))
        self.state["actor_traces"][env].mul_(decay).add_(self.actor.gradient(objective))
        return value.item(), td_error

    def _step(self, actor: Tensor, critic: Tensor, n_updates: int) -> bool:
        settings, state = self.settings, self.state
        steps = (self.actor, actor, settings[at.ACTOR_RATE]), (self.critic, critic, settings[at.CRITIC_RATE])
        if not all(is_safe(float(direction.norm()), rate) for _, direction, rate in steps):
            return False
        if self.policy.optimizer_class is None:
            for (flat, direction, rate), name in zip(steps, ("actor_squares", "critic_squares"), strict=True):
                apply_step(int(settings[at.RULE]), flat.vector, state[name], direction, rate, n_updates)
        elif not apply_optimizer(self.policy.optimizer, *steps):
            return False
        project(self.critic, state["critic_centre"], settings[at.RADIUS])
        return True

    def _mean(self, td_errors: np.ndarray, traces: Tensor) -> Tensor:
        return self._tensor(td_errors / len(td_errors)).to(traces.dtype) @ traces

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.policy.device)
