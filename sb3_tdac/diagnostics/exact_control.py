"""Exact diagnostics of an actor-critic on a finite MDP, in float64. ``J`` is what its sampling policy earns."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.spaces import as_tensors
from sb3_tdac.diagnostics.actor_critic import Networks, check_jacobian_size
from sb3_tdac.diagnostics.decisions import Decisions, td_error_moments
from tdac_envs import FiniteMDP
from tdac_envs.chains import stationary


class ExactControl:
    """
    The quantities at one set of weights. Each is computed when first read.

    :param observations: What the networks see in each state.
    :param masks: The actions that each state allows.
    :ivar mu: The long-run share of the decisions that are made in each state.
    """

    def __init__(self, agent: Networks, mdp: FiniteMDP, observations: np.ndarray, masks: np.ndarray | None) -> None:
        check_jacobian_size(mdp.n_states, agent)
        self.agent, self.mdp, self.observations = agent, mdp, observations
        self.masks = masks if agent.takes_masks else None
        self.probabilities: Tensor = self._log_probabilities(slice(None)).exp()
        # A probability that has rounded to 0 must not cut the chain in two.
        self.table = np.maximum(self.probabilities.detach().numpy(), 1e-12) * (1 if self.masks is None else self.masks)
        if agent.objective.per_episode and not mdp.terminal.any():
            raise ValueError(
                "This model counts its reward per episode, but only a time limit ends this MDP's, and exact "
                "diagnostics know none. Pass eval_env for estimates."
            )
        self.decisions = Decisions.of(mdp, agent.objective, 1.0)
        self.mu = stationary(self.decisions.chain(self.table))
        self.objective = self._mean(self.decisions.pay) / self._mean(self.decisions.durations)

    @cached_property
    def gradient(self) -> Tensor:
        """The policy gradient theorem, with each decision's weight divided by the mean duration of one."""
        pay, durations, moves = self.decisions
        action_values = pay - self.objective * durations + moves @ self._values(self.decisions, self.mu)
        weights = self.mu[:, None] * action_values / self._mean(durations)
        return self.agent.gradient((torch.tensor(weights) * self.probabilities).sum())

    @property
    def grad_norm_sq(self) -> float:
        return float(self.gradient @ self.gradient)

    @cached_property
    def value_errors(self) -> np.ndarray:
        agent = self.agent
        if agent.has_action_values:
            truth = self._action_values(agent.gamma)[np.arange(len(self.table)), self.table.argmax(axis=1)]
        elif agent.eta is None:
            truth = self.mdp.values(self.table, agent.gamma)
        elif agent.gamma == 1:
            truth = self._values(self.decisions, self.mu)
        else:
            truth = self._values(Decisions.of(self.mdp, agent.objective, agent.gamma), 0)
        return agent.values(self.observations, self.masks) - truth

    def _action_values(self, gamma: float) -> np.ndarray:
        mdp = self.mdp
        backups = np.atleast_3d(mdp.rewards) + gamma * mdp.values(self.table, gamma)
        return (mdp.transitions * backups).sum(axis=2)

    @property
    def tracking_error_sq(self) -> float:
        """The errors' variance, since a constant added to the values changes no advantage."""
        return float(self.mu @ (self.value_errors - self.mu @ self.value_errors) ** 2)

    @property
    def value_error_sq(self) -> float:
        return float(self.mu @ self.value_errors**2)

    @property
    def average_reward_error_sq(self) -> float:
        assert self.agent.eta is not None
        return (self.agent.eta - self.objective) ** 2

    def update_variance(self) -> float:
        """Of STAC's ``delta grad log pi(a | s)`` for one decision, at the present critic and eta, without traces."""
        agent = self.agent
        assert agent.eta is not None
        values = agent.values(self.observations)
        errors, squares = td_error_moments(self.mdp, agent.objective, agent.gamma, agent.eta, values)
        second_moment, mean = 0.0, 0.0
        for state in np.flatnonzero(self.mu):
            chances = self.mu[state] * self.table[state]
            scores = np.stack([agent.gradient(log_prob).numpy() for log_prob in self._log_probabilities([state])[0]])
            second_moment += (chances * squares[state]) @ (scores**2).sum(axis=1)
            mean += (chances * errors[state]) @ scores
        return max(float(second_moment - np.sum(np.square(mean))), 0.0)

    def _log_probabilities(self, states: slice | list) -> Tensor:
        masks = None if self.masks is None else self.masks[states]
        return self.agent(as_tensors(self.observations[states]), masks).distribution.logits

    def _mean(self, quantity: np.ndarray) -> float:
        """Of an ``[s, a]`` table, over decisions."""
        return float(self.mu @ (self.table * quantity).sum(axis=1))

    def _values(self, decisions: Decisions, level: np.ndarray | float) -> np.ndarray:
        """The sums of (reward - J). Without a discount their level is free, and ``level=mu`` gives them mean 0."""
        centred = (self.table * (decisions.pay - self.objective * decisions.durations)).sum(axis=1)
        return np.linalg.solve(np.eye(len(centred)) - decisions.chain(self.table) + level, centred)
