"""Spaces, and batches of their elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose
from stable_baselines3.common.vec_env import VecTransposeImage

from tdac_envs.vectors import parts_of

# An array with one row for each observation, or a dict of them.
Batch = Any

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
SIMPLE_SPACES = (spaces.Box, *DISCRETE_SPACES)
_OR_SEVERAL = ", or one Dict or Tuple of those"

COMPOSITE = (spaces.Dict, spaces.Tuple)


def map_batch(fn: Callable[..., Any], batch: Batch, *others: Batch) -> Batch:
    """Apply ``fn`` to arrays, or key by key to dicts of arrays."""
    if isinstance(batch, dict):
        return {key: fn(value, *(other[key] for other in others)) for key, value in batch.items()}
    return fn(batch, *others)


def take(batch: Batch, rows: Any) -> Batch:
    return map_batch(lambda array: array[rows], batch)


def concatenate(batches: list[Batch]) -> Batch:
    return map_batch(lambda *arrays: np.concatenate(arrays), *batches)


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def as_tensors(batch: Batch, device: torch.device | str = "cpu") -> Batch:
    return map_batch(lambda array: torch.as_tensor(np.array(array), device=device), batch)


def by_key(space: spaces.Space) -> dict[Any, spaces.Space]:
    """The parts of a Dict. Any other space has the key ``None``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def as_batch(values: Any, space: spaces.Space, name: str = "observation") -> Batch:
    """One element of ``space``, or several, as a batch. Images are transposed to the space's order of axes."""
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or set(space.spaces) - set(values):
            raise ValueError(f"The {name} does not fit {space}. Pass a dict of arrays with the keys {list(space)}.")
        return {key: as_batch(values[key], part, name) for key, part in space.items()}
    array, shape = maybe_transpose(np.asarray(values), space), space.shape or ()
    if array.shape != shape and array.shape[1:] != shape:
        raise ValueError(f"The {name} has shape {array.shape}. Pass one of shape {shape}, or a batch of them.")
    return array.reshape(-1, *shape)


def choices(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The number of values, and the first value, of each component of a discrete space."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], dtype=np.int64), np.array([space.start], dtype=np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    size = spaces.flatdim(space)
    return np.full(size, 2, dtype=np.int64), np.zeros(size, dtype=np.int64)


def bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest value of each component, in float64."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        low, high = map(np.concatenate, zip(*map(bounds, parts_of(space)), strict=True))
        return low, high
    if isinstance(space, spaces.Box):
        return space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    sizes, starts = choices(space)
    return starts.astype(np.float64), starts + sizes - 1.0


def centre_and_radius(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The affine map from [-1, 1] to a Box. A component that cannot vary gets radius 1."""
    low, high = bounds(space)
    return (low + high) / 2, np.where(high > low, (high - low) / 2, 1.0)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space, composite: bool = False) -> None:
    """:param composite: Whether an action may be a Dict or a Tuple."""
    if not all(isinstance(part, SIMPLE_SPACES) for part in by_key(observation_space).values()):
        way_out = "FlattenObservation" if observation_space.is_np_flattenable else "TransformObservation, to give a Box"
        raise ValueError(
            f"Observations in {observation_space} are not supported. "
            f"Wrap the environment in gymnasium.wrappers.{way_out}."
        )
    parts = (parts_of(action_space) if composite else []) or [action_space]
    if not all(isinstance(part, SIMPLE_SPACES) for part in parts):
        raise ValueError(
            f"Actions in {action_space} are not supported. Wrap the environment in gymnasium.wrappers.TransformAction, "
            f"so that it takes Box, Discrete, MultiDiscrete or MultiBinary actions{_OR_SEVERAL * composite}."
        )
    if any(isinstance(part, spaces.Box) and not part.is_bounded() for part in parts):
        raise ValueError(
            f"The action space {action_space} has no finite bounds, so actions cannot be drawn from it. "
            "Declare finite bounds (remove ClipAction, which hides them)."
        )


def channels_first(space: spaces.Space) -> spaces.Space:
    """The space as SB3 presents it to a policy."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


class ActionRows:
    """A batch of a Dict's or a Tuple's actions is an array of objects, which SB3's vectors hand out one by one."""

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.parts, self.is_composite = space, parts_of(space), isinstance(space, COMPOSITE)
        self._ends = np.cumsum([math.prod(part.shape or ()) for part in self.parts])

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """A fresh batch of the space's elements."""
        if not self.is_composite:
            return rows.astype(self.space.dtype).reshape(-1, *self.space.shape or ())
        batch = np.empty(len(rows), object)
        for row, pieces in enumerate(zip(*self.columns(rows), strict=True)):
            batch[row] = self.join(pieces)
        return batch

    def columns(self, rows: np.ndarray) -> list[np.ndarray]:
        """A batch for each part."""
        pairs = zip(self.parts, np.split(rows, self._ends[:-1], axis=1), strict=True)
        return [piece.astype(part.dtype).reshape(-1, *part.shape or ()) for part, piece in pairs]

    def join(self, pieces: Any) -> Any:
        """One action from its parts."""
        if isinstance(self.space, spaces.Dict):
            return dict(zip(self.space, pieces, strict=True))
        return tuple(pieces) if self.is_composite else pieces[0]

    def pieces(self, action: Any) -> list[Any]:
        """The parts of one action."""
        if isinstance(self.space, spaces.Dict):
            return [action[key] for key in self.space]
        return list(action) if self.is_composite else [action]

    def rows(self, actions: Any) -> np.ndarray:
        if not self.is_composite:
            return np.asarray(actions, np.float64).reshape(len(actions), -1)
        return np.array([np.concatenate(list(map(np.ravel, self.pieces(one)))) for one in actions], np.float64)
