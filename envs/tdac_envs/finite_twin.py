"""``FiniteMDPEnv`` as machine code. The state is the state's index, and ``params`` the address of the tables."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded

from tdac_envs.compiler.internals import intrinsic, types
from tdac_envs.compiler.jit import inlined
from tdac_envs.compiler.pointers import PointerType, pin
from tdac_envs.compiler.simulator import Twin, built_in_simulator


class Tables(NamedTuple):
    """``starts`` and ``successors`` are running sums. The last axis of ``rewards`` is the next state, or has size 1."""

    starts: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    features: np.ndarray
    terminal: np.ndarray


_KINDS = [("float64", 1), ("float64", 3), ("float64", 3), ("float32", 2), ("bool", 1)]
_ARRAYS = [types.Array(getattr(types, dtype), ndim, "C", readonly=True) for dtype, ndim in _KINDS]


def finite_twin(
    starts: np.ndarray,
    successors: np.ndarray,
    rewards: np.ndarray,
    features: np.ndarray,
    terminal: np.ndarray,
    rng: np.random.Generator,
) -> Twin:
    """A simulator that reads the tables where they lie."""
    shaped = starts, successors, np.atleast_3d(rewards), features.reshape(len(features), -1), terminal
    tables = Tables(*(_read_only(table, dtype) for table, (dtype, _) in zip(shaped, _KINDS, strict=True)))
    pointer = pin(tables)
    params = np.array([pointer], np.uint64).view(np.float64)
    simulator = built_in_simulator((_reset, _step, _observe), (1, 1, features[0].size), params, rng)
    return Twin(simulator, starts, successors, rewards, features, terminal, rng, pointer)


def _read_only(table: np.ndarray, dtype: str) -> np.ndarray:
    view = np.ascontiguousarray(table, dtype).view()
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
