"""An environment made of functions that Numba compiles."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tdac_envs.native.pointers import pin
from tdac_envs.native.simulator import (
    ADVANCE,
    FILL_MASK,
    RESTART,
    Simulated,
    Simulator,
    no_mask,
    observe_state,
    operate,
)
from tdac_envs.native.translation import NotCompilable, translate
from tdac_envs.rendering import RenderedEnv
from tdac_envs.vectors import as_element, mask_size, vector_size


class CompiledEnv(RenderedEnv, Simulated):
    """
    An ordinary Gymnasium environment, made from functions that are compiled to machine code. It has no time limit:
    wrap it in ``TimeLimit`` for one. If Numba cannot compile a function, all run as Python, with a warning.

    :param reset: ``reset(state, params, rng)`` fills ``state``, which arrives as zeros.
    :param step: ``step(state, action, params, rng)`` changes ``state``, and returns the reward and whether the episode
        terminated. ``state``, ``action`` and ``params`` are float64 vectors, and ``rng`` is ``np_random``.
    :param observation_space: A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict of them in the order of its keys.
    :param action_space: One of the same four.
    :param params: Numbers that the functions read. You may change ``env.params`` later.
    :param state_size: The length of ``state``; by default the observation's.
    :param observe: ``observe(state, params, out)`` fills ``out``, which arrives as zeros. Without it the observation
        is the state.
    :param action_mask: ``action_mask(state, params, out)`` sets the allowed entries of ``out``, which arrives all
        False. The environment then has sb3-contrib's ``action_masks()``.
    :param render_mode: With ``"human"``, ``render()`` prints the observation; with ``"rgb_array"`` it draws bars.
    """

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        params: ArrayLike = (),
        *,
        state_size: int | None = None,
        observe: Callable[..., None] | None = None,
        action_mask: Callable[..., None] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        super().__init__(render_mode)
        self._functions = {"reset": reset, "step": step}
        self._functions |= {"observe": observe or observe_state, "action_mask": action_mask or no_mask}
        for role, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"{role} is a {type(function).__name__}, which cannot be called. Pass a function.")
        if action_mask is not None and isinstance(action_space, spaces.Box):
            raise ValueError("A Box's actions cannot be listed, so they have no mask. Use Discrete or MultiDiscrete.")
        self._observation = np.zeros(vector_size("observation_space", observation_space, may_be_dict=True))
        self._action = np.zeros(vector_size("action_space", action_space))
        self._mask = np.zeros(mask_size(action_space) if action_mask else 0, bool)
        self._state = np.zeros(_state_size(state_size, len(self._observation), observe is not None))
        self._reason = ""
        self._code: list[Any] | None = None
        self._simulator: Any = None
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
            self._params, self._simulator = np.array(values, dtype=np.float64).reshape(-1), None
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
        self._translate()
        self._operate(RESTART)
        return as_element(self._observation, self.observation_space), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        values = np.asarray(action)
        if values.size != len(self._action) or values.dtype.kind not in "biuf":
            raise ValueError(f"The action {action!r} does not fit {self.action_space}. Pass an element of that space.")
        self._action[:] = values.ravel()
        reward, terminated = self._operate(ADVANCE)
        return as_element(self._observation, self.observation_space), reward, terminated, False, {}

    def _shown(self) -> np.ndarray:
        return self._observation

    def _action_masks(self) -> np.ndarray:
        self._operate(FILL_MASK)
        return self._mask.copy()

    def _operate(self, what: int) -> tuple[float, bool]:
        if self._simulator is None or self._rng is not self._np_random:
            self._bind()
        return self._run(what)

    def _translate(self) -> None:
        """Compile the functions, unless that is done and the globals that they read are as they were."""
        try:
            found = [translate(role, function) for role, function in self._functions.items()]
        except NotCompilable as error:
            found = []
            if str(error) != self._reason:
                self._reason = str(error)
                message = f"This CompiledEnv runs as Python, which is slower, since Numba cannot compile {error}"
                warnings.warn(message, stacklevel=3)
        if found != self._code:
            self._code, self._simulator = found, None

    def _bind(self) -> None:
        if self._code is None:
            self._translate()
        self._rng = self.np_random
        arrays = self._state, self._action, self._params, self._observation, self._mask, self._rng
        if self._code:
            self._simulator = pin(Simulator(*self._code, *arrays))  # type: ignore[call-arg]
            self._run = partial(operate.entry_point(self._simulator, ADVANCE), self._simulator)
        else:
            self._simulator = Simulator(*self._functions.values(), *arrays)  # type: ignore[call-arg]
            self._run = partial(_interpret, self._simulator)

    def _simulation(self) -> AbstractContextManager[Any]:
        if self._simulator is None or self._rng is not self._np_random:
            self._bind()
        return nullcontext(self._simulator)

    def _obstacle(self) -> str | None:
        self._translate()
        return super()._obstacle() if self._code else f"Numba cannot compile {self._reason}"

    def __getstate__(self) -> dict[str, Any]:
        """Machine code is made again where it is needed. Functions go by value, so that a notebook's travel too."""
        dropped = {"_code": None, "_simulator": None, "_run": None}
        return vars(self) | dropped | {"_functions": cloudpickle.dumps(self._functions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _functions=cloudpickle.loads(state["_functions"]))
        for name in ("_state", "_action", "_params", "_observation", "_mask"):
            setattr(self, name, np.array(state[name]))  # Some pickles give read-only arrays.


def _state_size(size: int | None, observed: int, has_observe: bool) -> int:
    if size is not None and (not isinstance(size, Integral) or size < 1):
        raise ValueError(f"state_size is {size!r}, which is not a length. Use a whole number of at least 1.")
    if size not in (None, observed) and not has_observe:
        raise ValueError(
            f"The state has {size} numbers and the observation {observed}, so one cannot stand for the other. "
            "Pass observe, a function that fills the observation from the state."
        )
    return size or observed


def _interpret(simulator: Simulator, what: int) -> tuple[float, bool]:
    """``operate``, for functions that run as Python."""
    state, params, result = simulator.state, simulator.params, (0.0, False)
    if what == FILL_MASK:
        simulator.mask[:] = False
        _check_none("action_mask", simulator.action_mask(state, params, simulator.mask))
        return result
    if what == RESTART:
        state[:] = 0
        _check_none("reset", simulator.reset(state, params, simulator.rng))
    else:
        result = _checked_result(simulator.step(state, simulator.action, params, simulator.rng))
    simulator.observation[:] = 0
    _check_none("observe", simulator.observe(state, params, simulator.observation))
    return result


def _check_none(role: str, result: Any) -> None:
    if result is not None:
        raise ValueError(f"{role} returned {result!r}, which would be ignored. Fill the array in place: x[:] = ...")


def _checked_result(result: Any) -> tuple[float, bool]:
    try:
        reward, terminated = result
        return float(reward), bool(terminated)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"step returned {result!r}. Return two things: the reward, and whether the episode terminated."
        ) from error
