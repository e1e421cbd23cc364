"""The environment of a finite MDP, in Python and as machine code, and the finite problems that have an id."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from tdac_envs.compiler.internals import as_dtype, intrinsic, types
from tdac_envs.compiler.jit import inlined
from tdac_envs.compiler.pointers import PointerType, pin
from tdac_envs.compiler.simulator import SIGNATURES, Simulated, Simulator, built_in, no_code, no_mask
from tdac_envs.mdp import MAX_STATES, FiniteMDP, check_size
from tdac_envs.rendering import RenderedEnv


def cumulative(probabilities: np.ndarray) -> np.ndarray:
    """Running sums along the last axis that end at exactly 1, so that no uniform draw falls beyond them."""
    sums = np.cumsum(probabilities, axis=-1)
    return sums / np.where(sums[..., -1:] > 0, sums[..., -1:], 1)


class FiniteMDPEnv(RenderedEnv, Simulated):
    """
    Samples a :class:`FiniteMDP`. The observation is ``mdp.features[s]`` and ``info["state"]`` is ``s``.

    :param mdp: The tables to sample.
    :param render_mode: With ``"human"``, ``render()`` prints the observation; with ``"rgb_array"`` it draws bars.
    """

    _compiled: "_Compiled | None" = None

    def __init__(self, mdp: FiniteMDP, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.mdp = mdp
        low, high = min(mdp.features.min(), 0), max(mdp.features.max(), 1)
        self.observation_space = spaces.Box(low, high, mdp.features.shape[1:], np.float32)
        self.action_space = spaces.Discrete(mdp.n_actions)
        self._successors = cumulative(mdp.transitions)
        self._starts = cumulative(mdp.start)
        self._state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = self._draw(self._starts)
        return self.mdp.features[self._state].copy(), {"state": self._state}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        mdp, index = self.mdp, int(action)
        if index != action or not 0 <= index < mdp.n_actions:
            raise ValueError(f"This MDP has no action {action}. Use an integer from 0 to {mdp.n_actions - 1}.")
        if mdp.terminal[self._state]:
            raise ResetNeeded(f"The episode ended in state {self._state}. Call reset() before step().")
        reward = mdp.rewards[self._state, index]
        self._state = state = self._draw(self._successors[self._state, index])
        reward = reward[state] if mdp.rewards.ndim == 3 else reward
        return mdp.features[state].copy(), float(reward), bool(mdp.terminal[state]), False, {"state": state}

    @contextmanager
    def _simulation(self) -> Iterator[Any]:
        mdp = self.mdp
        sources = self.np_random, self._starts, self._successors, mdp.rewards, mdp.features, mdp.terminal
        if self._compiled is None or not all(map(operator.is_, sources, self._compiled.sources)):
            self._compiled = _Compiled(sources)
        simulator = self._compiled.pointer.group
        simulator.state[0] = self._state
        simulator.observation[:] = self._shown().ravel()
        try:
            yield self._compiled.pointer
        finally:
            self._state = int(simulator.state[0])

    def _shown(self) -> np.ndarray:
        return self.mdp.features[self._state]

    def _draw(self, sums: np.ndarray) -> int:
        return int(sums.searchsorted(self.np_random.random(), side="right"))


class Tables(NamedTuple):
    """``starts`` and ``successors`` are running sums. The last axis of ``rewards`` is the next state, or has size 1."""

    starts: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    features: np.ndarray
    terminal: np.ndarray


_KINDS = [("float64", 1), ("float64", 3), ("float64", 3), ("float32", 2), ("bool", 1)]
_ARRAYS = [types.Array(getattr(types, dtype), ndim, "C", readonly=True) for dtype, ndim in _KINDS]


class _Compiled:
    """A simulator that reads the tables where they lie. Its state is the index, and its ``params`` their address."""

    def __init__(self, sources: tuple) -> None:
        self.sources = rng, starts, successors, rewards, features, terminal = sources
        shaped = starts, successors, np.atleast_3d(rewards), features.reshape(len(features), -1), terminal
        self.tables = pin(Tables(*map(_read_only, shaped, _ARRAYS)))
        functions = *map(built_in, SIGNATURES, (_reset, _step, _observe, no_mask)), no_code("step_with_info")
        params = np.array([self.tables], np.uint64).view(np.float64)
        arrays = np.zeros(1), np.zeros(1), params, np.zeros(features[0].size), np.zeros(0, bool), np.zeros(0)
        self.pointer = pin(Simulator(*functions, *arrays, rng, np.zeros(3, np.int64)))  # type: ignore[call-arg]

    def __reduce__(self) -> Any:
        """A copy of the environment gets None, and makes its own."""
        return type(None), ()


def _read_only(table: np.ndarray, kind: Any) -> np.ndarray:
    view = np.ascontiguousarray(table, as_dtype(kind.dtype)).view()
    view.flags.writeable = False
    return view


def _point_at_tables(_: Any, address: Any) -> Any:
    """The pinned tables whose address has the same bits as a float."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], context.get_value_type(types.uint64))
        return builder.inttoptr(bits, context.get_value_type(signature.return_type))

    return PointerType(types.NamedTuple(_ARRAYS, Tables))(address), emit


_tables_at: Any = intrinsic(_point_at_tables)


