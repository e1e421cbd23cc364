"""A policy as a file that needs no Python, from raw observations to deterministic actions."""

import os
from pathlib import Path

from sb3_tdac.core.errors import check_flag
from sb3_tdac.core.files import atomic_write
from sb3_tdac.export.c_file import as_c
from sb3_tdac.export.controller import Controller
from sb3_tdac.export.onnx_file import as_onnx


def write(controller: Controller, path: str | os.PathLike, opset: int | None, plain: bool = False) -> None:
    """Nothing is written unless it acts as ``predict`` does."""
    path = Path(path)
    if path.suffix.lower() in (".h", ".cc", ".cpp", ".cxx", ".hpp"):
        raise ValueError(f"{path.name} would hold ONNX, since only a name that ends in .c gives C. Use that ending.")
    if path.suffix.lower() != ".c":
        content = as_onnx(controller, opset, check_flag("plain", plain))
    elif opset is not None or plain:
        option = "plain" if plain else "opset"
        raise ValueError(f"{option} belongs to ONNX, so it would have no effect on {path.name}. Leave it out.")
    else:
        content = as_c(controller, path)
    with atomic_write(path) as file:
        file.write(content)
