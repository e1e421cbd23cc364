"""A policy as an ONNX file, from raw observations to deterministic actions."""

import copy
import json
import logging
import os
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env import unwrap_vec_wrapper as find_wrapper
from torch import Tensor, nn

from sb3_tdac.core.actions.heads import by_part
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import LARGEST, MaskCheck
from sb3_tdac.core.files import atomic_write
from sb3_tdac.core.spaces import bounds
from sb3_tdac.fixed.statistics import Statistics, copy_statistics, normalise
from sb3_tdac.sb3.masks import has_masks
from sb3_tdac.stac.engine import Parts
from sb3_tdac.stac.policies import MlpPolicy

N_TRIALS = 40  # observations on which the file is held to `predict` before it is written
# ONNX has no way to raise an error, so bad input makes the last node read out of range. Runtimes print the node's name.
REFUSAL = "bad input: a NaN, an infinity, a category outside its space, or a mask that allows nothing"


def describe_inputs(env: VecEnv) -> dict[str, Any]:
    """What the spaces do not tell of a task's raw inputs. A model saves this, to be exported without its task."""
    transposer, normalizer = find_wrapper(env, VecTransposeImage), unwrap_vec_normalize(env)
    inside = _by_key(transposer.venv.observation_space) if transposer and not transposer.skip else {}
    return {
        "masks": has_masks(env),
        "channels_last": [key for key, part in inside.items() if is_image_space(part)],
        "vec_normalize": normalizer is not None and normalizer.norm_obs,
    }


def describe_spaces(observation_space: spaces.Space) -> dict[str, Any]:
    """:func:`describe_inputs` for a task with no environment."""
    images: dict[Any, Any] = {key: part for key, part in _by_key(observation_space).items() if is_image_space(part)}
    return {"channels_last": [key for key, part in images.items() if not is_image_space_channels_first(part)]}


def export_policy(
    policy: MlpPolicy, path: str | os.PathLike, inputs: dict[str, Any], wrapper: VecNormalize | None, action_repeat: int
) -> None:
    """:param inputs: From :func:`describe_inputs`."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(f"Exporting needs {error.name}. Install sb3-tdac's extra 'onnx'.") from error
    if policy.parts().window:
        raise ValueError("A model with a history cannot be written as ONNX, so no file was written. Use history=0.")
    policy = _frozen(policy)
    statistics = _statistics(policy.observation_space, wrapper, inputs.get("vec_normalize", False))
    graph = Deployed(policy.parts(), inputs.get("masks", False), inputs.get("channels_last", []), statistics)
    examples, expected = _trial(policy, graph, statistics)
    model = _trace(graph, examples)
    model.metadata_props.add(key="action_repeat", value=json.dumps(int(action_repeat)))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    _check_agreement(session.run(None, examples), expected, policy.action_space)
    with atomic_write(path) as file:
        file.write(content)


def _frozen(policy: MlpPolicy) -> MlpPolicy:
    """A copy, since another thread may go on learning. A user's subclass may hold things that cannot be copied."""
    frozen = copy.copy(policy)
    frozen._modules = {
        **policy._modules,
        **copy.deepcopy({name: policy._modules[name] for name in ("actor", "normalizer")}),
    }
    return frozen


class Deployed(nn.Module):
    """Takes a batch of each part of the observation, then any masks. Gives one of each part of the action."""

    def __init__(self, parts: Parts, has_masks: bool, channels_last: list[Any], statistics: Statistics) -> None:
        super().__init__()
        # In float32, since runtimes lack many layers in float64. The normalisation stays in float64.
        self.actor, self.normalizer = copy.deepcopy(parts.actor).cpu().float(), copy.deepcopy(parts.normalizer).cpu()
        self.encoder, self.head, self.spaces = parts.encoder, parts.head, _by_key(parts.encoder.space)
        self.has_masks, self.channels_last, self.statistics = has_masks, channels_last, statistics
        self.layout, self.mask_sizes = ActionRows(parts.action_space), MaskCheck(parts.action_space).sizes.tolist()
        self.action_dtypes = [torch.from_numpy(np.zeros(0, part.dtype)).dtype for part in self.layout.parts]
        self.eval()

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        raw = {key: tensor.double() for key, tensor in zip(self.spaces, inputs, strict=False)}
        masks = inputs[-1] if self.has_masks else None
        seen = {key: self._as_seen(key, tensor) for key, tensor in raw.items()}
        vectors = self.normalizer(self.encoder.tensor(seen.get(None, seen)))
        parts = by_part(self.head, self.actor(self.encoder.split(vectors.float())), masks)
        modes = [
            head(own, flags).mode().to(dtype)
            for (head, own, flags), dtype in zip(parts, self.action_dtypes, strict=True)
        ]
        rows = torch.arange(vectors.shape[0]) + self._count_faults(raw, masks)
        return tuple(mode.index_select(0, rows) for mode in modes)

    def output_names(self) -> list[str]:
        space = self.layout.space
        keys = list(space) if isinstance(space, spaces.Dict) else range(len(self.layout.parts))
        return [f"actions.{key}" for key in keys] if self.layout.is_composite else ["actions"]

    def _as_seen(self, key: Any, batch: Tensor) -> Tensor:
        """What SB3's wrappers did to this part in training."""
        batch = batch.permute(0, 3, 1, 2) if key in self.channels_last else batch
        if key not in self.statistics:
            return batch
        mean, std, clip = (torch.tensor(value, dtype=torch.float64) for value in self.statistics[key])
        return ((batch - mean) / std).clamp(-clip, clip).float()

    def _count_faults(self, raw: dict[Any, Tensor], masks: Tensor | None) -> Tensor:
        faults = [] if masks is None else [part.long().sum(1) == 0 for part in masks.split(self.mask_sizes, 1)]
        for key, space in self.spaces.items():
            limits = (-LARGEST, LARGEST) if isinstance(space, spaces.Box) else bounds(space)
            low, high = (torch.tensor(limit, dtype=torch.float64) for limit in limits)
            rows = raw[key].reshape(-1, int(np.prod(space.shape or ())))
            faults.append(~((rows >= low) & (rows <= high)))
        return torch.stack([flags.long().sum() for flags in faults]).sum()