def _reset(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = _first_above(_tables_at(params[0]).starts, rng.random())


def _step(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    tables, here, index = _tables_at(params[0]), int(state[0]), int(action[0])
    if index != action[0] or not 0 <= index < tables.successors.shape[1]:
        raise ValueError("This MDP has no such action. Use an element of its action space.")
    if tables.terminal[here]:
        raise ResetNeeded("The episode has ended. Call reset() before step().")
    state[0] = there = _first_above(tables.successors[here, index], rng.random())
    return tables.rewards[here, index, min(there, tables.rewards.shape[2] - 1)], tables.terminal[there]


def _observe(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    row = _tables_at(params[0]).features[int(state[0])]
    for i in range(len(out)):
        out[i] = row[i]


@inlined
def _first_above(sums: np.ndarray, draw: float) -> int:
    """``sums.searchsorted(draw, side="right")``, which takes Numba a second to compile."""
    low, high = 0, len(sums)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if draw < sums[middle] else (middle + 1, high)
    return low


class GarnetEnv(FiniteMDPEnv):
    """
    A random MDP. Each state and action leads to ``branching`` random states, with weights drawn uniformly, and pays
    a fixed reward drawn uniformly from [0, 1].

    :param branching: ``None`` for all states.
    :param n_features: Length of each state's observation, drawn uniformly from [0, 1]; ``None`` for one-hot.
    :param mdp_seed: Chooses the tables. The seed of ``reset`` chooses only the trajectory.
    """

    def __init__(
        self,
        n_states: int = 5,
        n_actions: int = 2,
        branching: int | None = None,
        n_features: int | None = 1,
        mdp_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        _check_count("n_states", n_states)
        _check_count("n_actions", n_actions)
        check_size(n_states, n_actions)
        branching = n_states if branching is None else branching
        _check_count("branching", branching, most=n_states)
        if n_features is not None:
            _check_count("n_features", n_features, most=MAX_STATES)
        rng = np.random.default_rng(mdp_seed)
        transitions = np.zeros((n_states, n_actions, n_states))
        for row in transitions.reshape(-1, n_states):
            weights = 1 - rng.random(branching)
            row[rng.choice(n_states, branching, replace=False)] = weights / weights.sum()
        rewards = rng.random((n_states, n_actions))
        features = None if n_features is None else rng.random((n_states, n_features))
        super().__init__(FiniteMDP(transitions, rewards, features), render_mode)


class SpiralEnv(FiniteMDPEnv):
    """
    Three one-hot states on a ring, one action and no reward. The state stays or moves, each with probability 1/2.

    :param direction: +1 moves from s to s + 1, and -1 from s to s - 1.
    """

    def __init__(self, direction: int = 1, render_mode: str | None = None) -> None:
        if direction not in (1, -1):
            raise ValueError(f"direction is {direction!r}, which is no way round the ring. Use 1 or -1.")
        chain = (np.eye(3) + np.roll(np.eye(3), direction, axis=1)) / 2
        super().__init__(FiniteMDP(chain[:, None], np.zeros((3, 1))), render_mode)


class BairdEnv(FiniteMDPEnv):
    """
    Baird's counterexample, with no reward. Action 0 leads to one of the upper states 0 to 5, uniformly, and action 1
    to the lower state 6. With eight linear weights, upper state s is worth ``2 w[s] + w[7]`` and the lower state
    ``w[6] + 2 w[7]``.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        transitions = np.zeros((7, 2, 7))
        transitions[:, 0, :6] = 1 / 6
        transitions[:, 1, 6] = 1
        features = np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]])
        super().__init__(FiniteMDP(transitions, np.zeros((7, 2)), features), render_mode)


class RandomWalkEnv(FiniteMDPEnv):
    """
    States 1 to 5 on a line, from state 3. Action 0 moves left and action 1 right. Entering state 0 pays -1 and
    entering state 6 pays +1; both are terminal and have zero features.

    :param features: ``"tabular"`` (one-hot), ``"inverted"`` (one minus that) or ``"dependent"``
        (100, 110, 111, 011, 001), each scaled to unit length.
    """

    def __init__(self, features: str = "tabular", render_mode: str | None = None) -> None:
        codes = {"tabular": np.eye(5), "inverted": 1 - np.eye(5), "dependent": np.tri(5, 3) - np.tri(5, 3, -3)}
        if features not in codes:
            raise ValueError(f"features is {features!r}, which is unknown. Use one of {', '.join(map(repr, codes))}.")
        rows = codes[features] / np.linalg.norm(codes[features], axis=1, keepdims=True)
        states = np.arange(7)
        transitions = np.eye(7)[np.clip(states[:, None] + [-1, 1], 0, 6)]
        rewards = np.zeros((7, 2))
        rewards[1, 0], rewards[5, 1] = -1, 1
        mdp = FiniteMDP(transitions, rewards, np.pad(rows, [(1, 1), (0, 0)]), states == 3, states % 6 == 0)
        super().__init__(mdp, render_mode)


class AccessControlEnv(FiniteMDPEnv):
    """
    A queue for 10 servers. Each customer has priority 1, 2, 4 or 8, uniformly. Accepting (action 1) while a server
    is free pays the priority; then each busy server, the new one included, frees with probability 0.06.
    The state is ``4 * free_servers + log2(priority)``, observed one-hot. All servers start free.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        free, level = np.divmod(np.arange(44), 4)
        accepted = (free > 0)[:, None] * np.array([0, 1])
        left = (free[:, None] - accepted)[:, :, None]
        transitions = scipy.stats.binom.pmf(free - left, 10 - left, 0.06) / 4
        super().__init__(FiniteMDP(transitions, accepted * 2 ** level[:, None], start=(free == 10) / 4), render_mode)


def _check_count(name: str, value: object, most: float = np.inf) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        limit = "" if most == np.inf else f" up to {most:,}"
        raise ValueError(f"{name} is {value!r}, so no Garnet MDP can be drawn. Use a positive integer{limit}.")
