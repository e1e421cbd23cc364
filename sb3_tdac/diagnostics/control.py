"""Exact diagnostics of an actor-critic on a finite MDP, in float64. ``J`` is its sampling policy's reward per step."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.spaces import as_tensors
from sb3_tdac.diagnostics.actor_critic import ActorCritic
from sb3_tdac.diagnostics.finite import check_jacobian_size
from tdac_envs import FiniteMDP


class ExactControl:
    """
    The quantities at one set of weights. Each is computed when first read.

    :param observations: What the networks see in each state.
    :param reward_scale: What ``VecNormalize`` divides rewards by, which also scales what the model has learnt.
    """

    def __init__(self, agent: ActorCritic, mdp: FiniteMDP, observations: np.ndarray, reward_scale: float = 1) -> None:
        check_jacobian_size(mdp.n_states, agent)
        self.agent, self.mdp, self.observations, self.reward_scale = agent, mdp, observations, reward_scale
        self.probabilities: Tensor = agent(as_tensors(observations)).distribution.probs
        # A probability that has rounded to 0 must not cut the chain in two.
        self.table = np.maximum(self.probabilities.detach().numpy(), 1e-12)
        self.mu = mdp.stationary_distribution(self.table)
        self.objective = mdp.average_reward(self.table, agent.reset_delay)

    @cached_property
    def gradient(self) -> Tensor:
        """The policy gradient theorem, with each step's weight divided by the mean duration of a step."""
        mdp, delay = self.mdp, self.agent.reset_delay
        action_values = mdp._mean_rewards + mdp.transitions @ mdp.differential_values(self.table, delay)
        weights = self.mu[:, None] * action_values / (self.mu @ (self.table * mdp._durations(delay)).sum(axis=1))
        return self.agent.gradient((torch.tensor(weights) * self.probabilities).sum())

    @property
    def grad_norm_sq(self) -> float:
        return float(self.gradient @ self.gradient)

    @cached_property
    def value_errors(self) -> np.ndarray:
        return self.reward_scale * self.agent.values(self.observations) - self._true_values()

    @property
    def tracking_error_sq(self) -> float:
        """STAC's values have a free offset, so theirs is the error's variance."""
        offset = 0 if self.agent.eta is None else self.mu @ self.value_errors
        return float(self.mu @ (self.value_errors - offset) ** 2)

    @property
    def value_error_sq(self) -> float:
        return float(self.mu @ self.value_errors**2)

    @property
    def average_reward_error_sq(self) -> float:
        assert self.agent.eta is not None
        return (self.reward_scale * self.agent.eta - self.objective) ** 2

    def _true_values(self) -> np.ndarray:
        mdp, agent, table = self.mdp, self.agent, self.table
        if agent.eta is None:
            return mdp.values(table, agent.gamma)
        if agent.gamma == 1:
            return mdp.differential_values(table, agent.reset_delay)
        duration, discount = agent.reset_terms()
        ending = (table * mdp._ending).sum(axis=1)
        chain = agent.gamma * mdp._moves(table) * ~mdp.terminal + discount * np.outer(ending, mdp.start)
        surplus = (table * mdp._mean_rewards).sum(axis=1) - self.objective * (1 + ending * (duration - 1))
        return np.linalg.solve(np.eye(mdp.n_states) - chain, surplus)

    def update_variance(self) -> float:
        """Of STAC's ``delta grad log pi(a | s)`` for one transition, at the present critic and eta, without traces."""
        mdp, agent = self.mdp, self.agent
        assert agent.eta is not None
        values, eta = self.reward_scale * agent.values(self.observations), self.reward_scale * agent.eta
        duration, discount = agent.reset_terms()
        # A termination is followed by a random start, which adds to the TD error's spread.
        restart = mdp.start @ values
        following = np.where(mdp.terminal, discount * restart - eta * duration, agent.gamma * values - eta)
        spread = mdp.terminal * discount**2 * (mdp.start @ (values - restart) ** 2)
        second_moment, mean = 0.0, 0.0
        for state in np.flatnonzero(self.mu):
            td_errors = mdp.rewards[state].reshape(mdp.n_actions, -1) + following - values[state]
            chances = self.mu[state] * self.table[state][:, None] * mdp.transitions[state]
            log_probs = agent(as_tensors(self.observations[[state]])).distribution.logits[0]
            scores = np.stack([agent.gradient(log_prob).numpy() for log_prob in log_probs])
            second_moment += (chances * (td_errors**2 + spread)).sum(axis=1) @ (scores**2).sum(axis=1)
            mean += (chances * td_errors).sum(axis=1) @ scores
        return max(float(second_moment - np.sum(np.square(mean))), 0.0)
