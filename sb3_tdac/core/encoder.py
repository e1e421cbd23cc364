"""Observations as flat vectors."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_tdac.core.spaces import Batch, bounds, by_key, choices

# One record for each number of an observation, for kernels to do as `Encoder` and the boundary's checks do. A whole
# number must lie from `low` to `high`. A category is one-hot, from the place `offset`.
COLUMN = np.dtype(
    [
        *((name, np.int64) for name in ("offset", "is_category", "is_whole", "is_single")),
        *((name, np.float64) for name in ("low", "high", "divisor")),
    ]
)


class Encoder:
    """Lays an observation out as one float64 vector, as SB3 does: discrete parts one-hot, images divided by 255."""

    def __init__(self, space: spaces.Space, normalize_images: bool = True) -> None:
        self.space = space
        self.parts = {key: _Part(part, normalize_images) for key, part in by_key(space).items()}
        self.sizes = [part.size for part in self.parts.values()]
        self.size = sum(self.sizes)
        self.is_pixel = np.repeat([part.is_image for part in self.parts.values()], self.sizes)
        self._only = self.parts.get(None)

    def __call__(self, batch: Batch) -> np.ndarray:
        """Always in C order, which the kernels rely on."""
        if self._only:
            return self._only.encode(batch)
        return np.ascontiguousarray(np.hstack([part.encode(batch[key]) for key, part in self.parts.items()]))

    @property
    def is_identity(self) -> bool:
        """Whether an observation is a vector that only needs casting."""
        return isinstance(self.space, spaces.Box) and len(self.space.shape) == 1

    @property
    def is_amount(self) -> np.ndarray:
        """For each number of a vector, whether it comes from a Box that is no image."""
        flags = [isinstance(part.space, spaces.Box) and not part.is_image for part in self.parts.values()]
        return np.repeat(flags, self.sizes)

    def columns(self) -> np.ndarray:
        offsets = np.cumsum(self.sizes) - self.sizes
        return np.concatenate([part.columns(at) for part, at in zip(self.parts.values(), offsets, strict=True)])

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
        self.space = space
        self.one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.size = int(spaces.flatdim(space))
        self.shape = (self.size,) if self.one_hot else space.shape or (1,)
        self.is_image = is_image_space(space, normalized_image=not normalize_images)
        self.divisor = 255 if self.is_image and normalize_images else 1
        if self.one_hot:
            self.n_values, self.starts = choices(space)
            self.shifts = np.cumsum(self.n_values) - self.n_values - self.starts

    def columns(self, offset: int) -> np.ndarray:
        space = self.space
        dtype: np.dtype[Any] = np.dtype(space.dtype)
        widths = self.n_values if self.one_hot else np.ones(self.size, np.int64)
        table = np.zeros(len(widths), COLUMN)
        table["offset"], table["divisor"] = offset + np.cumsum(widths) - widths, self.divisor
        table["is_category"], table["is_whole"], table["is_single"] = (
            self.one_hot,
            dtype.kind != "f",
            dtype == "float32",
        )
        is_integer_box = isinstance(space, spaces.Box) and dtype.kind in "iu"
        table["low"], table["high"] = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer_box else bounds(space)
        return table

    def encode(self, batch: np.ndarray) -> np.ndarray:
        if self.one_hot:
            vectors = np.zeros((len(batch), self.size))
            vectors[np.arange(len(batch))[:, None], batch.reshape(len(batch), -1).astype(np.int64) + self.shifts] = 1
            return vectors
        vectors = batch.astype(np.float64, "C")
        if vectors.ndim != 2 or vectors.shape[1] != self.size:
            vectors = vectors.reshape(-1, self.size)
        return vectors if self.divisor == 1 else vectors / self.divisor

    def tensor(self, batch: torch.Tensor) -> torch.Tensor:
        if self.one_hot:
            columns = batch.reshape(-1, len(self.starts)).long().unbind(1)
            pairs = zip(columns, self.starts.tolist(), self.n_values.tolist(), strict=True)
            return torch.cat([torch.nn.functional.one_hot(x - start, n) for x, start, n in pairs], 1).double()
        return batch.reshape(-1, self.size).double() / self.divisor
