"""Elements of spaces as flat float64 vectors, which is how a simulator's functions see them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

_SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def vector_size(name: str, space: spaces.Space, may_be_dict: bool = False) -> int:
    """One number for each component. A Dict's parts follow each other in the order of its keys."""
    if may_be_dict and isinstance(space, spaces.Dict):
        return sum(vector_size(name, part) for part in space.values())
    if not isinstance(space, _SIMPLE):
        raise ValueError(
            f"{name} is {space}, which is not a vector of numbers. Use Box, Discrete, MultiDiscrete or MultiBinary."
        )
    return math.prod(space.shape or ())


def mask_size(space: spaces.Space) -> int:
    """By sb3-contrib's convention: one entry for each value of each component; 0 for a Box, which has no masks."""
    if isinstance(space, spaces.Box):
        return 0
    return int(spaces.flatdim(space)) * (2 if isinstance(space, spaces.MultiBinary) else 1)


def as_action(action: Any, space: spaces.Space, size: int) -> np.ndarray:
    """The action's numbers. A Box's may lie outside its bounds, as with Gymnasium's own environments."""
    values = np.asarray(action).ravel()
    if len(values) != size or values.dtype.kind not in "biuf" or not _has_choices(space, values):
        raise ValueError(f"The action {action!r} does not fit {space}. Pass an element of that space.")
    return values


def _has_choices(space: spaces.Space, values: np.ndarray) -> bool:
    if isinstance(space, spaces.Discrete):
        choice = values.item() - int(space.start)
        return 0 <= choice < int(space.n) and choice % 1 == 0
    if isinstance(space, spaces.MultiDiscrete):
        choices = values - space.start.ravel()
        return bool(((choices >= 0) & (choices < space.nvec.ravel()) & (choices == np.floor(choices))).all())
    return not isinstance(space, spaces.MultiBinary) or bool(((values == 0) | (values == 1)).all())


def as_element(vector: np.ndarray, space: spaces.Space) -> Any:
    """A fresh element of the space's shape and dtype. Numbers that this dtype cannot hold stay as they are."""
    if type(space) is spaces.Box and space.dtype.kind == "f":
        return vector.astype(space.dtype).reshape(space.shape)
    if isinstance(space, spaces.Dict):
        ends = np.cumsum([math.prod(part.shape or ()) for part in space.values()])
        pieces = zip(space.items(), np.split(vector, ends[:-1]), strict=True)
        return {key: as_element(piece, part) for (key, part), piece in pieces}
    with np.errstate(invalid="ignore"):
        cast = vector.astype(space.dtype)
    exact = cast.dtype.kind == "f" or (cast == vector).all()
    return (cast if exact else vector.copy()).reshape(space.shape or ())[()]
