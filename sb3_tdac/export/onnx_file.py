"""A controller as an ONNX model."""

import io
import json
import logging
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from sb3_tdac.core.errors import check_count
from sb3_tdac.export.controller import Controller
from sb3_tdac.export.graph import Graph
from sb3_tdac.export.trial import Trial

OLDEST_OPSET, NEWEST_OPSET = 13, 21
USUAL_OPSET = 18  # It is also the oldest that torch's newer exporter writes.
# ONNX has no way to raise an error, so bad input makes the last node read out of range. Runtimes print the node's name.
REFUSAL = "bad input: a NaN, an infinity, a category outside its space, or a mask that allows nothing"


def as_onnx(controller: Controller, opset: int | None) -> bytes:
    opset = USUAL_OPSET if opset is None else check_count("opset", opset, OLDEST_OPSET)
    if opset > NEWEST_OPSET:
        raise ValueError(f"opset is {opset}, and the newest is {NEWEST_OPSET}. Use that: newer runtimes open it too.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(f"Exporting needs {error.name}. Install sb3-tdac's extra 'onnx'.") from error
    graph = Graph(controller)
    trial = Trial(controller, holds=graph.window is not None)
    (inputs, outputs), history = _names(graph), [np.zeros((trial.n_runs, sum(graph.history_sizes)))]

    def arrays(observations: list[np.ndarray], masks: np.ndarray | None) -> list[np.ndarray]:
        return [*observations, *([] if masks is None else [masks]), *(history if graph.window else [])]

    model = _named(_trace(graph, arrays(*trial.draw()), len(outputs), opset), inputs, outputs)
    for key, value in _metadata(controller, inputs).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def step(observations: list[np.ndarray], masks: np.ndarray | None, done: np.ndarray) -> np.ndarray:
        if graph.window:
            history[0][:, : done.shape[1]] = done
        found = session.run(None, dict(zip(inputs, arrays(observations, masks), strict=True)))
        history[:] = [found.pop()] if graph.window else []
        return np.hstack([part.reshape(trial.n_runs, -1) for part in found])

    trial.check(step)
    return content


def _names(graph: Graph) -> tuple[list[str], list[str]]:
    """Of the inputs and of the outputs. Where two would be alike, the later gets an underscore."""
    space, remembers = graph.layout.space, graph.window is not None
    keys = list(space) if isinstance(space, spaces.Dict) else range(len(graph.layout.parts))
    inputs = ["observations" if part.key in (None, "") else str(part.key) for part in graph.inputs]
    inputs += ["action_masks"] * graph.has_masks + ["history"] * remembers
    outputs = [f"actions.{key}" for key in keys] if graph.layout.is_composite else ["actions"]
    names: list[str] = []
    for name in inputs + outputs + ["next_history"] * remembers:
        while name in names:
            name += "_"
        names.append(name)
    return names[: len(inputs)], names[len(inputs) :]


def _metadata(controller: Controller, names: list[str]) -> dict[str, Any]:
    window, ranges = controller.parts.window, {}
    for name, part in zip(names, controller.inputs, strict=False):
        if part.has_range and (part.is_amount or not isinstance(part.space, spaces.Box)):
            ranges[name] = {end: part.as_given(getattr(part, end))[0].tolist() for end in ("low", "high")}
    return {"action_repeat": controller.hold, "history": window.length if window else 0, "input_ranges": ranges}


def _trace(graph: Graph, examples: list[np.ndarray], n_outputs: int, opset: int) -> Any:
    import onnx

    inputs, outputs = [f"input_{i}" for i in range(len(examples))], [f"output_{i}" for i in range(n_outputs)]
    arguments = graph, (list(map(torch.from_numpy, examples)),)
    options: dict[str, Any] = {"input_names": inputs, "output_names": outputs, "opset_version": opset}
    # It would list torchvision's operators as missing, and no policy has those.
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_not_about_torchvision)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # They are about the exporter's insides. The file itself is checked.
        if opset >= USUAL_OPSET:
            shapes = ([{0: "batch"} for _ in examples],)
            program = torch.onnx.export(*arguments, dynamic_shapes=shapes, dynamo=True, verbose=False, **options)
            model = program.model_proto  # type: ignore[union-attr]
        else:
            axes, file = {name: {0: "batch"} for name in inputs + outputs}, io.BytesIO()
            torch.onnx.export(*arguments, file, dynamic_axes=axes, dynamo=False, **options)  # type: ignore[arg-type]
            model = onnx.load_from_string(file.getvalue())
    if (found := {one.domain: one.version for one in model.opset_import}.get("")) != opset:
        raise ValueError(f"Torch cannot write this network in opset {opset}, so no file was written. Use {found}.")
    # A runtime refuses a newer layout than it knows, whatever the operators are.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    for item in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del item.metadata_props[:]  # stack traces, with this machine's paths
    for index, node in enumerate(node for node in model.graph.node if node.output[0] in outputs):
        node.name = REFUSAL + " " * index
    return model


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
