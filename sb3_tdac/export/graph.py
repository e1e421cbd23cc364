"""A controller as one torch module, which ONNX's exporter traces, and the check that it acts as ``predict`` does."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_tdac.core.checks import LARGEST, MaskCheck
from sb3_tdac.core.normalization import (
    BINARY,
    FLOOR,
    MEAN,
    OBSERVATION_CLIP,
    OBSERVATIONS,
    STANDARDISED,
    UNTOUCHED,
    VARIANCE,
)
from sb3_tdac.core.spaces import ActionRows, bounds, by_key
from sb3_tdac.core.window import Window
from sb3_tdac.export.controller import Controller, Input
from sb3_tdac.policies.statistics import normalise

N_RUNS, FEWEST_RUNS, MOST_NUMBERS = 400, 40, 10**6  # Large observations get fewer runs, of about this many numbers.
_OF_AMOUNTS = "centre", "radius", "unit", "dead", "low", "high"
NO_BOUND = 1e12  # Environments write bounds such as 3e38 for "none".


class Graph(nn.Module):
    """
    Takes a batch of each part of the observation, then any masks, then any history. Gives one of each part of the
    action, and then the next history.

    A history's row holds the last action, the one that is held, the steps for which it has been (0 at an episode's
    start), and the window.
    """

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller
        self.parts = parts = controller.parts
        # In float32, since runtimes lack many layers in float64. The normalisation stays in float64.
        self.actor = copy.deepcopy(parts.actor).cpu().float()
        self.normalizer = copy.deepcopy(parts.normalizer).cpu()
        self.components = parts.head.components(parts.action_space)
        self.mask_sizes = MaskCheck(parts.action_space).sizes.tolist()
        self.actions = list(action_parts(parts.action_space).values())
        self.action_dtypes = [torch.from_numpy(np.zeros(0, part.dtype)).dtype for part in self.actions]
        self.n_past = parts.window.length if parts.window else 0
        self.history_sizes = [len(self.components), len(self.components), 1, parts.encoder.size]
        self.eval()

    @torch.no_grad()
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self(list(map(torch.from_numpy, inputs)))]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        raw = [(part, batch.double()) for part, batch in zip(self.controller.inputs, inputs, strict=False)]
        faults = [_outside(part, batch) for part, batch in raw]
        masks = None
        if self.controller.has_masks:
            masks = inputs[len(raw)]
            faults += [part.long().sum(1) == 0 for part in masks.split(self.mask_sizes, 1)]
        seen = {part.key: self._as_seen(part, batch) for part, batch in raw}
        vectors = self.parts.reader.tensor(seen.get(None, seen))
        if self.parts.window:
            actions, history = self._recall(self.parts.window, vectors, masks, inputs[-1])
            faults.append(~(inputs[-1].abs() <= _double(LARGEST)))
            outputs = [*self._by_part(actions), history]
        else:
            outputs = self._by_part(self._choose(vectors, masks))
        # ONNX has no way to raise an error, so any fault makes the last node read out of range.
        rows = torch.arange(vectors.shape[0]) + torch.stack([flags.long().sum() for flags in faults]).sum()
        return tuple(output.index_select(0, rows) for output in outputs)

    def _choose(self, vectors: Tensor, masks: Tensor | None) -> Tensor:
        outputs = self.actor(self.parts.encoder.split(self.normalizer(vectors).float()))
        return self.parts.head(outputs, masks).mode().reshape(-1, len(self.components)).double()

    def _by_part(self, rows: Tensor) -> list[Tensor]:
        pieces = rows.split([head.n_components for head in self.parts.head.parts], 1)
        parts = zip(pieces, self.actions, self.action_dtypes, strict=True)
        return [piece.to(dtype).reshape(-1, *part.shape or ()) for piece, part, dtype in parts]

    def _recall(self, window: Window, frames: Tensor, masks: Tensor | None, history: Tensor) -> tuple[Tensor, Tensor]:
        done, held, n_held, before = history.split(self.history_sizes, 1)
        windows = torch.where(n_held > 0, _following(window, before, done, frames), _first(window, frames))
        is_held = (n_held > 0) & (n_held < self.controller.hold)
        actions = torch.where(is_held, held, self._choose(windows, masks))
        actions = torch.where(_double(self.components["is_single"]) > 0, actions.float().double(), actions)
        return actions, torch.cat([actions, actions, n_held * is_held.double() + 1, windows], 1)

    def _as_seen(self, part: Input, batch: Tensor) -> Tensor:
        """What SB3's wrappers did to this part in training."""
        batch = batch.permute(0, 3, 1, 2) if part.channels_last else batch
        if part.key not in self.controller.statistics:
            return batch
        mean, std, clip = map(_double, self.controller.statistics[part.key])
        return ((batch - mean) / std).clamp(-clip, clip).float()