def _by_key(space: spaces.Space) -> dict[Any, spaces.Space]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def _statistics(space: spaces.Space, wrapper: VecNormalize | None, is_needed: bool) -> Statistics:
    if is_needed and wrapper is None:
        raise ValueError(
            "This model was trained under VecNormalize, and without those statistics the file would act wrongly. "
            "Load the model with env=VecNormalize.load(path, venv), and export again."
        )
    statistics = copy_statistics(wrapper)
    if any(mean.shape != _by_key(space)[key].shape for key, (mean, *_) in statistics.items()):
        raise ValueError(
            "A wrapper outside VecNormalize reshapes the observations, so the file could not normalise raw ones. "
            "Train without VecNormalize, since STAC normalises for itself, or with it as the outermost wrapper."
        )
    return statistics


def _trial(policy: MlpPolicy, graph: Deployed, statistics: Statistics) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Random inputs by name, and what ``predict`` does with them."""
    raw, named, rng = {}, {}, np.random.default_rng(0)
    for key, space in graph.spaces.items():
        if key in statistics:
            raw[key] = rng.normal(*statistics[key][:2], (N_TRIALS, *(space.shape or ()))).astype(space.dtype)
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f":  # Bounds such as 3e38 defeat `sample`.
            raw[key] = rng.normal(size=(N_TRIALS, *space.shape)).clip(space.low, space.high).astype(space.dtype)
        else:
            draws = batch_space(space, N_TRIALS)
            draws.seed(0)
            raw[key] = draws.sample().astype(space.dtype)
        name = "observations" if key is None else str(key)
        named[name] = np.ascontiguousarray(np.moveaxis(raw[key], 1, -1)) if key in graph.channels_last else raw[key]
    masks = None
    if graph.has_masks:
        parts = [rng.random((N_TRIALS, size)) for size in graph.mask_sizes]
        masks = np.hstack([part >= part.mean(axis=1, keepdims=True) for part in parts])
        named[_unused("action_masks", named)] = masks
    seen = normalise(raw.get(None, raw), statistics, policy.observation_space)
    return named, policy.predict(seen, deterministic=True, action_masks=masks)[0]


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _trace(graph: Deployed, examples: dict[str, np.ndarray]) -> Any:
    # It would list torchvision's operators as missing, and no policy has those.
    logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(_is_not_about_torchvision)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # They are about the exporter's insides. The file itself is checked.
        program = torch.onnx.export(
            graph,
            ([torch.from_numpy(example) for example in examples.values()],),
            input_names=list(examples),
            output_names=[_unused(name, examples) for name in graph.output_names()],
            dynamic_shapes=([{0: "batch"} for _ in examples],),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto  # type: ignore[union-attr]
    outputs = {output.name for output in model.graph.output}
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for index, node in enumerate(node for node in model.graph.node if node.output[0] in outputs):
        node.name = REFUSAL + " " * index
    return model


def _is_not_about_torchvision(record: logging.LogRecord) -> bool:
    return "torchvision" not in record.getMessage()


def _check_agreement(outputs: list[np.ndarray], expected: np.ndarray, space: spaces.Space) -> None:
    """Rounding can tip a near tie between two discrete actions, so a few rows may differ."""
    low, high = bounds(space)
    gaps = np.abs(np.hstack([part.reshape(N_TRIALS, -1) for part in outputs]) - ActionRows(space).rows(expected))
    if (n_wrong := np.sum(~(gaps <= 1e-3 * (high - low)).all(axis=1))) > N_TRIALS // 20:
        raise ValueError(
            f"The exported policy disagrees with predict on {n_wrong} of {N_TRIALS} observations, so no file was "
            "written. Only the actor network is exported: move any change to predict into that network."
        )
