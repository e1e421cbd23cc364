"""Applies the observation statistics of a ``VecNormalize`` to raw observations, also to stacks of frames."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.errors import warn
from sb3_tdac.core.spaces import Batch

# The mean, the standard deviation and the clip for each key of a Dict; any other observation has the key None.
Statistics = dict[str | None, tuple[np.ndarray, np.ndarray, float]]


def copy_statistics(wrapper: VecNormalize | None) -> Statistics:
    if wrapper is None or not wrapper.norm_obs:
        return {}
    running: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
    return {
        key: (stats.mean.copy(), np.sqrt(stats.var + wrapper.epsilon), float(wrapper.clip_obs))
        for key, stats in running.items()
    }


def normalise(observations: Batch, statistics: Statistics, space: spaces.Space) -> Batch:
    """
    What a policy that observes ``space`` saw in training.

    A ``VecFrameStack`` outside ``VecNormalize`` stacks normalised frames, fills the places before an episode's start
    with zeros, and casts to the dtype of its space.
    """
    parts = dict(observations) if isinstance(observations, dict) else {None: observations}
    axes = {key: _stacking_axis(mean.shape, parts[key].shape[1:]) for key, (mean, *_) in statistics.items()}
    frames = {key: _frames(parts[key], axes[key], mean.shape) for key, (mean, *_) in statistics.items()}
    for key, (mean, std, clip) in statistics.items():
        scaled = ((frames[key] - mean) / std).clip(-clip, clip).astype(np.float32)
        if len(scaled) == 1:
            parts[key] = scaled[0]
        else:
            scaled[_padding(list(frames.values()))] = 0
            parts[key] = np.concatenate(scaled, axes[key]).astype((space if key is None else space[key]).dtype)  # type: ignore[index]
    return parts if isinstance(observations, dict) else parts[None]


def _stacking_axis(frame: tuple[int, ...], whole: tuple[int, ...]) -> int:
    """The axis of a batch along which frames lie: the last, or the first after the rows."""
    if frame == whole:
        return -1
    if len(frame) == len(whole):
        if frame[:-1] == whole[:-1] and whole[-1] % frame[-1] == 0:
            return -1
        if frame[1:] == whole[1:] and whole[0] % frame[0] == 0:
            return 1
    raise ValueError(
        f"VecNormalize's statistics have shape {frame}, but the policy's observations {whole}, so they cannot be "
        "applied. Pass the VecNormalize of this model's training, with no wrapper but VecFrameStack outside it."
    )


def _frames(batch: np.ndarray, axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """``[frame, row, ...]``, oldest first."""
    return np.stack(np.split(batch, batch[0].size // int(np.prod(shape)), axis))


def _padding(frames: list[np.ndarray]) -> np.ndarray:
    """``[frame, row]``: the frames that come before the episode's start. The newest one never does."""
    blank = np.all([~part.reshape(*part.shape[:2], -1).any(axis=2) for part in frames], axis=0)
    if blank[-1].any():
        warn(
            "An observation is all zeros, which in a stack of frames looks like the padding before an episode's start, "
            "so the policy may act differently just after it. Train with VecNormalize outside VecFrameStack.",
            "frame_stack",
        )
    blank[-1] = False
    return np.logical_and.accumulate(blank, axis=0)
