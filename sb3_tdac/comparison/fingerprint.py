"""Settings as JSON, and hashes of the user's source, so that a sweep knows its own stored runs."""

import ast
import functools
import hashlib
import inspect
import json
import logging
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from tdac_envs.compiler.reading import lookups

_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_INSTALLED = tuple(os.path.join(folder, "") for folder in _FOLDERS)


class Fingerprint:
    """
    What a module defines goes by its name, since :func:`module_digests` covers it. A script also holds the call of the
    sweep, which may change, so only those of its functions and classes count that a setting leads to.

    :ivar source: A hash of each such class, by name.
    """

    def __init__(self) -> None:
        self.source: dict[str, str] = {}
        self._known: dict[int, tuple[Any, Any]] = {}  # It holds each value, so that the id stays its own.

    def describe(self, value: Any) -> Any:
        """Numbers and text stand as they are. Arrays and functions are hashed, and classes go by name."""
        if id(value) not in self._known:
            self._known[id(value)] = value, "..."  # It may hold itself.
            self._known[id(value)] = value, self._describe(value)
        return self._known[id(value)][1]

    def _describe(self, value: Any) -> Any:
        match value:
            case float() if not np.isfinite(value):
                return str(value)
            case None | int() | float() | str():
                return value
            case os.PathLike() | torch.dtype() | np.dtype():
                return str(value)
            case dict():
                return {str(key): self.describe(part) for key, part in value.items()}
            case list() | tuple():
                return [self.describe(part) for part in value]
            case set() | frozenset():
                return sorted(repr(self.describe(part)) for part in value)
            case torch.Tensor():
                return self.describe(value.numpy(force=True))
            case np.ndarray() if value.dtype != object:
                return f"array {value.shape} {_digest(value.tobytes())}"
            case np.ndarray() | np.generic():
                return self.describe(value.tolist())
            case BaseAlgorithm():
                return f"{type(value).__name__} {self.digest(value.policy.state_dict())}"
            case functools.partial():
                return {"partial": self.describe([value.func, value.args, value.keywords])}
            case MethodType():
                return {"method": self.describe([value.__func__, value.__self__])}
            case FunctionType():
                return f"{value.__qualname__} {self.digest(_parts(value))}"
            case CodeType():
                return self.describe([value.co_code, value.co_names, value.co_consts])
            case type():
                name = f"{value.__module__}.{value.__qualname__}"
                if _is_scripted(value):
                    members = {key: part for key, part in vars(value).items() if key[:2] != "__" or callable(part)}
                    self.source[name] = self.digest([value.__bases__, members])
                return name
            case property():
                return self.describe(value.fget)
            case ModuleType() | logging.Logger():  # Each leads to all the others.
                return type(value).__name__
        if inspect.getattr_static(value, "__wrapped__", None):  # a decorated function
            return self.describe(value.__wrapped__)
        if hasattr(value, "to_numpy"):  # a table
            return self.describe(value.to_numpy())
        if not hasattr(value, "__dict__"):
            return re.sub(r"0x\w+", "", repr(value))
        self.describe(type(value))
        return {"class": type(value).__qualname__, **self.describe(dict(vars(value)))}

    def digest(self, value: Any) -> str:
        return _digest(repr(self.describe(value)).encode())


def _parts(function: FunctionType) -> list[Any]:
    captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__, captured]
    if _is_scripted(function):
        parts += function.__code__, [fetch() for _, fetch in lookups(function)]
    return parts


def _is_scripted(value: Any) -> bool:
    """Whether it is the user's, and has no name of its own in a module."""
    return value.__module__ == "__main__" or ("<" in value.__qualname__ and bool(_users_file(value.__module__)))


def _users_file(module: str) -> str | None:
    """The module's source file, unless that is Python's, an installed package's or ours."""
    found = sys.modules.get(module)
    file = str(vars(found).get("__file__")) if isinstance(found, ModuleType) else ""
    if module.startswith(("sb3_tdac", "tdac_envs", "__")) or file.startswith(_INSTALLED):
        return None
    return file if file.endswith(".py") and os.path.isfile(file) else None


def module_digests() -> dict[str, str]:
    """Of each module of the user's that has been imported. Comments and layout do not count."""
    return {name: _source_digest(Path(file).read_bytes()) for name in list(sys.modules) if (file := _users_file(name))}


@functools.cache
def _source_digest(source: bytes) -> str:
    return _digest(ast.dump(ast.parse(source)).encode())


def environment_digests(env: gym.Env) -> dict[str, str]:
    """Of a script's classes in the environment and its wrappers, and of what it was registered with."""
    fingerprint = Fingerprint()
    while isinstance(env, gym.Wrapper):
        fingerprint.describe(type(env))
        env = env.env
    fingerprint.describe(type(env))
    if env.spec is not None and (spec := gym.registry.get(env.spec.id)):
        registered = spec.entry_point, spec.kwargs, spec.max_episode_steps
        fingerprint.source[f"the registration of {spec.id}"] = fingerprint.digest(registered)
    return fingerprint.source


def list_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Source counts only where both have a hash of it, since an import may not have run yet."""
    if "source" not in stored:  # Releases up to 0.3.0 hashed functions in another way.
        stored = _without_hashes(stored)
        current = _without_hashes(current)
    keys = sorted((stored.keys() | current.keys()) - {"source", "code"})
    values = [(key, stored.get(key), current.get(key)) for key in keys]
    changes = [f"{key} was {was!r} and is now {now!r}" for key, was, now in values if was != now]
    edited = [name for name, was in stored.get("source", {}).items() if current["source"].get(name, was) != was]
    return changes + [f"{name} has been edited" for name in sorted(edited)]


def _without_hashes(settings: dict[str, Any]) -> dict[str, Any]:
    """An array's hash, which follows its shape, stays."""
    return json.loads(re.sub(r'(?<!\)) [0-9a-f]{12}"', '"', json.dumps(settings)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
