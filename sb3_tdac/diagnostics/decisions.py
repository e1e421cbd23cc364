"""
A finite MDP as an actor-critic meets it: one decision after another. An action is held for some steps, or until a
termination, which is followed by idle steps and a fresh start.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_tdac.core.goal import Idling
from tdac_envs import FiniteMDP

MOST_HELD_WORK = 10**11  # actions times states cubed


class Objective(NamedTuple):
    """
    What a model counts.

    :param idling: In the environment's units.
    :param hold: The steps for which an action is held.
    :param per_episode: Whether an episode's end lasts one unit of time, and other steps none.
    """

    idling: Idling = Idling()
    hold: int = 1
    per_episode: bool = False

    def outcomes(
        self, rewards: np.ndarray, ends: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """
        Each step with its idle steps: the discounted pay, the discounted duration, and the discount of what follows.
        """
        if self.per_episode:
            return rewards, ends.astype(float), np.full(ends.shape, gamma)
        delays = ends * self.idling.delay
        idle = delays if gamma == 1 else gamma * (1 - gamma**delays) / (1 - gamma)
        return rewards + self.idling.pay * idle, 1 + idle, gamma ** (1 + delays)


class Decisions(NamedTuple):
    """Discounted expectations over one decision: ``[s, a]`` pay and duration, and ``[s, a, s']`` of the next one."""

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
