"""Settings as JSON that is the same in every process, so that a sweep can tell whether a stored run is its own."""

import functools
import hashlib
import inspect
import os
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

_PLAIN = (bool, int, float, str, list, tuple, dict, np.ndarray, np.generic)


def describe(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """Numbers and text stand as they are. Arrays and the code of functions are hashed; classes go by name."""
    if id(value) in _within:
        return "..."

    def inner(part: Any) -> Any:
        return describe(part, (*_within, id(value)))

    match value:
        case np.generic():
            return inner(value.item())
        case float() if not np.isfinite(value):
            return repr(value)
        case None | bool() | int() | float() | str():
            return value
        case os.PathLike() | bytes() | range() | torch.dtype() | np.dtype():
            return str(value)
        case dict():
            return {str(key): inner(part) for key, part in value.items()}
        case list() | tuple():
            return [inner(part) for part in value]
        case set() | frozenset():
            return sorted(repr(inner(part)) for part in value)
        case torch.Tensor() | np.ndarray():
            array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
            return f"array {array.shape} {digest(inner(array.tolist()) if array.dtype == object else array.tobytes())}"
        case BaseAlgorithm():
            return f"{type(value).__name__} {digest(inner(dict(value.policy.state_dict())))}"
        case functools.partial():
            return {"partial": inner([value.func, value.args, value.keywords])}
        case type():
            return f"{value.__module__}.{value.__qualname__}"
    if inspect.ismethod(value):
        return {"method": inner([value.__func__, value.__self__])}
    if inspect.iscode(value):
        return [digest(value.co_code), value.co_names, inner(value.co_consts)]
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        data = {name: part for name, part in used.globals.items() if isinstance(part, _PLAIN)}
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, used.nonlocals, data]
        return f"{value.__qualname__} {digest(inner(parts))}"
    if inspect.ismodule(value) or inspect.isbuiltin(value):
        return value.__name__
    return {"class": type(value).__qualname__, **inner(getattr(value, "__dict__", {}))}


def list_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Code counts only where both have a digest of it: a file may have none, and an import may not have run yet."""
    old, new = stored.get("code", {}), current.get("code", {})
    edits = [f"{name} has been edited" for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]
    keys = sorted((stored.keys() | current.keys()) - {"code"})
    values = [(key, stored.get(key), current.get(key)) for key in keys]
    return [f"{key} was {was!r} and is now {now!r}" for key, was, now in values if was != now] + edits


def digest(content: Any) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:12]
