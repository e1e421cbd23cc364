"""A log's ``.npz`` file: a JSON header and numbered arrays, with no pickles."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.files import atomic_write, check_format

# 2 added a table's labels. 3 adds masks, infos, clusters, the episodes' boundaries and the types of a table's columns.
FORMAT_VERSION = 3
_SPACE_FIELDS = {
    "Box": ("low", "high", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}


def named_arrays(columns: dict[str, Any]) -> dict[str, np.ndarray]:
    """Every array by name. Those of a dict are named ``field/key``."""
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if isinstance(column, dict):
            arrays |= {f"{name}/{key}": part for key, part in column.items()}
        else:
            arrays[name] = column
    return arrays


def _with_suffix(path: str | os.PathLike) -> str:
    return os.fspath(path).removesuffix(".npz") + ".npz"


def write_archive(path: str | os.PathLike, header: dict[str, Any], columns: dict[str, Any]) -> None:
    arrays = named_arrays(columns)
    text = json.dumps({"format_version": FORMAT_VERSION, "arrays": list(arrays), **header})
    # Members are numbered because a Dict's keys may hold anything.
    members: dict[str, Any] = {f"array_{index}": array for index, array in enumerate(arrays.values())}
    with atomic_write(_with_suffix(path)) as file:
        np.savez(file, header=text, allow_pickle=False, **members)


def read_archive(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the columns, with the names that the present format gives them."""
    if not os.path.isfile(path):
        path = _with_suffix(path)
    columns: dict[str, Any] = {}
    with open(path, "rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            header = json.loads(str(archive["header"]))
            version = header["format_version"]
            for index, name in enumerate(header["arrays"] if version <= FORMAT_VERSION else ()):
                field, slash, key = name.partition("/")
                array = archive[f"array_{index}"]
                columns[field] = {**columns.get(field, {}), key: array} if slash else array
        except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError) as error:
            raise ValueError(
                f"{path} is cut off, damaged or not written by Transitions.save, so it cannot be loaded. "
                "Pass arrays of your own to Transitions(...) or Transitions.from_d4rl."
            ) from error
    check_format(path, version, FORMAT_VERSION)
    if marks := columns.pop("marks", None):
        columns |= {"weights": marks["weights"], "episode_starts": marks["starts"]}
    return header, columns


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
