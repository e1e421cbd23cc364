"""Observations and actions as flat vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

# An array with one row for each observation, or a dict of them.
Batch = Any

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
SIMPLE_SPACES = (spaces.Box, *DISCRETE_SPACES)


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
    if isinstance(space, spaces.Box):
        return space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    sizes, starts = choices(space)
    return starts.astype(np.float64), starts + sizes - 1.0


def centre_and_radius(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The affine map from [-1, 1] to a Box. A component that cannot vary gets radius 1."""
    low, high = bounds(space)
    return (low + high) / 2, np.where(high > low, (high - low) / 2, 1.0)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    if not all(isinstance(part, SIMPLE_SPACES) for part in parts):
        raise ValueError(
            f"Observations in {observation_space} are not supported. "
            "Wrap the environment in gymnasium.wrappers.FlattenObservation."
        )
    if not isinstance(action_space, SIMPLE_SPACES):
        raise ValueError(
            f"Actions in {action_space} are not supported. Use Box, Discrete, MultiDiscrete or MultiBinary actions."
        )
    if isinstance(action_space, spaces.Box) and not (action_space.is_bounded() and action_space.dtype.kind == "f"):
        raise ValueError(
            f"The action space {action_space} is not a float Box with finite bounds, so actions cannot be drawn from "
            "it. Declare finite bounds (remove ClipAction, which hides them), or use MultiDiscrete for integers."
        )


class Encoder:
    """Lays an observation out as one float64 vector, as SB3 does: discrete parts one-hot, images divided by 255."""

    def __init__(self, space: spaces.Space, normalize_images: bool = True) -> None:
        self.space = space
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
        self.parts = {key: _Part(part, normalize_images) for key, part in parts.items()}
        self.sizes = [part.size for part in self.parts.values()]
        self.size = sum(self.sizes)
        self.is_pixel = np.repeat([part.is_image for part in self.parts.values()], self.sizes)
        self._only = self.parts.get(None)

    def __call__(self, batch: Batch) -> np.ndarray:
        if self._only:
            return self._only.encode(batch)
        return np.concatenate([part.encode(batch[key]) for key, part in self.parts.items()], axis=1)

    def tensor(self, batch: Batch) -> torch.Tensor:
        """The same in torch, so that a policy can be exported whole."""
        return torch.cat([part.tensor(batch if key is None else batch[key]) for key, part in self.parts.items()], 1)

    def split(self, vectors: torch.Tensor) -> Batch:
        """Cut vectors into the shapes that SB3's features extractors take."""
        pieces = zip(self.parts.items(), vectors.split(self.sizes, dim=1), strict=True)
        batch = {key: piece.reshape(-1, *part.shape) for (key, part), piece in pieces}
        return batch[None] if self._only else batch


class _Part:
    def __init__(self, space: spaces.Space, normalize_images: bool) -> None:
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.size = int(spaces.flatdim(space))
        self.shape = (self.size,) if self.one_hot else space.shape or (1,)
        self.is_image = is_image_space(space, normalized_image=not normalize_images)
        self.divisor = 255 if self.is_image and normalize_images else 1
        if self.one_hot:
            self.n_values, self.starts = choices(space)
            self.shifts = np.cumsum(self.n_values) - self.n_values - self.starts

    def encode(self, batch: np.ndarray) -> np.ndarray:
        if self.one_hot:
            vectors = np.zeros((len(batch), self.size))
            vectors[np.arange(len(batch))[:, None], batch.reshape(len(batch), -1).astype(np.int64) + self.shifts] = 1
            return vectors
        vectors = batch.astype(np.float64, order="C").reshape(-1, self.size)
        return vectors if self.divisor == 1 else vectors / self.divisor

    def tensor(self, batch: torch.Tensor) -> torch.Tensor:
        if self.one_hot:
            columns = batch.reshape(-1, len(self.starts)).long().unbind(1)
            pairs = zip(columns, self.starts.tolist(), self.n_values.tolist(), strict=True)
            return torch.cat([torch.nn.functional.one_hot(x - start, n) for x, start, n in pairs], 1).double()
        return batch.reshape(-1, self.size).double() / self.divisor
