"""A policy as a file that needs no Python, from raw observations to deterministic actions."""

import os
from pathlib import Path

from sb3_tdac.core.files import atomic_write
from sb3_tdac.export.c_file import as_c
from sb3_tdac.export.controller import Controller
from sb3_tdac.export.onnx_file import as_onnx


def write(controller: Controller, path: str | os.PathLike, opset: int | None) -> None:
    """Nothing is written unless it acts as ``predict`` does."""
    path = Path(path)
    if path.suffix.lower() in (".h", ".cc", ".cpp", ".cxx", ".hpp"):
        raise ValueError(f"{path.name} would hold ONNX, since only a name that ends in .c gives C. Use that ending.")
    if (is_c := path.suffix.lower() == ".c") and opset is not None:
        raise ValueError(f"opset belongs to ONNX, so it would have no effect on {path.name}. Leave it out.")
    content = as_c(controller, path) if is_c else as_onnx(controller, opset)
    with atomic_write(path) as file:
        file.write(content)
