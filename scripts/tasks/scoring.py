"""How a policy is scored: by a plain loop or an exact solver. Neither uses the package whose learners it judges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy import ndarray
from scipy import optimize

TEST_SEED = 10**9  # No learner is trained on a seed this high.


class Outcome(NamedTuple):
    """A policy's reward, and the mean of the number that the task limits, both per the task's unit."""

    value: float
    limited: float = 0.0
    terminations: int = 0


class Solver(NamedTuple):
    """The exact outcome of a model's deterministic policy, and the best value."""

    evaluate: Callable[[Any], Outcome]
    optimum: Callable[[], float]


@dataclass
class Rule:
    """Gives a function of one observation, and of its mask if it has one, the ``predict`` of a model."""

    function: Callable[..., Any]
    takes_masks: bool = False

    def predict(self, observations: ndarray, action_masks: Any = None, **_: Any) -> tuple[ndarray, None]:
        if self.takes_masks and action_masks is not None:
            return np.array(list(map(self.function, observations, action_masks))), None
        return np.array(list(map(self.function, observations))), None


def decide(model: Any, states: ndarray, masks: ndarray | None = None) -> ndarray:
    options = {} if masks is None else {"action_masks": masks}
    return model.predict(np.float32(states).reshape(len(states), -1), deterministic=True, **options)[0]


def mask_source(env: gym.Env) -> Callable[[], ndarray] | None:
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def play(
    model: Any,
    envs: Sequence[gym.Env],
    *,
    episodes: float = math.inf,
    steps: float = math.inf,
    per: str = "step",
    limited: str | None = None,
    seed: int = TEST_SEED,
) -> Outcome:
    """
    Run the deterministic policy in each environment for so many episodes or steps. Every policy meets the same seeds.

    :param per: ``"step"``, ``"episode"``, or the name of a duration in ``info``.
    :param limited: A name in ``info``.
    """
    seen = np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(envs)])
    sources = [mask_source(env) for env in envs]
    starts, finished, state = np.ones(len(envs), bool), [0] * len(envs), None
    reward = used = duration = 0.0
    n_rounds = n_terminations = 0
    while n_rounds < steps and min(finished) < episodes:
        masks = {"action_masks": np.array([source() for source in sources])} if sources[0] else {}
        actions, state = model.predict(seen, state=state, episode_start=starts, deterministic=True, **masks)
        seen, starts = seen.copy(), np.zeros(len(envs), bool)
        for index, env in enumerate(envs):
            if finished[index] >= episodes:
                continue
            seen[index], earned, terminated, truncated, info = env.step(actions[index])
            reward += float(earned)
            if limited:
                used += info[limited]
            if per == "step":
                duration += 1
            elif per != "episode":
                duration += info[per]
            if terminated or truncated:
                starts[index] = True
                finished[index] += 1
                n_terminations += bool(terminated)
                seen[index] = env.reset(seed=seed + index + len(envs) * finished[index])[0]
        n_rounds += 1
    if per == "episode":
        duration = sum(finished)
    return Outcome(reward / duration, used / duration, n_terminations)


def built_in_solver(make: Callable[[], gym.Env]) -> Solver:
    """That of lost sales or the criss-cross network. A policy whose state runs away is worth minus infinity."""
    env = make().unwrapped

    def evaluate(model: Any) -> Outcome:
        try:
            return Outcome(env.average_reward(lambda *states_and_masks: decide(model, *states_and_masks)))
        except ValueError:
            return Outcome(-math.inf)

    return Solver(evaluate, env.optimal_average_reward)


def finite_solver(make: Callable[[], gym.Env]) -> Solver:
    mdp = make().unwrapped.mdp

    def evaluate(model: Any) -> Outcome:
        return Outcome(mdp.average_reward(np.eye(mdp.n_actions)[decide(model, mdp.features)]))

    return Solver(evaluate, mdp.optimal_average_reward)


class Tables(NamedTuple):
    """A finite problem: `moves[s, a, s']`, and for each state and action the mean cost, time and limited number."""

    moves: ndarray
    costs: ndarray
    times: ndarray
    uses: ndarray

    @classmethod
    def zeros(cls, n_states: int, n_actions: int) -> "Tables":
        shape = n_states, n_actions
        return cls(np.zeros((*shape, n_states)), np.zeros(shape), np.ones(shape), np.zeros(shape))

    def solver(self, limit: float = 0.0, first_state: int = 0, first_action: int = 0) -> Solver:
        """States and actions are consecutive whole numbers, and a run starts from the state 0."""
        rows = np.arange(len(self.costs))

        def evaluate(model: Any) -> Outcome:
            taken = rows, np.ceil(decide(model, rows + first_state)).astype(int).ravel() - first_action
            visits = np.linalg.matrix_power((self.moves[taken] + np.eye(len(rows))) / 2, 2**16)[-first_state]
            time = visits @ self.times[taken]
            return Outcome(-visits @ self.costs[taken] / time, visits @ self.uses[taken] / time)

        return Solver(evaluate, lambda: -self._least_cost(limit))

    def _least_cost(self, limit: float) -> float:
        """By the linear programme over the visits to each state and action in a unit of time."""
        n_states, n_actions = self.costs.shape
        balance = np.kron(np.eye(n_states), np.ones(n_actions)) - self.moves.reshape(-1, n_states).T
        equations = np.vstack([balance, self.times.ravel()]), np.append(np.zeros(n_states), 1)
        return optimize.linprog(self.costs.ravel(), [self.uses.ravel()], [limit], *equations).fun