class PlainGraph(Graph):
    """In float32 alone, and with no checks, since small runtimes lack float64 and bool."""

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        part, *others = controller.inputs
        is_simple = isinstance(self.parts.action_space, spaces.Box | spaces.Discrete) and part.is_amount and not others
        if not is_simple or controller.has_masks or self.n_past:
            raise ValueError(
                "A plain ONNX file takes one Box of readings and gives a Box or a Discrete action, with no masks "
                "or history, so no file was written. Leave out plain, or export to C."
            )
        self.table = input_table(controller)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        table = self.table
        x = inputs[0].float().reshape(-1, len(table))
        for mean, std, clip in self.controller.statistics.values():
            x = ((x - _single(mean)) / _single(std)).clamp(-float(clip), float(clip))
        standard = ((x - _single(table["mean"])) * _single(table["factor"])).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        if (table["mode"] != STANDARDISED).any():
            is_flag = 1 - (x * (x - 1)).abs().sign()
            left_alone = _single(table["mode"] == UNTOUCHED) + _single(table["mode"] == BINARY) * is_flag
            standard = left_alone * x + (1 - left_alone) * standard
        outputs = self.actor(self.parts.encoder.split(standard))
        space = self.parts.action_space
        if isinstance(space, spaces.Discrete):  # OpenCV misreads the result of ArgMax.
            logits = outputs[:, : int(space.n)]
            is_best = 1 - (logits.amax(1, keepdim=True) - logits).sign()
            from_last = (is_best * _single(np.arange(space.n)[::-1])).amax(1, keepdim=True)
            actions = _single(self.components["high"]) - from_last
        else:
            actions = self._amounts(outputs[:, : len(self.components)])
        if gate_at := int(self.components["gate_at"][0]):
            rests = outputs[:, gate_at : gate_at + 1].relu().sign()
            actions = rests * _single(self.components["rest"]) + (1 - rests) * actions
        return (actions.reshape(-1, *space.shape or ()),)

    def _amounts(self, outputs: Tensor) -> Tensor:
        centre, radius, unit, dead, low, high = (_single(self.components[name]) for name in _OF_AMOUNTS)
        if self.components["unit"].any():  # as in `AmountHead`
            y = centre + radius * outputs.tanh()
            y = (y - dead).relu() - (-y - dead).relu()
            amounts = unit * (y.exp() - (-y).exp()) / 2
        else:
            amounts = centre + radius * outputs
        amounts = amounts.maximum(low).minimum(high)
        return amounts.round() if self.components["is_whole"].any() else amounts


def input_table(controller: Controller) -> np.ndarray:
    """The normaliser's mode, mean and factor for each input of the network."""
    normalizer = controller.parts.normalizer
    if not normalizer.observations or normalizer.counts[OBSERVATIONS] < 0.5:
        return records(mode=np.full(controller.parts.encoder.size, UNTOUCHED), mean=0.0, factor=0.0)
    mean, variance, mode = normalizer.observation_stats.numpy(force=True)
    return records(mode=mode.round().astype(np.int64), mean=mean, factor=(variance > 0) / variance.clip(FLOOR) ** 0.5)


def records(**columns: Any) -> np.ndarray:
    return np.rec.fromarrays(np.broadcast_arrays(*columns.values()), names=list(columns))  # type: ignore[call-overload]


def action_parts(space: spaces.Space) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return by_key(space)


def _outside(part: Input, batch: Tensor) -> Tensor:
    low, high = (-LARGEST, LARGEST) if isinstance(part.space, spaces.Box) else bounds(part.space)
    rows = batch.reshape(-1, len(part.low))
    return ~((rows >= _double(low)) & (rows <= _double(high)))


def _first(window: Window, frames: Tensor) -> Tensor:
    amounts, slots = window.layout
    step = torch.cat([frames - _double(amounts) * frames, 0 * frames[:, :1] + _double(slots["idle"])], 1)
    return torch.cat([frames, step.repeat(1, window.length)], 1)


def _following(window: Window, windows: Tensor, actions: Tensor, frames: Tensor) -> Tensor:
    amounts, slots = window.layout
    n = window.encoder.size
    done = actions.index_select(1, torch.tensor(slots["component"].tolist()))
    is_it = (done - _double(slots["label"])).abs() < 0.5
    done = torch.where(_double(slots["is_label"]) > 0, is_it.double(), done)
    following = torch.cat([frames, windows[:, :n] - _double(amounts) * frames, done, windows[:, n:]], 1)
    return following[:, : window.size]


def _single(values: Any) -> Tensor:
    """One row of a batch."""
    return torch.tensor(np.array(values, np.float32).reshape(1, -1))


def _double(values: Any) -> Tensor:
    return torch.tensor(np.array(values, np.float64))


