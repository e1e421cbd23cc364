"""Actions as rows of float64, one column for each component, and back. A Dict's or a Tuple's parts lie end to end."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from tdac_envs.vectors import parts_of

COMPOSITE = (spaces.Dict, spaces.Tuple)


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
