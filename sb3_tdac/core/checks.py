"""Checks of what an environment returns. Each gives back a fresh copy, or raises :class:`Misfit`."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

from sb3_tdac.core.spaces import ActionRows, Batch, bounds, by_key, choices
from tdac_envs.vectors import parts_of

LARGEST = 1e150  # The square of anything larger would overflow, so it counts as infinite.
LARGEST_SINGLE = float(np.finfo(np.float32).max)


class Misfit(ValueError):
    """Something that does not fit its space. Whoever catches it adds the step and the consequence."""

    def __init__(self, fact: str, fix: str) -> None:
        super().__init__(fact, fix)
        self.fact, self.fix = fact, fix

    def __str__(self) -> str:
        return f"The environment returned {self.fact}. {self.fix}"


class ObservationCheck:
    """
    A Box's values may leave its bounds, as many environments' do. A category may not, since it would be read as
    another.
    """

    def __init__(self, space: spaces.Space, name: str = "an observation") -> None:
        self.space, self.name = space, name
        self.parts = None
        if isinstance(space, spaces.Dict):
            self.parts = {key: ObservationCheck(part, f"{name}[{key!r}]") for key, part in space.items()}
            return
        self.shape, self.dtype, self.is_box = space.shape or (), np.dtype(space.dtype), isinstance(space, spaces.Box)
        self.low, self.high = bounds(space)
        self._is_short_vector = self.is_box and len(self.shape) == 1 and self.shape[0] <= 32

    def one(self, value: Any) -> Batch:
        """One observation, as a batch of the space's dtype."""
        if self.parts is not None:
            return {key: part.one(value[key]) for key, part in self._parts_of(value)}
        if self._is_short_vector and type(value) is np.ndarray:  # the usual case, in a microsecond
            fits = value.shape == self.shape and value.dtype == self.dtype
            if fits and math.hypot(*value.tolist()) < LARGEST:
                return value[None].copy()
        return self._checked(self._numbers(value)[None], 1, cast=True)

    def batch(self, values: Any, n_rows: int) -> Batch:
        """A Box's floats keep their dtype, since ``VecNormalize`` gives floats whatever the space says."""
        if self.parts is not None:
            return {key: part.batch(values[key], n_rows) for key, part in self._parts_of(values)}
        array = self._numbers(values)
        return self._checked(array, n_rows, cast=not (self.is_box and array.dtype.kind == "f"))

    def put(self, value: Any, batch: Batch, row: int) -> None:
        """Write one observation into a checked batch, whose dtype must not round it."""
        if self.parts is not None:
            for key, part in self._parts_of(value):
                part.put(value[key], batch[key], row)
        else:
            batch[row] = self._checked(self._numbers(value)[None], 1, cast=batch.dtype == self.dtype)[0]

    def _parts_of(self, value: Any) -> Any:
        assert self.parts is not None
        if not hasattr(value, "keys") or self.parts.keys() - value.keys():
            raise Misfit(f"{self.name} without the keys {list(self.parts)}", "Return a dict with the space's keys.")
        return self.parts.items()

    def _numbers(self, value: Any) -> np.ndarray:
        return as_numbers(self.name, value, f"Return an element of {self.space}.")

    def _checked(self, array: np.ndarray, n_rows: int, cast: bool) -> np.ndarray:
        if array.shape != (shape := (n_rows, *self.shape)):
            if array.shape[:1] != (n_rows,) or not _same_layout(array.shape[1:], self.shape):
                found, wanted = (array.shape[1:], self.shape) if array.shape[:1] == (n_rows,) else (array.shape, shape)
                raise Misfit(
                    f"{self.name} of shape {found}, where observation_space needs {wanted}",
                    "Make observation_space describe what is returned, in every wrapper that changes it.",
                )
            array = array.reshape(shape)
        if array.dtype.kind == "f":
            _check_finite(self.name, array, LARGEST_SINGLE if cast and self.dtype.itemsize < 8 else LARGEST)
        if cast and array.dtype != self.dtype:
            with np.errstate(invalid="ignore", over="ignore"):
                result = array.astype(self.dtype, "C")
            wrong = ~np.isfinite(result) if self.dtype.kind == "f" else result != array
        else:
            result, wrong = array.copy(), None
        if not self.is_box:
            rows = array.reshape(n_rows, -1)
            outside = ((rows < self.low) | (rows > self.high)).reshape(shape)
            wrong = outside if wrong is None else outside | wrong
        if wrong is not None and wrong.any():
            raise Misfit(
                f"{self.name} with the value {array[wrong][0]}, which is not in {self.space}",
                "Make observation_space hold every value that can occur.",
            )
        return result


class GivenObservation:
    """One observation from a user's own loop, as a batch. An image may have its channels last, as in ``predict``."""

    def __init__(self, space: spaces.Space) -> None:
        self._check = ObservationCheck(space)
        self._images = {key: part for key, part in by_key(space).items() if is_image_space(part)}

    def __call__(self, value: Any) -> Batch:
        for key, space in self._images.items():
            if key is None:
                value = maybe_transpose(as_numbers("an observation", value, ""), space)
            elif hasattr(value, "keys") and key in value:
                value = {**value, key: maybe_transpose(as_numbers("an observation", value[key], ""), space)}
        return self._check.one(value)


