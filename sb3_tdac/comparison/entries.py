"""What is compared: algorithms and heuristics with their settings, from Python or from a TOML file."""

import os
import pkgutil
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import LinearSchedule

from sb3_tdac import stac, tdc
from sb3_tdac.core.errors import warn

ALGORITHMS = {
    name.lower(): value
    for package in (stable_baselines3, sb3_contrib, stac, tdc)
    for name, value in vars(package).items()
    if isinstance(value, type) and issubclass(value, BaseAlgorithm) and value is not tdc.PolicyEvaluation
}
_TORCH_NAMES = {
    "activation_fn": torch.nn,
    "output_activation_fn": torch.nn,
    "optimizer_class": torch.optim,
    "dtype": torch,
}
_NUMBER = r"[+-]?(\d[\d_]*\.?\d*|\.\d+|inf)([eE][+-]?\d+)?"
_TUPLES = ("train_freq", "betas", "etas", "step_sizes")  # SB3's, and those of torch's optimisers


@dataclass(frozen=True)
class Entry:
    """:param algo: An algorithm's class, or a function from one observation to one action."""

    name: str
    algo: Any
    settings: dict[str, Any]


def read_settings(path: str | os.PathLike) -> dict[str, Any]:
    try:
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, so it cannot be read as TOML. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}. Write lines like n_steps = 64 under [ppo].") from error
    if not settings:
        raise ValueError(f"{path} holds no settings, so it would change nothing. Fill it in, or leave it out.")
    return settings


def make_entries(algos: Sequence[Any] | Mapping[str, Any] | None, settings: Mapping[str, Any]) -> list[Entry]:
    for name, table in settings.items():
        if not isinstance(table, Mapping):
            raise ValueError(f"The setting {name!r} belongs to no algorithm. Put it under a heading such as [ppo].")
    if algos is None:
        algos = list(settings) or ["stac", "ppo", "a2c"]
    if isinstance(algos, str):
        algos = [algos]
    if isinstance(algos, Mapping):
        named = list(algos.items())
    else:
        named = [(algo if isinstance(algo, str) else getattr(algo, "__name__", "heuristic"), algo) for algo in algos]
    names = [name.casefold() for name, _ in named]
    tables = {name.casefold(): table for name, table in settings.items()}
    if not names or len(set(names)) < len(names) or len(tables) < len(settings):
        raise ValueError(f"The algorithms {[name for name, _ in named]} need names that differ in more than case.")
    for name in settings:
        if name.casefold() not in names:
            warn(f"The settings for {name!r} are not used, since it is not among the algorithms.", "unused_settings")
    return [_entry(name, algo, tables.get(name.casefold(), {})) for name, algo in named]


def _entry(name: str, algo: Any, table: Mapping[str, Any]) -> Entry:
    settings = dict(table)
    if isinstance(algo, Mapping):
        settings |= algo
        algo = name
    algo = settings.pop("algo", algo)
    if isinstance(algo, str):
        algo = _find(algo)
    if not callable(algo):
        raise ValueError(f"{name!r} is a {type(algo).__name__}. Give an algorithm's name or class, or a function.")
    if settings and not isinstance(algo, type):
        raise ValueError(f"{name!r} is a heuristic, so the settings {list(settings)} would be ignored. Remove them.")
    for key in settings.keys() & {"env", "seed", "tensorboard_log"}:
        raise ValueError(f"{name!r} sets {key}, which the comparison chooses for every run. Remove it.")
    return Entry(name, algo, {key: _interpret(key, value) for key, value in settings.items()})


def _find(name: str) -> Any:
    if (known := ALGORITHMS.get(name.lower().replace("-", "").replace("_", ""))) is not None:
        return known
    try:
        if ":" in name:
            return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name!r} cannot be imported ({error}). Write it as module:name.") from error
    raise ValueError(
        f"{name!r} is not a known algorithm. Use one of {', '.join(ALGORITHMS)}, or module:name; "
        'a variant names its algorithm in its settings, as in algo = "ppo".'
    )


def _interpret(key: str, value: Any) -> Any:
    """TOML has lists for tuples, and text for classes and functions: ``"Tanh"``, or ``"lin_0.001"`` for a decay."""
    if key in ("policy_kwargs", "optimizer_kwargs") and isinstance(value, Mapping):
        return {name: _interpret(name, part) for name, part in value.items()}
    if key in _TUPLES and isinstance(value, list):
        return tuple(value)
    if not isinstance(value, str):
        return value
    if module := _TORCH_NAMES.get(key):
        if found := getattr(module, value.rpartition(".")[2], None):
            return found
        raise ValueError(f"{key} is {value!r}, which is not in {module.__name__}. Check its spelling.")
    if re.fullmatch(f"lin_{_NUMBER}", value):
        return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if re.fullmatch(f"true|false|{_NUMBER}", value.strip().lower()):  # "false" would count as true.
        raise ValueError(f"{key} is the text {value!r}, not a number or a switch. Write {key} = {value.lower()}.")
    return value