class Agreement:
    """Holds a file to ``predict``, on runs of made-up observations that fill a history and outlast a held action."""

    def __init__(self, controller: Controller, graph: Graph) -> None:
        self.controller = controller
        self.graph = graph
        self._rng = np.random.default_rng(0)
        self.length = graph.n_past + controller.hold + 2 if graph.n_past else 1
        self.n_runs = min(max(MOST_NUMBERS // (controller.parts.encoder.size * self.length), FEWEST_RUNS), N_RUNS)
        self._anchors = {part.key: self._amounts(part) for part in controller.inputs if part.is_amount}
        self._paces = 10 ** self._rng.uniform(-3, 0, (self.n_runs, 1))
        self._history = np.zeros((self.n_runs, sum(graph.history_sizes)))

    def draw(self, age: int = 0) -> tuple[dict[Any, np.ndarray], dict[str, Any], list[np.ndarray]]:
        """A step's raw observations, the other arguments of ``predict``, and the file's inputs."""
        raw = {part.key: self._observations(part, age) for part in self.controller.inputs}
        inputs = [part.as_given(raw[part.key]) for part in self.controller.inputs]
        options = {"episode_start": np.full(self.n_runs, age == 0)}
        if self.controller.has_masks:
            draws = [self._rng.random((self.n_runs, size)) for size in self.graph.mask_sizes]
            options["action_masks"] = np.hstack([part >= part.mean(axis=1, keepdims=True) for part in draws])
            inputs.append(options["action_masks"])
        if self.graph.n_past:
            inputs.append(self._history)
        return raw, options, inputs

    def check(self, run: Callable[[list[np.ndarray]], list[np.ndarray]]) -> None:
        """:param run: From the file's inputs to its outputs."""
        model = self.controller.model
        state = None
        examples = {}
        for age in range(self.length):
            raw, options, inputs = self.draw(age)
            seen = normalise(raw.get(None, raw), self.controller.statistics, model.observation_space)
            actions, state = model.predict(seen, state=state, deterministic=True, **options)
            expected = ActionRows(self.controller.parts.action_space).rows(actions)
            outputs = run(inputs)
            if self.graph.n_past:  # `predict`'s actions count as those that were done, so rounding cannot build up.
                self._history = outputs.pop()
                self._history[:, : expected.shape[1]] = expected
            found = np.hstack([part.reshape(self.n_runs, -1) for part in outputs])
            for row in np.flatnonzero(~(np.abs(found - expected) <= self._tolerances(expected)).all(axis=1)):
                at = ", ".join(f"{part[row]!s:.100}" for part in raw.values())
                examples[row] = f"at {at} it gives {found[row]}, and predict {expected[row]}"
        if len(examples) > max(self.n_runs // 200, 1):  # Rounding can tip a near tie between two discrete actions.
            raise ValueError(
                f"The exported policy disagrees with predict in {len(examples)} of {self.n_runs} trials "
                f"({examples.popitem()[1]}), so no file was written. Only the actor network is exported: move any "
                "change to predict into that network, or into the program that calls the file."
            )

    def _tolerances(self, actions: np.ndarray) -> np.ndarray:
        """A policy may use a tiny part of a wide range. In one, rounding often tips a whole number to its neighbour."""
        table = self.graph.components
        widths = table["high"] - table["low"]
        return np.maximum(1e-3 * np.ptp(actions, axis=0) + 1e-5 * widths, table["is_whole"] * (widths > 100))

    def _observations(self, part: Input, age: int) -> np.ndarray:
        """Some runs creep and others jump, so that a history's differences are of all sizes."""
        if part.is_amount:
            values = self._anchors[part.key]
            if age:
                values = values + self._paces * (self._amounts(part) - values)
        else:
            low, high = np.clip(bounds(part.space), -NO_BOUND, NO_BOUND)
            values = self._rng.uniform(low - 0.49, high + 0.49, (self.n_runs, len(low))).clip(low, high)
        if not np.issubdtype(part.space.dtype, np.floating):
            values = values.round()
        return values.astype(part.space.dtype).reshape(-1, *part.space.shape or ())

    def _amounts(self, part: Input) -> np.ndarray:
        """Half lie where training has been, and half anywhere in the space, or well beyond training's range."""
        least, most = bounds(part.space)
        low, high = self._usual(part)
        beyond = np.where(high > low, 3 * (high - low), np.maximum(np.abs(low), 100))
        far_low = np.where(least > -NO_BOUND, least, np.minimum(low, most) - beyond)
        far_high = np.where(most < NO_BOUND, most, np.maximum(high, least) + beyond)
        is_usual = (np.arange(self.n_runs)[:, None] % 2 == 0) & (high > low)
        return self._rng.uniform(np.where(is_usual, low, far_low), np.where(is_usual, high, far_high)).clip(least, most)

    def _usual(self, part: Input) -> np.ndarray:
        """A model with no ranges may still have its normaliser's statistics."""
        if part.has_range:
            return np.array([part.low, part.high])
        parts = self.controller.parts
        first = sum(parts.reader.sizes[: list(parts.reader.parts).index(part.key)])
        own = self.graph.normalizer.observation_stats.numpy()[:, first : first + len(part.low)]
        usual = own[MEAN] + [[-3], [3]] * np.sqrt(own[VARIANCE]) if own.size else np.zeros((2, len(part.low)))
        return self.controller.as_raw(part.key, usual)
