"""A controller as one torch module, for ONNX's exporter to trace."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import LARGEST, MaskCheck
from sb3_tdac.core.spaces import bounds
from sb3_tdac.core.window import Window
from sb3_tdac.export.controller import Controller, Input


class Graph(nn.Module):
    """
    Takes a batch of each part of the observation, then any masks, then any history. Gives one of each part of the
    action, and then the next history.

    A history's row holds the last action, the one that is held, the steps for which it has been (0 at an episode's
    start), and the window.
    """

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        parts = controller.parts
        # In float32, since runtimes lack many layers in float64. The normalisation stays in float64.
        self.actor, self.normalizer = copy.deepcopy(parts.actor).cpu().float(), copy.deepcopy(parts.normalizer).cpu()
        self.encoder, self.reader, self.head, self.window = parts.encoder, parts.reader, parts.head, parts.window
        self.inputs, self.statistics = controller.inputs, controller.statistics
        self.has_masks, self.hold = controller.has_masks, controller.hold
        self.layout, self.mask_sizes = ActionRows(parts.action_space), MaskCheck(parts.action_space).sizes.tolist()
        self.action_dtypes = [torch.from_numpy(np.zeros(0, part.dtype)).dtype for part in self.layout.parts]
        self.history_sizes = [self.head.n_components] * 2 + [1, self.encoder.size] if self.window else []
        self.is_single = self.head.components(parts.action_space)["is_single"]
        self.eval()

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        raw = [tensor.double() for tensor in inputs[: len(self.inputs)]]
        masks = inputs[len(raw)] if self.has_masks else None
        seen = {part.key: self._as_seen(part, tensor) for part, tensor in zip(self.inputs, raw, strict=True)}
        vectors, faults = self.reader.tensor(seen.get(None, seen)), self._faults(raw, masks)
        if self.window:
            actions, history = self._recall(self.window, vectors, masks, inputs[-1])
            faults.append(~(inputs[-1].abs() <= _double(LARGEST)))
            outputs = [*self._by_part(actions), history]
        else:
            outputs = self._by_part(self._choose(vectors, masks))
        rows = torch.arange(vectors.shape[0]) + torch.stack([flags.long().sum() for flags in faults]).sum()
        return tuple(output.index_select(0, rows) for output in outputs)

    def _choose(self, vectors: Tensor, masks: Tensor | None) -> Tensor:
        outputs = self.actor(self.encoder.split(self.normalizer(vectors).float()))
        return self.head(outputs, masks).mode().reshape(-1, self.head.n_components).double()

    def _by_part(self, rows: Tensor) -> list[Tensor]:
        pieces = rows.split([head.n_components for head in self.head.parts], 1)
        parts = zip(pieces, self.layout.parts, self.action_dtypes, strict=True)
        return [piece.to(dtype).reshape(-1, *part.shape or ()) for piece, part, dtype in parts]

    def _recall(self, window: Window, frames: Tensor, masks: Tensor | None, history: Tensor) -> tuple[Tensor, Tensor]:
        done, held, n_held, before = history.split(self.history_sizes, 1)
        windows = torch.where(n_held > 0, _following(window, before, done, frames), _first(window, frames))
        is_held = (n_held > 0) & (n_held < self.hold)
        actions = torch.where(is_held, held, self._choose(windows, masks))
        actions = torch.where(_double(self.is_single) > 0, actions.float().double(), actions)
        return actions, torch.cat([actions, actions, n_held * is_held.double() + 1, windows], 1)

    def _as_seen(self, part: Input, batch: Tensor) -> Tensor:
        """What SB3's wrappers did to this part in training."""
        batch = batch.permute(0, 3, 1, 2) if part.channels_last else batch
        if part.key not in self.statistics:
            return batch
        mean, std, clip = map(_double, self.statistics[part.key])
        return ((batch - mean) / std).clamp(-clip, clip).float()

    def _faults(self, raw: list[Tensor], masks: Tensor | None) -> list[Tensor]:
        faults = [] if masks is None else [part.long().sum(1) == 0 for part in masks.split(self.mask_sizes, 1)]
        for part, batch in zip(self.inputs, raw, strict=True):
            low, high = map(_double, (-LARGEST, LARGEST) if isinstance(part.space, spaces.Box) else bounds(part.space))
            rows = batch.reshape(-1, len(part.low))
            faults.append(~((rows >= low) & (rows <= high)))
        return faults


def _first(window: Window, frames: Tensor) -> Tensor:
    amounts, slots = window.layout
    step = torch.cat([frames - _double(amounts) * frames, 0 * frames[:, :1] + _double(slots["idle"])], 1)
    return torch.cat([frames, step.repeat(1, window.length)], 1)


def _following(window: Window, windows: Tensor, actions: Tensor, frames: Tensor) -> Tensor:
    (amounts, slots), n = window.layout, window.encoder.size
    done = actions.index_select(1, torch.tensor(slots["component"].tolist()))
    is_it = (done - _double(slots["label"])).abs() < 0.5
    done = torch.where(_double(slots["is_label"]) > 0, is_it.double(), done)
    following = torch.cat([frames, windows[:, :n] - _double(amounts) * frames, done, windows[:, n:]], 1)
    return following[:, : window.size]


def _double(values: Any) -> Tensor:
    return torch.tensor(np.array(values, np.float64))