class GivenAction:
    """One action from a user's code, of the space's shape and dtype. A Box's may leave its bounds."""

    def __init__(self, space: spaces.Space) -> None:
        self._rows = ActionRows(space)
        self._checks = [ObservationCheck(part, "an action") for part in self._rows.parts]

    def __call__(self, value: Any) -> Any:
        fix = f"Give one element of {self._rows.space}."
        try:
            pairs = list(zip(self._checks, self._rows.pieces(value), strict=True))
        except (TypeError, ValueError, LookupError):
            raise Misfit(f"the action {value!r:.80}, which does not have the space's parts", fix) from None
        try:
            return self._rows.join([check.one(piece)[0] for check, piece in pairs])
        except Misfit as misfit:
            raise Misfit(misfit.fact.replace("observation_space", "action_space"), fix) from None


def _same_layout(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes list the same numbers in the same order. A transposed image does not."""
    ours, theirs = ([n for n in axes if n != 1] for axes in (shape, wanted))
    return math.prod(shape) == math.prod(wanted) and (ours == theirs or min(len(ours), len(theirs)) <= 1)


def as_numbers(name: str, value: Any, fix: str) -> np.ndarray:
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise Misfit(f"{name} that is not an array of numbers ({error})", fix) from error
    if array.dtype.kind not in "biuf":
        raise Misfit(f"{name} with the value {value!r:.80}, which is not made of real numbers", fix)
    return array


def _check_finite(name: str, array: np.ndarray, largest: float) -> None:
    if array.size and not float(np.abs(array).max()) <= largest:
        value = array.flat[np.argmax(np.abs(array))]
        raise Misfit(f"{name} with the value {value} (NaN or infinite)", "Make it return finite numbers.")


def check_rewards(values: Any, n_rows: int) -> np.ndarray:
    """They must fit float32, in which SB3 keeps them."""
    array = _one_each("a reward", values, n_rows, "Return the reward as one number.")
    _check_finite("a reward", array, LARGEST_SINGLE)
    return array.astype(array.dtype if array.dtype in (np.float32, np.float64) else np.float64)


def check_reward(value: Any) -> float:
    if isinstance(value, float | np.float32 | int) and -LARGEST_SINGLE <= value <= LARGEST_SINGLE:
        return float(value)
    return float(check_rewards(value, 1)[0])


def check_flags(name: str, values: Any, n_rows: int) -> np.ndarray:
    fix = "Return True or False."
    array = _one_each(name, values, n_rows, fix)
    if array.dtype != bool and (wrong := (array != 0) & (array != 1)).any():
        raise Misfit(f"{name} with the value {array[wrong][0]}, which is not a flag", fix)
    return array.astype(bool)


def _one_each(name: str, values: Any, n_rows: int, fix: str) -> np.ndarray:
    array = as_numbers(name, values, fix)
    if array.size != n_rows:
        raise Misfit(f"{name} of shape {array.shape} for {n_rows} environment(s)", fix)
    return array.reshape(n_rows)


class MaskCheck:
    """
    Action masks by sb3-contrib's convention: the flags of each component's values in turn, with two for each component
    of a MultiBinary space. A Box has none, also as a part of a Dict or a Tuple.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        listed = [choices(part)[0] for part in parts_of(space) if not isinstance(part, spaces.Box)]
        self.sizes = np.concatenate([np.zeros(0, np.int64), *listed])
        self.size, self._starts = int(self.sizes.sum()), np.cumsum(self.sizes) - self.sizes

    def __call__(self, masks: Any, n_rows: int, shared: bool = False) -> np.ndarray:
        """:param shared: Whether one mask may stand for all rows."""
        if not self.size:
            raise Misfit(f"an action mask, but {self.space} has no list of actions", "Use a discrete action space.")
        fix = f"Give {self.size} flags for each observation: one for each value of each component of {self.space}."
        array = as_numbers("an action mask", _joined(self._in_order(masks)), fix)
        if shared and array.size == self.size:
            array = np.broadcast_to(array.reshape(1, -1), (n_rows, self.size))
        if array.size != n_rows * self.size or (n_rows > 1 and len(array) != n_rows):
            shape = array.shape[1:] if array.shape[:1] == (n_rows,) else array.shape
            raise Misfit(f"an action mask of shape {shape}", fix)
        flags = check_flags("an action mask", array, array.size).reshape(n_rows, self.size)
        if not np.logical_or.reduceat(flags, self._starts, axis=1).all():
            where = " in one of its components" * (len(self.sizes) > 1)
            raise Misfit(f"an action mask that allows nothing{where}", "Always allow an action, such as doing nothing.")
        return flags

    def _in_order(self, masks: Any) -> Any:
        """A Dict space sorts its keys, so it is safest to give its mask as a dict too."""
        if not isinstance(self.space, spaces.Dict):
            return masks
        if isinstance(masks, list | tuple) and masks and isinstance(masks[0], dict):
            return list(map(self._in_order, masks))
        if not isinstance(masks, dict):
            return masks
        sizes = {key: MaskCheck(part).size for key, part in self.space.items() if not isinstance(part, spaces.Box)}
        parts = {key: np.ravel(_joined(masks.get(key, [True] * size))) for key, size in sizes.items()}
        if masks.keys() - sizes.keys() or {key: len(part) for key, part in parts.items()} != sizes:
            raise Misfit(f"the action mask {masks!r:.80}", f"Give these numbers of flags: {sizes}.")
        return np.concatenate(list(parts.values()))


def _joined(masks: Any) -> Any:
    """Users often keep a list for each component, and those differ in length."""
    if not isinstance(masks, list | tuple) or not masks or not isinstance(masks[0], list | tuple | np.ndarray):
        return masks
    parts = [_joined(part) for part in masks]
    are_lists = all(isinstance(part, list | tuple) or getattr(part, "ndim", 0) for part in parts)
    is_ragged = are_lists and len(set(map(len, parts))) > 1
    return [flag for part in parts for flag in part] if is_ragged else parts
