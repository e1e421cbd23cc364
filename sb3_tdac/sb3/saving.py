"""Writing and reading models: SB3's zip, with a header of our own. Writing is atomic, and reading changes nothing."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

from sb3_tdac.core.files import atomic_write, check_format
from sb3_tdac.sb3 import migrations
from tdac_envs.stdlib import signature

FORMAT_VERSION = 4
_HEADER = "sb3_tdac"

File = str | Path | io.BufferedIOBase


def write(path: File, algorithm: str, data: dict[str, Any], parameters: dict[str, Any]) -> None:
    data = data | {_HEADER: {"format_version": FORMAT_VERSION, "algorithm": algorithm, "attributes": list(data)}}
    if not isinstance(path, str | os.PathLike):
        save_to_zip_file(path, data, parameters)
        return
    if not Path(path).suffix or Path(path).is_dir():
        path = f"{path}.zip"
    with atomic_write(path) as file:
        save_to_zip_file(file, data, parameters)


def read(
    path: File, algorithm: str, changes: dict[str, Any], fixed: Collection[str], print_system_info: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """
    The saved attributes, in the present format, and the tensors.

    :param changes: Attributes to use in place of the saved ones, which are then not unpickled.
    :param fixed: The names of those that may not change.
    """
    if isinstance(path, str | os.PathLike) and not Path(path).is_file() and Path(f"{path}.zip").is_file():
        path = f"{path}.zip"
    entries = _checked_entries(path, algorithm)
    version, names = entries[_HEADER]["format_version"], entries[_HEADER]["attributes"]
    if "lr_schedule" in changes:
        changes = {"learning_rate": changes["lr_schedule"], **changes}
    free = {name: value for name, value in changes.items() if name not in fixed}
    objects = free
    if version < FORMAT_VERSION:
        objects = migrations.unpickle({name: entries[name] for name in entries.keys() - free}) | free
    data, parameters, _ = load_from_zip_file(path, True, objects, "cpu", print_system_info=print_system_info)
    assert data is not None
    if lost := sorted(set(names) - set(data)):
        raise ValueError(
            f"The saved {lost[0]} could not be restored, so the model would not be the one that was saved. "
            f"Make its code importable, or pass custom_objects={{{lost[0]!r}: ...}}."
        )
    del data[_HEADER]
    data = migrations.attributes(data, algorithm, version)
    for name in changes.keys() & data.keys():
        if name in fixed:
            check_unchanged(name, data[name], changes[name])
        else:
            data[name] = changes[name]
    return data, parameters


def check_unchanged(name: str, old: Any, new: Any) -> None:
    if new != old:
        raise ValueError(
            f"{name} is {old!r}, and the weights were made for that, so it cannot become {new!r}. "
            "Leave it as it is, or build a new model."
        )


def check_keywords(kind: type, keywords: Collection[str]) -> None:
    """SB3's ``load`` would take a misspelt argument for a new attribute."""
    bases = [base for base in kind.__mro__ if issubclass(base, BaseAlgorithm) and base is not BaseAlgorithm]
    parameters = [one for base in bases for one in signature(base.__init__).parameters.values()]
    names = {one.name for one in parameters if one.kind != one.VAR_KEYWORD}
    names -= {"self", "policy", "env", "_init_setup_model"}
    if unknown := sorted(set(keywords) - names):
        raise TypeError(f"{kind.__name__}.load got {unknown[0]!r}, which is not one of {', '.join(sorted(names))}.")


def _checked_entries(path: File, algorithm: str) -> dict[str, Any]:
    """Check the file before anything in it is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            entries = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, EOFError, zlib.error, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is cut off, damaged or not a saved model, so it cannot be loaded. Use an earlier checkpoint."
        ) from error
    if _HEADER not in entries:
        raise ValueError(
            f"{path} was saved by another algorithm, not {algorithm}. Load it with the class that saved it."
        )
    check_format(path, entries[_HEADER]["format_version"], FORMAT_VERSION)
    if (name := entries[_HEADER]["algorithm"]) != algorithm:
        raise ValueError(f"{path} holds a {name} model, not {algorithm}. Load it with {name}.load.")
    return entries
