"""An environment as machine code and arrays: what a compiled loop needs in order to step it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tdac_envs.compiler.internals import GENERATOR, types
from tdac_envs.compiler.jit import Kernel, helper, unavailable
from tdac_envs.compiler.pointers import Pointer, call, code

_VECTOR = types.float64[::1]
_OUTCOME = types.Tuple((types.float64, types.boolean))
SIGNATURES = {
    "reset": types.none(_VECTOR, _VECTOR, GENERATOR),
    "step": _OUTCOME(_VECTOR, _VECTOR, _VECTOR, GENERATOR),
    "observe": types.none(_VECTOR, _VECTOR, _VECTOR),
    "action_mask": types.none(_VECTOR, _VECTOR, types.boolean[::1]),
    "step_with_info": _OUTCOME(_VECTOR, _VECTOR, _VECTOR, GENERATOR, _VECTOR),
}
# An environment's code may allocate, and behaves as in Python: a bad index or a division by zero raises.
OPTIONS: dict[str, Any] = {"_nrt": True, "boundscheck": True, "error_model": "python"}
RESTART, ADVANCE, FILL_MASK = range(1, 4)
# Entries of `Simulator.clock`: the steps begun in all and in this episode, and which of the three above is under way.
STEPS, EPISODE_STEPS, BUSY = range(3)


class Simulator(NamedTuple):
    """
    Pointers to code with the ``SIGNATURES``, and their arguments. ``mask`` and ``info`` may be empty. Only one of
    the two steps has code: ``step_with_info`` if there is ``info`` for it to fill.
    """

    reset: Any
    step: Any
    observe: Any
    action_mask: Any
    step_with_info: Any
    state: np.ndarray
    action: np.ndarray
    params: np.ndarray
    observation: np.ndarray
    mask: np.ndarray
    info: np.ndarray
    rng: np.random.Generator
    clock: np.ndarray


def say_when(error: Exception, clock: np.ndarray) -> None:
    """Adds the step to an error, if it came from the simulator that has this clock."""
    steps, episode_steps, busy = clock.tolist()
    clock[BUSY] = 0
    if busy == RESTART:
        error.add_note(f"This was in a reset, after the environment's step {steps}.")
    elif busy:
        when = "in" if busy == ADVANCE else "after"
        error.add_note(f"This was {when} step {episode_steps} of the episode, and step {steps} of the environment.")


class Simulated:
    """An environment that a compiled loop can step without calling its methods."""

    _info_names: tuple[str, ...] = ()  # of the numbers in the simulator's `info`

    def _simulation(self) -> AbstractContextManager[Any]:
        """Yields a pinned :class:`Simulator` in the present state, and takes the state back afterwards."""
        raise NotImplementedError

    def _obstacle(self) -> str | None:
        """Why the machine code would not do what the methods do, if there is a reason."""
        owner = next(kind for kind in type(self).__mro__ if "_simulation" in vars(kind))
        for name in ("reset", "step", "action_masks"):
            if getattr(type(self), name, None) is not getattr(owner, name, None) or self._is_patched(name):
                return f"{type(self).__name__} has its own {name} method"
        return unavailable()

    def _is_patched(self, name: str) -> bool:
        """Whether the instance has a method in place of its class's. One that it offers as ``name`` is ``_name``."""
        return name in vars(self) and vars(self)[name] != getattr(self, f"_{name}", None)


@cache
def built_in(role: str, function: Callable[..., Any]) -> Any:
    """The code of one of this package's functions, which is cached on disk."""
    return code(Kernel(function, **OPTIONS).compiled(SIGNATURES[role]))


def no_code(role: str) -> Any:
    return Pointer.to(0, SIGNATURES[role])


def start_at_zero(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    """The state arrives as zeros."""


def observe_state(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = state[i]


def no_mask(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    pass


@helper
def restart(simulator: Simulator) -> None:
    simulator.clock[BUSY], simulator.clock[EPISODE_STEPS] = RESTART, 0
    _clear(simulator.state)
    call(simulator.reset, simulator.state, simulator.params, simulator.rng)
    _look(simulator)


@helper
def advance(simulator: Simulator) -> tuple[float, bool]:
    """Take ``simulator.action``, fill ``info``, and return the reward and whether the episode terminated."""
    state, action, params, rng = simulator.state, simulator.action, simulator.params, simulator.rng
    simulator.clock[BUSY] = ADVANCE
    simulator.clock[STEPS] += 1
    simulator.clock[EPISODE_STEPS] += 1
    if len(simulator.info):
        result = call(simulator.step_with_info, state, action, params, rng, simulator.info)
    else:
        result = call(simulator.step, state, action, params, rng)
    _look(simulator)
    return result


@helper
def fill_mask(simulator: Simulator) -> None:
    simulator.clock[BUSY] = FILL_MASK
    _clear(simulator.mask)
    call(simulator.action_mask, simulator.state, simulator.params, simulator.mask)
    simulator.clock[BUSY] = 0


@helper
def _look(simulator: Simulator) -> None:
    _clear(simulator.observation)
    call(simulator.observe, simulator.state, simulator.params, simulator.observation)
    simulator.clock[BUSY] = 0


@helper
def _clear(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = 0


@Kernel
def operate(simulator: Simulator, what: int) -> tuple[float, bool]:
    """The three helpers above, for Python to call."""
    if what == ADVANCE:
        return advance(simulator)
    if what == RESTART:
        restart(simulator)
    else:
        fill_mask(simulator)
    return 0.0, False
