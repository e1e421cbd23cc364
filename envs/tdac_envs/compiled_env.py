"""An environment made of functions that Numba compiles."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tdac_envs.compiler.fallback import can_rewind
from tdac_envs.compiler.jit import CompileError
from tdac_envs.compiler.pointers import pin
from tdac_envs.compiler.program import Program, check_function, interpret
from tdac_envs.compiler.simulator import (
    ADVANCE,
    BUSY,
    FILL_MASK,
    RESTART,
    Simulated,
    Simulator,
    no_mask,
    observe_state,
    operate,
    say_when,
)
from tdac_envs.rendering import RenderedEnv
from tdac_envs.vectors import as_action, as_element, mask_size, vector_size

_RESERVED = {"episode", "terminal_observation", "TimeLimit.truncated"}


class CompiledEnv(RenderedEnv, Simulated):
    """
    An ordinary Gymnasium environment, made from functions that are compiled to machine code. It has no time limit:
    wrap it in ``TimeLimit`` for one. The functions mean what they mean in Python. If one cannot be compiled to that,
    all run as Python, with a warning that names the line.

    :param reset: ``reset(state, params, rng)`` fills ``state``, which arrives as zeros.
    :param step: ``step(state, action, params, rng)`` changes ``state``, and returns the reward and whether the episode
        terminated. ``state``, ``action`` and ``params`` are float64 vectors, and ``rng`` is ``np_random``.
    :param observation_space: A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict of them in its keys' order.
    :param action_space: One of the same four, or a Dict or Tuple of them, whose parts ``action`` holds end to end.
    :param params: Numbers that the functions read. You may change ``env.params`` later.
    :param state_size: The length of ``state``; by default the observation's.
    :param observe: ``observe(state, params, out)`` fills ``out``, which arrives as zeros. Without it the observation
        is the state.
    :param action_mask: ``action_mask(state, params, out)`` sets the allowed entries of ``out``, which arrives all
        False. The environment then has sb3-contrib's ``action_masks()``.
    :param info: Names for numbers that ``step`` returns as a third value, a tuple. They appear in each step's ``info``.
    :param render_mode: With ``"human"``, ``render()`` prints the observation; with ``"rgb_array"`` it draws bars.
    """

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        params: ArrayLike = (),
        *,
        state_size: int | None = None,
        observe: Callable[..., None] | None = None,
        action_mask: Callable[..., None] | None = None,
        info: Sequence[str] = (),
        render_mode: str | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        super().__init__(render_mode)
        functions: dict[str, Callable[..., Any]] = {"reset": reset, "step": step}
        functions |= {"observe": observe or observe_state, "action_mask": action_mask or no_mask}
        for role, function in functions.items():
            check_function(role, function)
        self._observation = np.zeros(vector_size("observation_space", observation_space, (spaces.Dict,)))
        self._action = np.zeros(vector_size("action_space", action_space, (spaces.Dict, spaces.Tuple)))
        if action_mask is not None and not mask_size(action_space):
            raise ValueError("A Box's actions cannot be listed, so they have no mask. Use Discrete or MultiDiscrete.")
        self._mask = np.zeros(mask_size(action_space) if action_mask else 0, bool)
        self._state = np.zeros(_state_size(state_size, len(self._observation), observe is not None))
        self._info_names = _checked_names(info)
        self._info = np.zeros(len(self._info_names))
        self._clock = np.zeros(3, np.int64)
        self._program = Program(functions, n_info=len(self._info))
        self._simulator: Any = None
        self._rng: Any = None
        self._is_new = True
        self.params = params  # type: ignore[assignment]
        if action_mask is not None:  # Others test for the attribute, so it must be absent without a mask.
            self.action_masks = self._action_masks

    @property
    def params(self) -> np.ndarray:
        """The parameters, as a float64 vector."""
        return self._params

    @params.setter
    def params(self, values: ArrayLike) -> None:
        try:
            # Without the casting rule, None would become NaN.
            self._params, self._simulator = np.ravel(values).astype(np.float64, casting="same_kind"), None
        except (TypeError, ValueError) as error:
            raise ValueError(f"params is {values!r}, which is not a vector. Pass a list of numbers.") from error

    @property
    def state(self) -> np.ndarray:
        """The present state, as a float64 vector."""
        return self._state

    @state.setter
    def state(self, values: ArrayLike) -> None:
        self._state[:] = values

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if options and type(self).reset is CompiledEnv.reset:
            warnings.warn("A CompiledEnv's reset ignores options. Set its params or its state instead.", stacklevel=2)
        if self._program.code:  # Python sees a changed global by itself.
            self._update()
        self._operate(RESTART)
        observation = as_element(self._observation, self.observation_space)
        if self._is_new:
            self._is_new = False
            _check_order(observation, self.observation_space)
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._action[:] = as_action(action, self.action_space, len(self._action))
        reward, terminated = self._operate(ADVANCE)
        info = dict(zip(self._info_names, self._info.tolist(), strict=True)) if self._info_names else {}
        return as_element(self._observation, self.observation_space), reward, terminated, False, info

    def _shown(self) -> np.ndarray:
        return self._observation

    def _action_masks(self) -> np.ndarray:
        self._operate(FILL_MASK)
        return self._mask.copy()

    def _operate(self, what: int) -> tuple[float, bool]:
        self._bind()
        try:
            return self._run(what)
        except Exception as error:
            self._annotate(error)
            raise

    def _annotate(self, error: Exception) -> None:
        if self._clock[BUSY] and self._is_compiled:
            error.add_note("For a debugger's breakpoints to work in your functions, run with NUMBA_DISABLE_JIT=1.")
        say_when(error, self._clock)

    def _update(self) -> None:
        if self._program.update():
            self._simulator = None

    def _bind(self) -> None:
        if self._simulator is not None and self._rng is self._np_random:
            return
        if self._program.code is None:
            self._update()
        self._rng = self.np_random
        arrays = self._state, self._action, self._params, self._observation, self._mask, self._info
        functions: list[Any] = [*self._program.functions.values(), None]
        self._simulator = simulator = Simulator(*functions, *arrays, self._rng, self._clock)  # type: ignore[call-arg]
        self._run, self._is_compiled = partial(interpret, simulator), False
        if self._program.code and not can_rewind(self._rng):
            self._program.report("draws from this np_random. Use np.random.default_rng")
        elif self._program.code:
            try:
                pointer = pin(Simulator(*self._program.code, *simulator[len(functions) :]))
                self._run = partial(operate.entry_point(pointer, ADVANCE), pointer)
                self._simulator, self._is_compiled = pointer, True
            except CompileError as error:
                self._program.report(f"anything: {error}")

    @contextmanager
    def _simulation(self) -> Iterator[Any]:
        self._bind()
        self._clock[BUSY] = 0  # Ctrl-C may have left it set.
        try:
            yield self._simulator
        except Exception as error:
            self._annotate(error)
            raise

    def _obstacle(self) -> str | None:
        self._update()
        self._bind()
        return super()._obstacle() if self._is_compiled else f"Numba cannot compile {self._program.reason}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_simulator": None, "_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _program=copy.deepcopy(state["_program"]))
        for name in ("_state", "_action", "_params", "_observation", "_mask", "_info", "_clock"):
            setattr(self, name, np.array(state[name]))  # Some pickles give read-only arrays.
        if getattr(state.get("action_masks"), "__func__", None) is CompiledEnv._action_masks:
            self.action_masks = self._action_masks  # A shallow copy would ask the original.


def _check_order(observation: Any, space: spaces.Space) -> None:
    """Gymnasium sorts a Dict's keys, so its parts may not be in the order in which the user wrote them."""
    if isinstance(space, spaces.Dict) and len(space) > 1 and observation not in space:
        warnings.warn(
            f"The first observation is {observation}, which is outside its space, so its parts may be mixed up. "
            f"Fill them in the order {list(space)}: Gymnasium sorts the keys of a plain dictionary.",
            stacklevel=3,
        )


def _checked_names(info: Sequence[str]) -> tuple[str, ...]:
    names = tuple(info) if isinstance(info, list | tuple) else None
    if names is None or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"info is {info!r}, which is not a list of names. Pass one such as ['hours', 'short'].")
    if len(set(names)) < len(names):
        raise ValueError(f"info is {info!r}, so one number would hide another. Give each its own name.")
    if taken := sorted(_RESERVED.intersection(names)):
        raise ValueError(f"info has the name {taken[0]!r}, which SB3 uses for its own records. Choose another.")
    return names


def _state_size(size: int | None, observed: int, has_observe: bool) -> int:
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise ValueError(f"state_size is {size!r}, which is not a length. Use a whole number of at least 1.")
    if size not in (None, observed) and not has_observe:
        raise ValueError(
            f"The state has {size} numbers and the observation {observed}, so one cannot stand for the other. "
            "Pass observe, a function that fills the observation from the state."
        )
    return size or observed
