"""Settings as JSON, and hashes of the user's code behind them, so that a sweep knows its own stored runs."""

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

from tdac_envs.compiler.reading import outside_names

_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


class Fingerprint:
    """:ivar source: A hash of each of the user's globals and class members that a described value reads, by name."""

    def __init__(self) -> None:
        self.source: dict[str, str] = {}
        self._open: list[int] = []  # the values that are being described, since one may hold itself

    def describe(self, value: Any) -> Any:
        """Numbers and text stand as they are. Arrays and functions are hashed, and classes go by name."""
        if id(value) in self._open:
            return "..."
        self._open.append(id(value))
        description = self._describe(value)
        self._open.pop()
        return description

    def _describe(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.describe(value.item())
            case float() if not np.isfinite(value):
                return repr(value)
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
            case np.ndarray():
                return self.describe(value.tolist())
            case BaseAlgorithm():
                return f"{type(value).__name__} {_digest(self.describe(value.policy.state_dict()))}"
            case functools.partial():
                return {"partial": self.describe([value.func, value.args, value.keywords])}
            case MethodType():
                return {"method": self.describe([value.__func__, value.__self__])}
            case FunctionType():
                return f"{value.__qualname__} {_digest(self._function(value))}"
            case type():
                return self._class(value)
            case property():
                return self.describe(value.fget)
            case ModuleType():
                return value.__name__
            case logging.Logger():  # It leads to every other logger.
                return value.name
        if inspect.getattr_static(value, "__wrapped__", None):  # a decorated function
            return self.describe(value.__wrapped__)
        if hasattr(value, "to_numpy"):  # a table
            return self.describe(value.to_numpy())
        if not hasattr(value, "__dict__"):
            return re.sub(r"0x\w+", "", repr(value))
        self._class(type(value))
        return {"class": type(value).__qualname__, **self.describe(dict(vars(value)))}

    def _class(self, cls: type) -> str:
        name = f"{cls.__module__}.{cls.__qualname__}"
        if _is_users(cls.__module__):
            members = {key: part for key, part in vars(cls).items() if key[:2] != "__" or callable(part)}
            self._note(name, [cls.__bases__, sorted(key for key in members if callable(members[key]))])
            for key, part in members.items():
                self._note(f"{name}.{key}", part)
        return name

    def _function(self, function: FunctionType) -> Any:
        """What it does and captures. The user's globals that it reads are noted."""
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        held = self.describe([function.__defaults__, function.__kwdefaults__, captured])
        if not _is_users(function.__module__):
            return held
        codes = _with_nested(function.__code__)
        names = [name for code in codes for name in code.co_names]
        read = [name for name, *_ in outside_names(function.__code__) if name in function.__globals__]
        for name in read:
            self._note(f"{function.__module__}.{name}", function.__globals__[name])
        # What it takes from modules, as in `package.module.helper()`, also from those that it imports itself.
        found = [*map(function.__globals__.get, read), *map(sys.modules.get, names)]
        opened = set()
        for module in found:
            if isinstance(module, ModuleType) and _is_users(module.__name__) and module not in opened:
                opened.add(module)
                for name in vars(module).keys() & names:
                    self._note(f"{module.__name__}.{name}", vars(module)[name])
                    found.append(vars(module)[name])
        constants = [part for code in codes for part in code.co_consts if not isinstance(part, CodeType)]
        literals = self.describe([None if part == function.__doc__ else part for part in constants])
        return [held, names, literals, [code.co_code for code in codes]]

    def _note(self, name: str, value: Any) -> None:
        if name not in self.source:
            self.source[name] = ""
            # Afresh, so that a hash does not depend on which value led to this one.
            outer = self._open
            self._open = []
            self.source[name] = _digest(self.describe(value))
            self._open = outer


def environment_digests(env: gym.Env) -> dict[str, str]:
    """Of the user's code in the environment and its wrappers, and of what it was registered with."""
    fingerprint = Fingerprint()
    while isinstance(env, gym.Wrapper):
        fingerprint.describe(type(env))
        env = env.env
    fingerprint.describe(type(env))
    if env.spec is not None and (spec := gym.registry.get(env.spec.id)):
        creator = spec.entry_point
        if isinstance(creator, str):
            creator = gym.envs.registration.load_env_creator(creator)
        for name, value in (spec.kwargs | {"max_episode_steps": spec.max_episode_steps, "creator": creator}).items():
            fingerprint.source[f"{spec.id}'s {name}"] = _digest(fingerprint.describe(value))
    return fingerprint.source


def list_changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Source counts only where both have a hash of it, since an import may not have run yet."""
    if "source" not in stored:  # Releases up to 0.3.0 hashed functions in another way.
        stored = _without_hashes(stored)
        current = _without_hashes(current)
    keys = sorted((stored.keys() | current.keys()) - {"source", "code"})
    values = [(key, stored.get(key), current.get(key)) for key in keys]
    changes = [f"{key} was {was!r} and is now {now!r}" for key, was, now in values if was != now]
    source = current["source"]
    edited = [name for name, was in stored.get("source", {}).items() if source.get(name, was) != was]
    return changes + [f"{name} has been edited" for name in sorted(edited)]


def _without_hashes(settings: dict[str, Any]) -> dict[str, Any]:
    """An array's hash, which follows its shape, stays."""
    return json.loads(re.sub(r'(?<!\)) [0-9a-f]{12}"', '"', json.dumps(settings)))


def _digest(content: Any) -> str:
    if not isinstance(content, bytes):
        content = repr(content).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _with_nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in _with_nested(part))]


def _is_users(module: str | None) -> bool:
    """Whether it is a script, a notebook, or a file outside Python's and the installed packages' folders."""
    package = str(module).partition(".")[0]
    if package in ("sb3_tdac", "tdac_envs", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or not any(Path(file).resolve().is_relative_to(Path(one).resolve()) for one in _INSTALLED)
