"""The numbers in a C file, and what its code does with them, in NumPy. ``c_source.py`` has the same steps in C."""

import copy
from typing import Any, NamedTuple

import numpy as np
import scipy
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.normalization import BINARY, FLOOR, OBSERVATION_CLIP, OBSERVATIONS, UNTOUCHED
from sb3_tdac.core.spaces import bounds
from sb3_tdac.core.window import action_slots
from sb3_tdac.export.controller import Controller, Input
from sb3_tdac.kernels import layout
from sb3_tdac.kernels.layout import CompiledNetwork, Unsupported

# Each activation in C and in NumPy, of `x` and the layer's `slope`.
ACTIVATIONS: dict[int, tuple[str, Any]] = {
    layout.IDENTITY: ("x", lambda x, slope: x),
    layout.LEAKY_RELU: ("x > 0 ? x : slope * x", lambda x, slope: np.where(x > 0, x, slope * x)),
    layout.TANH: ("tanh(x)", lambda x, slope: np.tanh(x)),
    layout.SIGMOID: ("1 / (1 + exp(-x))", lambda x, slope: scipy.special.expit(x)),
    layout.ELU: ("x > 0 ? x : slope * (exp(x) - 1)", lambda x, slope: np.where(x > 0, x, slope * np.expm1(x))),
    layout.SILU: ("x / (1 + exp(-x))", lambda x, slope: x * scipy.special.expit(x)),
    layout.GELU: ("x * erfc(-x / sqrt(2.0)) / 2", lambda x, slope: x * scipy.special.ndtr(x)),
}
_LAYER = ["n_in", "n_out", "offset", "has_bias", "activation", "gain", "slope", "norm_epsilon", "shift"]
_COMPONENT = ["at", "mask_at", "n_values", "is_whole", "is_single", "low", "high", "centre", "radius", "rest"]


class Tables(NamedTuple):
    """
    Records become structs. ``c_source.py`` says what their fields mean.

    :param readings: One for each number of an observation, in the user's order, as are the rows of ``ranges``.
    :param inputs: One for each input of the network.
    :param amounts: With ``slots``, the ``Layout`` of a window.
    :param gate_at: The output that decides whether to do nothing; 0 if there is none.
    """

    readings: ndarray
    ranges: ndarray
    amounts: ndarray
    slots: ndarray
    inputs: ndarray
    layers: ndarray
    weights: ndarray
    components: ndarray
    gate_at: int

    @classmethod
    def of(cls, controller: Controller) -> "Tables":
        parts = controller.parts
        try:
            network = CompiledNetwork(copy.deepcopy(parts.actor).cpu().requires_grad_(), 1)
        except Unsupported as obstacle:
            raise ValueError(
                f"A C file holds only plain layers, and {obstacle.reason}, so no file was written. Export to ONNX, or "
                "let an MlpPolicy with the usual layers imitate this model."
            ) from None
        ends = np.cumsum([len(part.low) for part in controller.inputs])
        pieces = list(zip(controller.inputs, np.split(parts.reader.columns(), ends[:-1]), strict=True))
        readings = np.concatenate([_readings(controller, part, columns) for part, columns in pieces])
        ranges = np.hstack([part.as_given(np.array([part.low, part.high])).reshape(2, -1) for part, _ in pieces])
        amounts = parts.window.layout.amounts if parts.window else np.zeros(parts.reader.size)
        components = parts.head.components(parts.action_space)
        slots, layers = action_slots(parts.action_space), network.layers[_LAYER]
        head = components[_COMPONENT], int(components[0]["gate_at"])
        return cls(readings, ranges, amounts, slots, _inputs(controller), layers, network.weights, *head)


def _records(**columns: Any) -> ndarray:
    return np.rec.fromarrays(np.broadcast_arrays(*columns.values()), names=list(columns))  # type: ignore[call-overload]


