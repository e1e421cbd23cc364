"""Spaces as JSON, for files that hold no pickles."""

from typing import Any

import numpy as np
from gymnasium import spaces

_SPACE_FIELDS = {
    "Box": ("low", "high", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}


def describe_space(space: spaces.Space | None) -> dict[str, Any] | None:
    if space is None:
        return None
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, describe_space(part)] for key, part in space.items()]}
    kind = next(kind for kind in _SPACE_FIELDS if isinstance(space, getattr(spaces, kind)))
    values = {name: getattr(space, name) for name in _SPACE_FIELDS[kind]}
    return {"kind": kind} | {k: str(v) if k == "dtype" else np.asarray(v).tolist() for k, v in values.items()}


def rebuild_space(description: dict[str, Any] | None) -> Any:
    if description is None:
        return None
    values = dict(description)
    kind = values.pop("kind")
    if kind == "Dict":
        return spaces.Dict([(key, rebuild_space(part)) for key, part in values["parts"]])
    if kind == "Box":
        values.update({name: np.array(values[name], dtype=values["dtype"]) for name in ("low", "high")})
    return getattr(spaces, kind)(**values)
