"""The criss-cross queueing network."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from tdac_envs.compiled_env import CompiledEnv
from tdac_envs.compiler.simulator import start_at_zero
from tdac_envs.queues import SHARED_RATE, Network, Priority, least_cost

# The rate of each kind of arrival, and of server 2
_LOADS = {"IL": (0.3, 1.5), "BL": (0.3, 1), "IM": (0.6, 1.5), "BM": (0.6, 1), "IH": (0.9, 1.5), "BH": (0.9, 1)}


class CrissCrossEnv(CompiledEnv):
    """
    Jobs of classes 1 and 3 arrive at rate λ each, and share server 1, whose rate is 2. Class 3 then leaves, and class 1
    becomes class 2 and waits for server 2, whose rate is μ. The observation counts the three classes, and starts at 0.

    Action 0 has server 1 serve class 1, and action 1 class 3. An empty class is masked unless both are; choosing one
    anyway idles the server. A step is one event of the uniformised chain, whose rate is 2λ + 2 + μ. The reward is minus
    the number of jobs before the event. ``params`` is ``[λ, μ]``. An episode never ends, and the id has no time limit.

    :param load: ``I`` (imbalanced, μ = 1.5) or ``B`` (balanced, μ = 1), then ``L``, ``M`` or ``H`` (λ = 0.3, 0.6, 0.9).
    """

    def __init__(self, load: str = "BM", render_mode: str | None = None) -> None:
        if not isinstance(load, str) or load not in _LOADS:
            raise ValueError(f"load is {load!r}, which is unknown. Use one of {', '.join(map(repr, _LOADS))}.")
        both = spaces.Box(0, np.inf, (3,)), spaces.Discrete(2)
        super().__init__(
            start_at_zero, _happen, *both, _LOADS[load], action_mask=_allow_waiting, render_mode=render_mode
        )

    def optimal_average_reward(self) -> float:
        """Minus the least long-run mean number of jobs, with no time limit."""
        return -least_cost(Network(*self.params.tolist()))

    def average_reward(self, policy: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        """
        The exact long-run reward per step. Raises a ``ValueError`` if the queues run away.

        :param policy: A deterministic function from a batch of observations, and their masks, to their actions.
        """
        return Network(*self.params.tolist()).average_reward(lambda states: policy(states, _masks(states)))

    def priority_rule(self, first: int = 3) -> Priority:
        """The rule that serves class ``first``, 1 or 3, whenever it has a job."""
        if first not in (1, 3):
            raise ValueError(f"first is {first!r}, but server 1 has no such class. Use 1 or 3.")
        return Priority(first)


def _masks(states: np.ndarray) -> np.ndarray:
    waiting = states[:, ::2] > 0
    return waiting | ~waiting[:, ::-1]


def _happen(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    arrival, second, jobs = params[0], params[1], state[0] + state[1] + state[2]
    event = rng.random() * (2 * arrival + second + SHARED_RATE)
    if event < 2 * arrival:
        state[0 if event < arrival else 2] += 1
    elif event < 2 * arrival + second:
        state[1] = max(state[1] - 1, 0.0)
    elif action[0] == 1:
        state[2] = max(state[2] - 1, 0.0)
    elif state[0] > 0:
        state[0] -= 1
        state[1] += 1
    return 0.0 - jobs, False


def _allow_waiting(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0] = state[0] > 0 or state[2] == 0
    out[1] = state[2] > 0 or state[0] == 0
