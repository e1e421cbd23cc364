"""A user's function of one observation, or a controller with a memory, and the check of what it returns."""

import inspect
import io
import pickle
import random
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.checks import GivenAction, MaskCheck, Misfit
from sb3_tdac.core.spaces import ActionRows, Batch, as_tensors, batch_size, bounds, map_batch, take
from sb3_tdac.policies.distributions import split_masks
from sb3_tdac.policies.from_torch import as_distribution
from sb3_tdac.sb3.boundary import parameters_of
from tdac_envs.vectors import parts_of

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# What the copies of a controller share. With a generator of its own, each episode would repeat the same draws.
_SHARED = (*GENERATORS, gym.Env, VecEnv, BaseAlgorithm, type, FunctionType, ModuleType, io.IOBase)
N_RECHECKED = 100  # calls, after each of which a rule that must have no memory is asked again


class BadAction(Misfit):
    """What a policy returned cannot be taken."""

    def __init__(self, fact: str, fix: str, observation: Any = None) -> None:
        super().__init__(fact, fix)
        self.observation = observation

    def __str__(self) -> str:
        return f"At the observation {self.observation!s:.200} the policy returned {self.fact}. {self.fix}"


class ActionCheck:
    """:ivar is_listed: For each component of an action, whether it is one of a list, and so has flags in a mask."""

    def __init__(self, space: spaces.Space) -> None:
        self.layout = ActionRows(space)
        self.low, self.high = bounds(space)
        self.is_listed = np.concatenate(
            [np.full(len(bounds(part)[0]), not isinstance(part, spaces.Box)) for part in parts_of(space)]
        )
        self._is_box = isinstance(space, spaces.Box)
        self._given = GivenAction(space)
        self._sizes = MaskCheck(space).sizes
        self._flag_offsets = self._sizes.cumsum() - self._sizes - self.low[self.is_listed]
        self._labels = range(space.start, space.start + space.n) if type(space) is spaces.Discrete else range(0)

    def __call__(self, action: Any, mask: np.ndarray | None) -> tuple[Any, bool]:
        """An element of the space, and whether it had to be clipped. Raises ``Misfit``."""
        is_label = (
            isinstance(action, int | float | np.number) and float(action).is_integer() and int(action) in self._labels
        )
        if is_label and (mask is None or mask[int(action) - self._labels[0]]):  # the usual case, in a microsecond
            return int(action), False
        action = self._given(action)
        if self._is_box:
            within = np.minimum(np.maximum(action, self.layout.space.low), self.layout.space.high)  # type: ignore[attr-defined]
            return within, within.tolist() != action.tolist()
        row = self.layout.rows([action])[0]
        if mask is not None and not mask[(row[self.is_listed] + self._flag_offsets).astype(int)].all():
            raise Misfit(
                f"the action {action}, which the mask forbids",
                "Give the rule a parameter called action_masks, and choose an action that it allows.",
            )
        within = row.clip(self.low, self.high)
        return self.layout.actions(within[None])[0], bool((within != row).any())

    def nearest_allowed(self, rows: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """The actions nearest to these rows of components. Of two that are as near, the lower."""
        if masks is not None:
            for column, flags in zip(np.flatnonzero(self.is_listed), split_masks(masks, self._sizes), strict=True):
                values = self.low[column] + np.arange(flags.shape[1])
                rows[:, column] = values[np.where(flags, np.abs(values - rows[:, column, None]), np.inf).argmin(1)]
        return self.layout.actions(rows)


class UserRule:
    """
    A callable that takes one observation, and by name ``action_masks`` or ``env`` if it has such a parameter.

    :ivar resets: Whether it has a ``reset`` method, or is a method of an object that has one.
    :ivar n_clipped: How many actions of the last batch were outside a Box.
    """

    def __init__(self, function: Callable[..., Any], action_space: spaces.Space) -> None:
        self.function = function
        self.space = action_space
        self.n_clipped = 0
        self._check = ActionCheck(action_space)
        self._shape = action_space.shape or ()
        self._dtype = action_space.dtype or object
        self._n_calls = 0
        self._is_erratic = False
        self._snapshot: _Snapshot | None = None
        defaults = {name: parameter.default for name, parameter in list(parameters_of(function).items())[1:]}
        self._required = {name for name, default in defaults.items() if default is inspect.Parameter.empty}
        self.takes_masks = "action_masks" in defaults
        # In `lambda observation, env=other: ...` the user has already said which environment is meant.
        self.takes_env = "env" in self._required or defaults.get("env", False) is None
        owner = _owner(function)
        self.resets = callable(getattr(owner, "reset", None)) and not isinstance(owner, gym.Env | VecEnv)

    def for_episode(self, is_only_user: bool) -> Callable[..., Any]:
        """
        The rule with a blank memory.

        :param is_only_user: Whether no other environment of a vector is using the user's own object.
        """
        function = self.function
        if not (inspect.isroutine(_owner(function)) or (self.resets and is_only_user)):
            self._snapshot = self._snapshot or _Snapshot(function)
            function = self._snapshot.copy()
        if self.resets:
            if function is self.function and not is_only_user:
                raise ValueError(
                    "The rule is a function with a reset attribute, so it cannot be copied for each environment of the "
                    "vector. Write it as a class with reset and __call__, or use one environment."
                )
            _owner(function).reset()
        return function

    def act(
        self,
        functions: Sequence[Callable[..., Any]],
        observations: Batch,
        masks: np.ndarray | None,
        envs: Sequence[gym.Env] = (),
        holds_to_masks: bool = True,
    ) -> np.ndarray:
        """A checked action for each row, each from its own of the ``functions``."""
        # A rule may change its argument.
        own = observations.copy() if isinstance(observations, np.ndarray) else map_batch(np.array, observations)
        actions = np.empty((len(functions), *self._shape), self._dtype)
        self.n_clipped = 0
        for row, function in enumerate(functions):
            mask = None if masks is None else masks[row]
            named: dict[str, Any] = {"env": envs[row]} if self.takes_env and envs else {}
            if self.takes_masks and mask is not None:
                named["action_masks"] = mask.copy()
            elif envs and "action_masks" in self._required:
                named["action_masks"] = np.ones(MaskCheck(self.space).size, bool)
            try:
                answer = function(take(own, row) if isinstance(own, dict) else own[row], **named)
            except Exception as error:
                self._explain(error, take(observations, [row] * 3), named)
                raise
            try:
                actions[row], is_clipped = self._check(answer, mask if holds_to_masks else None)
            except Misfit as misfit:
                self._explain(misfit, take(observations, [row] * 3), named)
                raise BadAction(misfit.fact, misfit.fix, take(observations, row)) from None
            self.n_clipped += is_clipped
        return actions

    def __call__(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        """Its actions at observations that come in no order, so it must choose by each alone."""
        actions = self.act([self.function] * batch_size(observations), observations, masks)
        self._n_calls += 1
        if self._n_calls <= N_RECHECKED:
            rows = np.arange(min(len(actions), 16))[::-1]
            again = self.act(
                [self.function] * len(rows), take(observations, rows), masks if masks is None else masks[rows]
            )
            self._is_erratic |= not np.allclose(again, actions[rows])
        if self._is_erratic:
            raise ValueError(
                "The rule chose differently when it was asked again at the same observation, so it has a memory or "
                "draws at random, and its action at a logged observation is not known. Use simulate_policies, "
                "or if it is random, wrap in FixedPolicy a function that returns its distribution for a batch."
            )
        return actions

    def _explain(self, error: Exception, batch: Batch, named: dict[str, Any]) -> None:
        """Raise a better error, if the rule lacks an argument or was written for a batch."""
        if "env" in self._required - named.keys():
            raise ValueError(
                "The rule asks for env, but no environment of this process is being stepped: a log, importance ratios "
                "and a SubprocVecEnv have none. Use simulate_policies, or make it a function of the observation."
            ) from None
        if "action_masks" in self._required - named.keys():
            raise ValueError(
                "The rule asks for action_masks, but there are none here, so what it would choose is not known. Give "
                "the log its action_masks, or the environment an action_masks() method."
            ) from None
        try:
            as_distribution(self.function(as_tensors(batch)), self.space, batch_size(batch))
        except Exception:  # It is no function of a batch either, so the first error stands.
            return
        raise ValueError(
            "The function takes a batch of observations or returns a distribution, but a bare function gets one "
            "observation and returns one action. Pass FixedPolicy(function)."
        ) from error


def _owner(function: Any) -> Any:
    return function.__self__ if inspect.ismethod(function) else function


class _Snapshot(pickle.Pickler):
    """A controller as it was given. Unlike ``deepcopy``, a pickler can leave out objects by their type."""

    def __init__(self, controller: Any) -> None:
        self._file = io.BytesIO()
        self._shared: list[Any] = []
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        try:
            self.dump(controller)
        except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The controller cannot be copied ({error}), so it would carry its memory from one episode to the "
                "next. Give it a reset() method, which may do nothing, and run it in one environment."
            ) from error

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, _SHARED):
            return None
        self._shared.append(part)
        return len(self._shared) - 1

    def copy(self) -> Any:
        reader = _Restorer(io.BytesIO(self._file.getvalue()))
        reader.shared = self._shared
        return reader.load()


class _Restorer(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.shared[index]
