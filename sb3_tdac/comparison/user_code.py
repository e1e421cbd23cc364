"""
Digests of the user's own classes, functions and constants that a run can reach, so that a sweep notices an edit.

Installed libraries are left out, since their versions are recorded. So is whatever changes as the program runs, such as
a counter or a cache, which would make every resume look like an edit.
"""

import ast
import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_tdac.comparison.fingerprint import describe, digest

# Where methods, properties, partials, decorators and Numba keep the function that they stand for.
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords", "__wrapped__", "py_func")


def code_digests(*roots: Any) -> dict[str, str]:
    """By qualified name, for all that ``roots`` hold, inherit from or call."""
    search = _Search(list(roots))
    found: dict[str, set[str]] = defaultdict(set)
    for scope, name, store, content in search.findings:
        if name not in search.stored[store]:
            found[f"{scope}.{name}"].add(digest(content))  # Several lambdas may have one name.
    return {name: digest(sorted(parts)) for name, parts in sorted(found.items())}


def environment_digests(env: gym.Env) -> dict[str, str]:
    """Of the environment, its wrappers, and what it was registered with."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    if (spec := gym.registry.get(env.spec.id if env.spec else "")) is None:
        return code_digests(*map(type, layers))
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    arguments = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
    registered = {f"{spec.id}'s {name}": digest(value) for name, value in arguments.items() if _is_constant(value)}
    return code_digests(*map(type, layers), creator, spec.kwargs) | registered


class _Finding(NamedTuple):
    """:param store: The instruction that would make this a variable, if any code uses it on ``name``."""

    scope: str
    name: str
    store: str
    content: Any


class _Search:
    def __init__(self, waiting: list[Any]) -> None:
        self.findings: list[_Finding] = []
        self.stored: dict[str, set[str]] = defaultdict(set)
        seen: dict[int, Any] = {}  # It keeps the objects, so that no id is used twice.
        while waiting:
            if not _is_constant(value := waiting.pop()) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._visit(value)

    def _visit(self, value: Any) -> list[Any]:
        """Record ``value``, and return what it leads to."""
        if isinstance(value, dict | list | tuple):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, type):
            return self._class(value) if _is_users(value.__module__) else []
        if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, ModuleType):
            return []
        if _is_users(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return [getattr(value, name) for name in _WRAPPED if inspect.getattr_static(value, name, None) is not None]

    def _class(self, cls: type) -> list[Any]:
        methods = sorted(key for key, value in vars(cls).items() if isinstance(value, FunctionType | property))
        self.findings.append(_Finding(cls.__module__, cls.__qualname__, "", [describe(cls.__bases__), methods]))
        self._constants(f"{cls.__module__}.{cls.__qualname__}", vars(cls), "STORE_ATTR")
        return [*cls.__bases__, *vars(cls).values()]

    def _function(self, function: FunctionType) -> list[Any]:
        codes, captured = _nested(function.__code__), _captured(function)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        body = [(code.co_code, code.co_names, _literals(code, function.__doc__)) for code in codes]
        content = [body, list(filter(_is_constant, defaults))]
        self.findings.append(_Finding(function.__module__, function.__qualname__, "", content))
        self._constants(f"{function.__module__}.{function.__qualname__}", captured, "STORE_DEREF")
        names = _names_by_instruction(codes)
        for store in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
            self.stored[store] |= names[store]
        found = self._members(function.__globals__, names["LOAD_GLOBAL"] | names["LOAD_NAME"], "STORE_GLOBAL")
        found += [*defaults, *captured.values(), *map(sys.modules.get, names["IMPORT_NAME"])]
        return self._through_modules(found, names["LOAD_ATTR"] | names["LOAD_METHOD"] | names["IMPORT_FROM"])

    def _through_modules(self, found: list[Any], attributes: set[str]) -> list[Any]:
        """Add what code such as ``package.module.helper()`` takes from the user's modules among ``found``."""
        opened = set()
        for module in found:
            if isinstance(module, ModuleType) and module not in opened and _is_users(module.__name__):
                opened.add(module)
                found += self._members(vars(module), attributes, "STORE_ATTR")
        return found

    def _members(self, namespace: dict[str, Any], names: set[str], store: str) -> list[Any]:
        module, members = namespace["__name__"], {name: namespace[name] for name in names & namespace.keys()}
        self._constants(module, members, store)
        for name, value in members.items():
            if not (_is_constant(value) or callable(value) or isinstance(value, ModuleType)):
                self.findings.append(_Finding(module, name, store, _assignments(module, name)))
        return list(members.values())

    def _constants(self, scope: str, members: Mapping[str, Any], store: str) -> None:
        for name, value in members.items():
            if _is_constant(value) and not name.startswith("__"):
                self.findings.append(_Finding(scope, name, store, value))


def _captured(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _names_by_instruction(codes: list[CodeType]) -> dict[str, set[str]]:
    names = defaultdict(set)
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if isinstance(step.argval, str):
            names[step.opname].add(step.argval)
    return names


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in _nested(part))]


def _literals(code: CodeType, docstring: str | None) -> Any:
    return describe([None if part == docstring or isinstance(part, CodeType) else part for part in code.co_consts])


def _assignments(module: str, name: str) -> list[str]:
    """The text that gives a module's table or list its first value, which filling it later does not change."""
    try:
        statements = _parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return []
    targets = [(each, getattr(each, "targets", [getattr(each, "target", None)])) for each in statements]
    return [ast.unparse(each) for each, left in targets if name in [getattr(part, "id", None) for part in left]]


@functools.lru_cache(32)
def _parse(source: str) -> list[ast.stmt]:
    return [each for each in ast.parse(source).body if isinstance(each, ast.Assign | ast.AnnAssign)]


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str)


def _is_users(name: str | None) -> bool:
    """Whether the module is a script, a notebook, or a file outside Python's and the installed packages' folders."""
    if name is None or name.split(".")[0] in ("sb3_tdac", "tdac_envs"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return not _is_installed(file) if file else name.split(".")[0] not in sys.stdlib_module_names and _is_script(name)


def _is_script(name: str) -> bool:
    """Compiled parts of libraries have no file either, but they belong to a package that has."""
    package = name.split(".")[0]
    return package == name or _is_users(package)


@functools.cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
