"""Exact diagnostics of an actor-critic on a finite MDP, in float64. ``J`` is what its sampling policy earns."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.spaces import as_tensors
from sb3_tdac.diagnostics.actor_critic import Networks, Objective, check_jacobian_size
from tdac_envs import FiniteMDP
from tdac_envs.chains import stationary

MOST_HELD_WORK = 10**11  # actions times states cubed


class Decisions(NamedTuple):
    """
    The MDP as an actor-critic meets it. An action is held for some steps, or until a termination, which is followed by
    idle steps and a fresh start. The fields are discounted expectations over one such decision: ``[s, a]`` pay and
    duration, and ``[s, a, s']`` of the next one.
    """

    pay: np.ndarray
    durations: np.ndarray
    moves: np.ndarray

    @classmethod
    def of(cls, mdp: FiniteMDP, objective: Objective, gamma: float) -> "Decisions":
        if objective.hold > 1 and mdp.n_actions * mdp.n_states**3 > MOST_HELD_WORK:
            raise ValueError(
                f"An exact diagnostic of held actions on {mdp.n_states:,} states is too large: the limit for actions "
                f"times states cubed is {MOST_HELD_WORK:,}. Pass eval_env for estimates."
            )
        columns = []
        for chances, pay, durations, discounts in _steps(mdp, objective, gamma):
            going_on = chances * discounts * ~mdp.terminal
            once = np.stack([(chances * part).sum(axis=1) for part in (pay, durations, discounts * mdp.terminal)], 1)
            once[mdp.terminal, 1:] = 1  # Such a state is never reached, but the equations need a way out of it.
            sums = once
            for _ in range(objective.hold - 1):
                sums = once + going_on @ sums
            moves = np.linalg.matrix_power(going_on, objective.hold) + np.outer(sums[:, 2], mdp.start)
            columns.append((sums[:, 0], sums[:, 1], moves))
        return cls._make(np.stack(column, axis=1) for column in zip(*columns, strict=True))

    def chain(self, table: np.ndarray) -> np.ndarray:
        return np.einsum("sa,sat->st", table, self.moves)


def td_error_moments(
    mdp: FiniteMDP, objective: Objective, gamma: float, eta: float, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ``[s, a]`` mean and mean square of a decision's TD error."""
    means, squares = [], []
    for chances, pay, durations, discounts in _steps(mdp, objective, gamma):
        centred, mean, square = pay - eta * durations, values, values**2
        for _ in range(objective.hold):  # The target with one more step to go. A termination leads to a random start.
            rest = np.where(mdp.terminal, mdp.start @ values, mean)
            rest_sq = np.where(mdp.terminal, mdp.start @ values**2, square)
            mean = (chances * (centred + discounts * rest)).sum(axis=1)
            square = (chances * (centred**2 + 2 * centred * discounts * rest + discounts**2 * rest_sq)).sum(axis=1)
        means.append(mean - values)
        squares.append(square - 2 * mean * values + values**2)
    return np.stack(means, axis=1), np.stack(squares, axis=1)


def _steps(mdp: FiniteMDP, objective: Objective, gamma: float) -> Iterator[tuple[np.ndarray, ...]]:
    """For each action, the ``[s, s']`` probabilities and :meth:`Objective.outcomes`."""
    for action in range(mdp.n_actions):
        rewards = mdp.rewards[:, action].reshape(mdp.n_states, -1)
        chances = mdp.transitions[:, action] * ~mdp.terminal[:, None]
        yield chances, *objective.outcomes(rewards, mdp.terminal, gamma)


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
