"""Elements of spaces as flat float64 vectors, which is how a simulator's functions see them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

_SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: spaces.Space) -> list[spaces.Space]:
    """A Dict's or a Tuple's parts in their order, or else the space alone."""
    if isinstance(space, spaces.Dict):
        return list(space.values())
    return list(space) if isinstance(space, spaces.Tuple) else [space]


def vector_size(name: str, space: spaces.Space, containers: tuple[type, ...] = ()) -> int:
    """One number for each component. The parts of one of the ``containers`` follow each other."""
    if isinstance(space, containers) and parts_of(space):
        return sum(vector_size(f"A part of {name}", part) for part in parts_of(space))
    if not isinstance(space, _SIMPLE):
        raise ValueError(
            f"{name} is {space}, which is not a vector of numbers. Use Box, Discrete, MultiDiscrete or MultiBinary."
        )
    return math.prod(space.shape or ())


def mask_size(space: spaces.Space) -> int:
    """By sb3-contrib's convention: one entry for each value of each component; 0 for a Box, which has no masks."""
    if not isinstance(space, _SIMPLE):
        return sum(map(mask_size, parts_of(space)))
    if isinstance(space, spaces.Box):
        return 0
    return int(spaces.flatdim(space)) * (2 if isinstance(space, spaces.MultiBinary) else 1)


def as_action(action: Any, space: spaces.Space, size: int) -> np.ndarray:
    """The action's numbers. A Box's may lie outside its bounds, as with Gymnasium's own environments."""
    values = _numbers(action, space, size) if isinstance(space, _SIMPLE) else _joined(action, space)
    if values is None:
        raise ValueError(f"The action {action!r} does not fit {space}. Pass an element of that space.")
    return values


def _numbers(action: Any, space: spaces.Space, size: int) -> np.ndarray | None:
    values = np.asarray(action).ravel()
    return values if len(values) == size and values.dtype.kind in "biuf" and _has_choices(space, values) else None


def _joined(action: Any, space: spaces.Space) -> np.ndarray | None:
    parts = parts_of(space)
    if isinstance(space, spaces.Dict):
        pieces = [action[key] for key in space] if isinstance(action, Mapping) and set(action) == set(space) else []
    else:
        pieces = list(action) if isinstance(action, tuple | list) or np.ndim(action) else []
    if len(pieces) != len(parts):
        return None
    found: list[Any] = [_numbers(x, part, math.prod(part.shape or ())) for x, part in zip(pieces, parts, strict=True)]
    return None if any(values is None for values in found) else np.concatenate(found, dtype=np.float64)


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
