"""A controller as one C99 file."""

import copy
import re
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.normalization import BINARY, OBSERVATION_CLIP, UNTOUCHED
from sb3_tdac.core.spaces import bounds
from sb3_tdac.core.window import action_slots
from sb3_tdac.export.controller import Controller, Input
from sb3_tdac.export.graph import Agreement, Graph, action_parts, input_table, records
from sb3_tdac.kernels import layout
from sb3_tdac.kernels.layout import CompiledNetwork, Unsupported

# `$p` and `$P` are the prefix of every name in it, so that two files fit in one program.
TEMPLATE = Path(__file__).with_name("controller.c.in")
LARGEST = 3e38  # It stands for infinity, and fits the 32 bits that a double has on some processors.
_ACTIVATIONS = {
    layout.IDENTITY: "x",
    layout.LEAKY_RELU: "x > 0 ? x : slope * x",
    layout.TANH: "tanh(x)",
    layout.SIGMOID: "1 / (1 + exp(-x))",
    layout.ELU: "x > 0 ? x : slope * (exp(x) - 1)",
    layout.SILU: "x / (1 + exp(-x))",
    layout.GELU: "x * erfc(-x / sqrt(2.0)) / 2",
}
_LAYER = ["n_in", "n_out", "offset", "has_bias", "activation", "gain", "slope", "norm_epsilon", "shift"]
_COMPONENT = ["at", "mask_at", "n_values", "is_whole", "is_single", "low", "high", "centre", "radius"]
_COMPONENT += ["unit", "dead", "rest"]


def as_c(controller: Controller, path: Path) -> bytes:
    tables = _tables(controller)
    graph = Graph(controller)
    Agreement(controller, graph).check(graph.run)  # The tests hold the C code itself to `predict`.
    parts = controller.parts
    layers = tables["layers"]
    name = _identifier(path.stem)
    text = Template(TEMPLATE.read_text("ascii")).substitute(
        {key: _initialiser(array) for key, array in tables.items()},
        p=name,
        P=name.upper(),
        file=_comment(path.name),
        about="\n".join(f" * {_comment(line)}".rstrip() for line in _about(controller)),
        real="float" if tables["weights"].dtype == np.float32 else "double",
        activations="\n".join(f"    case {at}: return {_ACTIVATIONS[at]};" for at in np.unique(layers["activation"])),
        n_observations=len(tables["readings"]),
        n_actions=parts.head.n_components,
        n_flags=parts.head.n_flags,
        needs_mask=int(controller.has_masks),
        hold=controller.hold,
        history=graph.n_past,
        n_frame=len(tables["amounts"]),
        n_slots=len(tables["slots"]),
        n_inputs=len(tables["inputs"]),
        n_layers=len(layers),
        widest=max(*layers["n_in"], *layers["n_out"]),
        gate_at=graph.components["gate_at"][0],
        untouched=UNTOUCHED,
        binary=BINARY,
        clip=OBSERVATION_CLIP,
        largest=LARGEST,
    )
    return text.encode("ascii")


def _identifier(stem: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    if not name[:1].isalpha():
        name = f"controller_{name}".strip("_")
    if not stem.isascii():  # Names in another script would all become alike.
        name += f"_{zlib.crc32(ascii(stem).encode()):08x}"
    return name


def _comment(text: str) -> str:
    """Without a star no comment can end or begin, and without a question mark there is no trigraph."""
    return re.sub(r"[^ -~]|[*?]", lambda found: f"<U+{ord(found[0]):04X}>", text)


def _about(controller: Controller) -> Iterator[str]:
    yield "The observation, with each part row by row:"
    yield from _listing("observation", [(part.key, part.space, part.shape) for part in controller.inputs])
    yield "The action, in the task's own units:"
    actions = action_parts(controller.parts.action_space)
    yield from _listing("action", [(key, part, part.shape) for key, part in actions.items()])
    if names := controller.names:
        yield "In the table's own words. A column's label is 1 where the row has it, and otherwise 0:"
        for array in "observation", "action":
            yield from (f"    {array}[{at}]: {name}" for at, name in enumerate(names.get(array, [])))
        yield from (f"    action[0] == {at} stands for {label!r}" for at, label in enumerate(names.get("labels", [])))
    if not all(part.has_range for part in controller.inputs):
        yield ""
        yield "This model has not recorded the range of its readings, so none is ever reported as outside."


def _listing(array: str, parts: list[tuple[Any, spaces.Space, Any]]) -> Iterator[str]:
    at = 0
    for key, space, shape in parts:
        low, high = bounds(space)
        what = "amount" if isinstance(space, spaces.Box) else "label"
        places = f"{array}[{at}]"
        words = [f"one {what}"]
        if len(low) > 1:
            places = f"{places} to [{at + len(low) - 1}]"
            words = [f"{what}s of shape {shape}"]
        if key is not None:
            words.insert(0, repr(key))
        if array == "action" or what == "label":
            words.append(f"from {low.min():g} to {high.max():g}")
        yield f"    {places}: {', '.join(words)}"
        at += len(low)


def _initialiser(array: np.ndarray) -> str:
    if array.dtype.names:
        return ",\n".join(f"    {{{', '.join(map(_number, record))}}}" for record in array.tolist())
    words = [f"{x:.8e}f" for x in array.tolist()] if array.dtype == np.float32 else map(_number, array.tolist())
    return textwrap.fill(", ".join(words), 116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def _number(value: float) -> str:
    return repr(min(max(value, -LARGEST), LARGEST))


def _tables(controller: Controller) -> dict[str, ndarray]:
    """The file's arrays. Records become structs, and the template says what their fields mean."""
    parts = controller.parts
    try:
        network = CompiledNetwork(copy.deepcopy(parts.actor).cpu().requires_grad_(), 1)
    except Unsupported as obstacle:
        raise ValueError(
            f"A C file holds only plain layers, and {obstacle.reason}, so no file was written. Export to ONNX, or "
            "let an MlpPolicy with the usual layers imitate this model."
        ) from None
    if not np.isfinite(network.weights).all():
        raise ValueError("The actor's weights are not finite, so no file was written. Load an earlier checkpoint.")
    inputs = controller.inputs
    columns = np.split(parts.reader.columns(), np.cumsum([len(part.low) for part in inputs]))
    return {
        "readings": np.concatenate([_readings(controller, *pair) for pair in zip(inputs, columns, strict=False)]),
        "low": np.concatenate([part.as_given(part.low).ravel() for part in inputs]),
        "high": np.concatenate([part.as_given(part.high).ravel() for part in inputs]),
        "amounts": parts.window.layout.amounts if parts.window else np.zeros(parts.reader.size),
        "slots": action_slots(parts.action_space),
        "inputs": input_table(controller),
        "layers": network.layers[_LAYER],
        "weights": network.weights,
        "components": parts.head.components(parts.action_space)[_COMPONENT],
    }


def _readings(controller: Controller, part: Input, columns: ndarray) -> ndarray:
    low, high = bounds(part.space)
    is_box = isinstance(part.space, spaces.Box)
    shift, scale, clip = controller.statistics.get(part.key, (0.0, columns["divisor"], 0.0))
    table = records(
        place=columns["offset"],
        n_values=0 if is_box else (high - low + 1).astype(np.int64),
        is_one_hot=columns["is_category"],
        is_single=columns["is_single"],
        first=0.0 if is_box else low,
        shift=np.ravel(shift),
        scale=np.ravel(scale),
        clip=clip,
        margin=part.margin,
    )
    return part.as_given(table).ravel()
