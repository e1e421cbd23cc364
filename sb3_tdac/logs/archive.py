"""A log's ``.npz`` file: a JSON header and numbered arrays, with no pickles."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sb3_tdac.core.files import atomic_write, check_format

# 2 added a table's labels. 3 adds masks, infos, clusters, the episodes' boundaries and the types of a table's columns.
FORMAT_VERSION = 3


def named_arrays(columns: dict[str, Any]) -> dict[str, np.ndarray]:
    """Every array by name. Those of a dict are named ``field/key``."""
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        arrays |= (
            {f"{name}/{key}": part for key, part in column.items()} if isinstance(column, dict) else {name: column}
        )
    return arrays


def write_archive(path: str | os.PathLike, header: dict[str, Any], columns: dict[str, Any]) -> None:
    arrays = named_arrays(columns)
    text = json.dumps({"format_version": FORMAT_VERSION, "arrays": list(arrays), **header})
    # Members are numbered because a Dict's keys may hold anything.
    members: dict[str, Any] = {f"array_{index}": array for index, array in enumerate(arrays.values())}
    with atomic_write(path if os.fspath(path).endswith(".npz") else f"{os.fspath(path)}.npz") as file:
        np.savez(file, header=text, allow_pickle=False, **members)


def read_archive(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the columns, with the names that the present format gives them."""
    path = Path(path) if Path(path).is_file() or os.fspath(path).endswith(".npz") else Path(f"{path}.npz")
    columns: dict[str, Any] = {}
    with path.open("rb") as file:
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
