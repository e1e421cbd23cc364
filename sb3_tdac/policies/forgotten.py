"""
Notices a model that was trained on normalised observations and has come without its ``VecNormalize``.

SB3 does not save whether there was one. It saves the last observation as the policy saw it, a raw one, and the
optimisers' moments. An on-policy model has the raw one only if there was a ``VecNormalize``, perhaps of rewards alone;
an off-policy model always has it.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_tdac.core.errors import warn

_FIX = (
    "Pass FixedPolicy(model, vec_normalize=VecNormalize.load(path, venv)), or, if its observations were not "
    "normalised, vec_normalize=VecNormalize(venv, norm_obs=False)."
)


class _Part(NamedTuple):
    """One Box of the observation. ``seen`` is ``None`` once the model has been given another environment."""

    space: spaces.Box
    seen: Any
    raw: np.ndarray

    @property
    def comparable(self) -> bool:
        return self.seen is not None and self.seen.shape == self.raw.shape

    def is_untouched(self) -> bool:
        """``VecNormalize`` gives float32 numbers, and they are neither the raw ones nor whole."""
        if self.seen is None:
            return False
        whole = self.seen.any() and (self.seen == self.seen.round()).all() and self.seen.dtype.kind == "f"
        return whole or (self.comparable and (self.seen.dtype != np.float32 or np.array_equal(self.seen, self.raw)))

    def is_altered(self) -> bool:
        if not self.comparable:
            return False
        seen_fits, raw_fits = (((x >= self.space.low) & (x <= self.space.high)).all() for x in (self.seen, self.raw))
        return bool(self.seen.dtype != self.raw.dtype or (raw_fits and not seen_fits))


def check_needs_no_statistics(model: BaseAlgorithm) -> None:
    """An error where the signs agree that its observations were normalised, and a warning where they leave doubt."""
    seen, raw = model._last_obs, model._last_original_obs
    if raw is None or (seen is not None and model.get_env() is not None):  # It last acted in the environment at hand.
        return
    parts = _parts(model.observation_space, seen, raw)
    if all(part.is_untouched() for part in parts):
        return
    altered, sizes = any(part.is_altered() for part in parts), _input_sizes(model)
    standardised = sizes.size > 0 and _near_one(sizes)
    wrapped, plausible = not isinstance(model, OffPolicyAlgorithm), standardised or sizes.size == 0
    name = type(model).__name__
    if wrapped + altered + plausible >= 2:
        raise ValueError(
            f"This {name} model shows signs of training on observations from VecNormalize, and without those "
            f"statistics it would act differently. {_FIX}"
        )
    if wrapped or altered or standardised:
        warn(
            f"This {name} model may have been trained on observations from VecNormalize; a saved model does not say. "
            f"It is given raw ones, and if it was, it acts differently. {_FIX}",
            "normalization",
        )


def _parts(space: spaces.Space, seen: Any, raw: Any) -> list[_Part]:
    """Those that may have been normalised. A normalised image is no longer an image space."""
    if isinstance(space, spaces.Dict):
        return [part for key in space for part in _parts(space[key], seen and seen[key], raw[key])]
    return [_Part(space, seen, raw)] if isinstance(space, spaces.Box) and not is_image_space(space) else []


def _input_sizes(model: BaseAlgorithm) -> np.ndarray:
    """
    Roughly the root mean square of each input that was not always 0 in training; empty if there is no record.

    The gradient of a first layer's weight is the input times the gradient of the bias, and Adam and RMSprop keep the
    mean squares of both.
    """
    if list(model.policy.buffers()):  # Batch normalisation, as in CrossQ, standardises whatever it is given.
        return np.zeros(0)
    for saved in model.get_parameters().values():
        moments = [state.get("exp_avg_sq", state.get("square_avg")) for state in saved.get("state", {}).values()]  # type: ignore[call-overload]
        for weight, bias in pairwise(moment for moment in moments if moment is not None):
            if weight.shape == (*bias.shape, spaces.flatdim(model.observation_space)) and bias.any():
                sizes = (weight.sum(0) / bias.sum()).sqrt().cpu().numpy()
                return sizes[sizes > 0]
    return np.zeros(0)


def _near_one(sizes: np.ndarray) -> bool:
    """The estimates share a bias, which depends on the algorithm, so they are mainly held to one another."""
    typical = np.median(sizes)
    return bool(0.3 < typical < 2 and np.mean((sizes > typical / 3) & (sizes < typical * 3)) >= 0.8)
