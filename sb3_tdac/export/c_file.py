"""A controller as one C99 file."""

import math
import re
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.normalization import BINARY, OBSERVATION_CLIP, UNTOUCHED
from sb3_tdac.core.spaces import bounds
from sb3_tdac.export.c_source import SOURCE
from sb3_tdac.export.c_tables import ACTIVATIONS, Rehearsal, Tables
from sb3_tdac.export.controller import Controller
from sb3_tdac.export.trial import Trial

LARGEST = 3e38  # It stands for infinity, and fits the 32 bits that a double has on some processors.


def as_c(controller: Controller, path: Path) -> bytes:
    tables, parts, name = Tables.of(controller), controller.parts, _identifier(path.stem)
    Trial(controller, holds=True).check(Rehearsal(tables, controller.hold).step)
    numbers = {
        "n_observations": len(tables.readings),
        "n_actions": parts.head.n_components,
        "n_flags": parts.head.n_flags,
        "needs_mask": int(controller.has_masks),
        "hold": controller.hold,
        "history": parts.window.length if parts.window else 0,
        "n_frame": len(tables.amounts),
        "n_slots": len(tables.slots),
        "n_inputs": len(tables.inputs),
        "n_layers": len(tables.layers),
        "widest": max(tables.layers["n_in"].max(), tables.layers["n_out"].max()),
        "gate_at": tables.gate_at,
        "untouched": UNTOUCHED,
        "binary": BINARY,
        "clip": OBSERVATION_CLIP,
        "largest": LARGEST,
    }
    arrays = tables._asdict() | dict(zip(("low", "high"), tables.ranges, strict=True))
    used = sorted(set(tables.layers["activation"].tolist()))
    text = Template(SOURCE).substitute(
        numbers | {key: _initialiser(array) for key, array in arrays.items() if key not in ("ranges", "gate_at")},
        p=name,
        P=name.upper(),
        file=_comment(path.name),
        about="\n".join(f" * {_comment(line)}".rstrip() for line in _about(controller)),
        real="float" if tables.weights.dtype == np.float32 else "double",
        activations="\n".join(f"    case {code}: return {ACTIVATIONS[code][0]};" for code in used),
    )
    return text.encode("ascii")


def _identifier(stem: str) -> str:
    """Names in another script would all become alike, so they get a checksum."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    name = name if name[:1].isalpha() else f"controller_{name}".strip("_")
    return name if stem.isascii() else f"{name}_{zlib.crc32(ascii(stem).encode()):08x}"


def _comment(text: str) -> str:
    """Without a star no comment can end or begin, and without a question mark there is no trigraph."""
    return re.sub(r"[^ -~]|[*?]", lambda found: f"<U+{ord(found[0]):04X}>", text)


def _about(controller: Controller) -> Iterator[str]:
    yield "The observation, with each part row by row:"
    yield from _listing("observation", [(part.key, part.space, part.shape) for part in controller.inputs])
    space = controller.parts.action_space
    keyed: Iterable[Any] = enumerate(space) if isinstance(space, spaces.Tuple) else [(None, space)]
    keyed = space.items() if isinstance(space, spaces.Dict) else keyed
    yield "The action, in the task's own units:"
    yield from _listing("action", [(key, part, part.shape) for key, part in keyed])
    if not all(part.has_range for part in controller.inputs):
        yield ""
        yield "This model has not recorded the range of its readings, so none is ever reported as outside."


def _listing(array: str, parts: list[tuple[Any, spaces.Space, Any]]) -> Iterator[str]:
    at = 0
    for key, space, shape in parts:
        size, (low, high) = math.prod(shape), bounds(space)
        places = f"{array}[{at}]" + f" to [{at + size - 1}]" * (size > 1)
        what = "amount" if isinstance(space, spaces.Box) else "label"
        what = f"{what}s of shape {shape}" if size > 1 else f"one {what}"
        limits = f", from {low.min():g} to {high.max():g}" * (array == "action" or not isinstance(space, spaces.Box))
        yield f"    {places}: {'' if key is None else f'{key!r}, '}{what}{limits}"
        at += size


def _initialiser(array: np.ndarray) -> str:
    if array.dtype.names:
        return ",\n".join(f"    {{{', '.join(map(_number, record))}}}" for record in array.tolist())
    if not np.isfinite(array).all() and array.dtype == np.float32:
        raise ValueError("The actor's weights are not finite, so no file was written. Load an earlier checkpoint.")
    words = [f"{x:.8e}f" for x in array.tolist()] if array.dtype == np.float32 else map(_number, array.tolist())
    return textwrap.fill(", ".join(words), 116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def _number(value: float) -> str:
    return repr(min(max(value, -LARGEST), LARGEST))
