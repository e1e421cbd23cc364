"""A controller as an ONNX model."""

import gc
import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from sb3_tdac.core.errors import check_count
from sb3_tdac.export.controller import Controller
from sb3_tdac.export.graph import Agreement, Graph, PlainGraph, action_parts
from tdac_envs.stdlib import ignoring_warnings

OLDEST_OPSET, NEWEST_OPSET = 13, 21
USUAL_OPSET = 18  # It is also the oldest that torch's newer exporter writes.
# The name of the node at which bad input fails. Runtimes print it.
REFUSAL = "bad input: a NaN, an infinity, a category outside its space, or a mask that allows nothing"


def as_onnx(controller: Controller, opset: int | None, plain: bool) -> bytes:
    opset = USUAL_OPSET if opset is None else check_count("opset", opset, OLDEST_OPSET)
    if opset > NEWEST_OPSET:
        raise ValueError(f"opset is {opset}, and the newest is {NEWEST_OPSET}. Use that: newer runtimes open it too.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(f"Exporting needs {error.name}. Install sb3-tdac's extra 'onnx'.") from error
    graph = PlainGraph(controller) if plain else Graph(controller)
    agreement = Agreement(controller, graph)
    inputs, outputs = _names(controller, graph)
    model = _named(_trace(graph, agreement.draw()[2], len(outputs), opset), inputs, outputs)
    metadata = {"action_repeat": controller.hold, "history": graph.n_past, "input_ranges": _ranges(controller, inputs)}
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    agreement.check(lambda arrays: session.run(None, dict(zip(inputs, arrays, strict=True))))
    return content


def _names(controller: Controller, graph: Graph) -> tuple[list[str], list[str]]:
    """Of the inputs and of the outputs. Where two would be alike, the later gets an underscore."""
    inputs = ["observations" if part.key in (None, "") else str(part.key) for part in controller.inputs]
    outputs = ["actions" if key is None else f"actions.{key}" for key in action_parts(controller.parts.action_space)]
    if controller.has_masks:
        inputs.append("action_masks")
    if graph.n_past:
        inputs.append("history")
        outputs.append("next_history")
    names: list[str] = []
    for name in inputs + outputs:
        while name in names:
            name += "_"
        names.append(name)
    return names[: len(inputs)], names[len(inputs) :]


def _ranges(controller: Controller, names: list[str]) -> dict[str, Any]:
    return {
        name: {end: part.as_given(getattr(part, end))[0].tolist() for end in ("low", "high")}
        for name, part in zip(names, controller.inputs, strict=False)
        if part.has_range and (part.is_amount or not isinstance(part.space, spaces.Box))
    }


def _trace(graph: Graph, examples: list[np.ndarray], n_outputs: int, opset: int) -> Any:
    import onnx

    inputs = [f"input_{i}" for i in range(len(examples))]
    outputs = [f"output_{i}" for i in range(n_outputs)]
    arguments = graph, (list(map(torch.from_numpy, examples)),)
    options: dict[str, Any] = {"input_names": inputs, "output_names": outputs, "opset_version": opset}
    # It would list torchvision's operators as missing, and no policy has those.
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_not_about_torchvision)
    # The warnings are about the exporter's insides. The file itself is checked.
    with ignoring_warnings(), torch.no_grad(), _without_collecting():
        if opset >= USUAL_OPSET:
            shapes = ([{0: "batch"} for _ in examples],)
            program = torch.onnx.export(*arguments, dynamic_shapes=shapes, dynamo=True, verbose=False, **options)
            model = program.model_proto  # type: ignore[union-attr]
        else:
            axes = {name: {0: "batch"} for name in inputs + outputs}
            file = io.BytesIO()
            torch.onnx.export(*arguments, file, dynamic_axes=axes, dynamo=False, **options)  # type: ignore[arg-type]
            model = onnx.load_from_string(file.getvalue())
    if (found := {one.domain: one.version for one in model.opset_import}.get("")) != opset:
        raise ValueError(f"Torch cannot write this network in opset {opset}, so no file was written. Use {found}.")
    # A runtime refuses a newer layout than it knows, whatever the operators are.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    for item in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del item.metadata_props[:]  # stack traces, with this machine's paths
    last_nodes = [node for node in model.graph.node if node.output[0] in outputs and node.op_type == "Gather"]
    for index, node in enumerate(last_nodes):
        node.name = REFUSAL + " " * index
    return model


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Torch 2.8's exporter fails if the garbage collector takes one of the constants that it has traced."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _named(model: Any, inputs: list[str], outputs: list[str]) -> Any:
    """The exporter's own names get a prefix that none of the user's has, so that no two can be alike."""
    import onnx

    prefix = "_"
    while any(name.startswith(prefix) for name in inputs + outputs):
        prefix += "_"
    model = onnx.compose.add_prefix(model, prefix, rename_nodes=False, rename_functions=False)
    graph = model.graph
    for value, name in zip(graph.input, inputs, strict=True):
        graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(graph.output, outputs, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return model


def _is_not_about_torchvision(record: logging.LogRecord) -> bool:
    return "torchvision" not in record.getMessage()