def _readings(controller: Controller, part: Input, columns: ndarray) -> ndarray:
    (low, high), is_box = bounds(part.space), isinstance(part.space, spaces.Box)
    shift, scale, clip = controller.statistics.get(part.key, (0.0, columns["divisor"], 0.0))
    table = _records(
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


def _inputs(controller: Controller) -> ndarray:
    normalizer = controller.parts.normalizer
    if not normalizer.observations or normalizer.counts[OBSERVATIONS] < 0.5:
        return _records(mode=np.full(controller.parts.encoder.size, UNTOUCHED), mean=0.0, factor=0.0)
    mean, variance, mode = normalizer.observation_stats.numpy(force=True)
    return _records(mode=mode.round().astype(np.int64), mean=mean, factor=(variance > 0) / variance.clip(FLOOR) ** 0.5)


class Rehearsal:
    """The file's ``step``, for a batch of runs that all start together."""

    def __init__(self, tables: Tables, hold: int) -> None:
        self.tables, self.hold, self.age = tables, hold, 0
        self.window = self.actions = np.zeros(0)

    def step(self, observations: list[ndarray], masks: ndarray | None, done: ndarray) -> ndarray:
        frames = self._encode(np.hstack([part.reshape(len(part), -1).astype(np.float64) for part in observations]))
        self.window = self._recall(frames, done)
        if self.age % self.hold == 0:
            with np.errstate(over="ignore", invalid="ignore"):
                self.actions = self._choose(self._network(self.window), masks)
        self.age += 1
        return self.actions

    def _encode(self, observations: ndarray) -> ndarray:
        readings, frames = self.tables.readings, np.zeros((len(observations), len(self.tables.amounts)))
        x, clip = (observations - readings["shift"]) / readings["scale"], readings["clip"]
        x = np.where(clip > 0, x.clip(-clip, clip).astype(np.float32), x)
        places = readings["place"] + (readings["is_one_hot"] * (x - readings["first"])).astype(np.int64)
        np.put_along_axis(frames, places, np.where(readings["is_one_hot"], 1, x), 1)
        return frames

    def _recall(self, frames: ndarray, actions: ndarray) -> ndarray:
        amounts, slots, size = self.tables.amounts, self.tables.slots, len(self.tables.inputs)
        if self.age == 0:
            step = np.hstack([frames - amounts * frames, np.tile(slots["idle"], (len(frames), 1))])
            return np.hstack([frames, np.tile(step, size // step.shape[1])])[:, :size]
        done, (latest, older) = actions[:, slots["component"]], np.split(self.window, [len(amounts)], 1)
        done = np.where(slots["is_label"], done == slots["label"], done)
        return np.hstack([frames, latest - amounts * frames, done, older])[:, :size]

    def _network(self, x: ndarray) -> ndarray:
        inputs, weights = self.tables.inputs, self.tables.weights
        is_left = (inputs["mode"] == UNTOUCHED) | ((inputs["mode"] == BINARY) & ((x == 0) | (x == 1)))
        x = np.where(is_left, x, ((x - inputs["mean"]) * inputs["factor"]).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP))
        for n_in, n_out, offset, has_bias, activation, gain, slope, epsilon, shift in self.tables.layers.tolist():
            matrix, rest = np.split(weights[offset:], [n_in * n_out])
            x = gain * x.astype(weights.dtype) @ matrix.reshape(n_out, n_in).T + (rest[:n_out] if has_bias else 0)
            if epsilon > 0:
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
            x = ACTIVATIONS[activation][1](x + shift, slope)
        return x.astype(np.float64)

    def _choose(self, outputs: ndarray, masks: ndarray | None) -> ndarray:
        columns, parts, gate_at = [], self.tables.components, self.tables.gate_at
        for at, mask_at, n, is_whole, is_single, low, high, centre, radius, _ in parts.tolist():
            if n:
                allowed = True if masks is None else masks[:, mask_at : mask_at + n]
                columns.append(low + np.where(allowed, outputs[:, at : at + n], -np.inf).argmax(1))
            else:
                x = (centre + radius * outputs[:, at]).clip(low, high)
                columns.append(np.rint(x) if is_whole else x.astype(np.float32) if is_single else x)
        rests = (outputs[:, gate_at] > 0) & (gate_at > 0)
        if masks is not None:
            rests &= masks[:, parts["mask_at"][parts["n_values"] > 0]].all(1)
        return np.where(rests[:, None], parts["rest"], np.column_stack(columns))
