"""Bringing the models of earlier releases up to the present format. ``tests/fixtures/`` has a file for each case."""

import base64
import io
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# The arguments that each format added, with the values that older files behaved as if they had.
_ADDED_TO_STAC: dict[int, dict[str, Any]] = {
    2: {"idle_reward": 0.0, "action_repeat": 1, "_width": 64},
    3: {"per": "step", "limits": None, "_first_radius": None, "_has_gate": False, "history": 0},
}
_ADDED_TO_TDC: dict[int, dict[str, Any]] = {}
_DROPPED = ("_reward_sum", "_reward_count", "_reported_obstacle")


def attributes(data: dict[str, Any], algorithm: str, version: int) -> dict[str, Any]:
    data = {name: value for name, value in data.items() if name not in _DROPPED}
    for since, added in (_ADDED_TO_STAC if algorithm == "STAC" else _ADDED_TO_TDC).items():
        if version < since:
            data |= added
    return data


def unpickle(entries: dict[str, Any]) -> dict[str, Any]:
    """
    The attributes that SB3 could not read by itself: paths of another operating system, and a user's functions that
    hold objects of ours, such as a model. One that cannot be read here either is left for SB3 to report.
    """
    found = {}
    for name, entry in entries.items():
        if isinstance(entry, dict) and ":serialized:" in entry:
            content = base64.b64decode(entry[":serialized:"])
            if any(word in content for word in (b"sb3_tdac.", b"tdac_envs.", b"pathlib")):
                with suppress(RuntimeError, TypeError, AttributeError):
                    found[name] = _Unpickler(io.BytesIO(content)).load()
    return found


class _Unpickler(pickle.Unpickler):
    """A pickle names each class by its module, and our modules have moved. So ours are found by their names alone."""

    def find_class(self, module: str, name: str) -> Any:
        if name in ("PosixPath", "WindowsPath"):
            return Path
        package = module.partition(".")[0]
        if package not in ("sb3_tdac", "tdac_envs"):
            return super().find_class(module, name)
        folder = module.rpartition(".")[0]
        ours = [one for one in list(sys.modules) if one.partition(".")[0] == package]
        for candidate in sorted(ours, key=lambda one: (one != module, not one.startswith(folder))):
            if hasattr(sys.modules[candidate], name):
                return getattr(sys.modules[candidate], name)
        return super().find_class(module, name)
