"""All that an exported file must know of a model, whatever its format."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env import unwrap_vec_wrapper as find_wrapper

from sb3_tdac.core.ranges import margins, seen_ranges
from sb3_tdac.core.spaces import bounds, by_key
from sb3_tdac.policies.statistics import Statistics, copy_statistics
from sb3_tdac.sb3.boundary import has_masks
from sb3_tdac.sb3.policy import Parts


def describe_inputs(env: VecEnv) -> dict[str, Any]:
    """What the spaces do not tell of a task's raw inputs. A model saves this, to be exported without its task."""
    transposer, normalizer = find_wrapper(env, VecTransposeImage), unwrap_vec_normalize(env)
    inside = by_key(transposer.venv.observation_space) if transposer and not transposer.skip else {}
    return {
        "masks": has_masks(env),
        "channels_last": [key for key, part in inside.items() if is_image_space(part)],
        "vec_normalize": normalizer is not None and normalizer.norm_obs,
    }


def describe_spaces(observation_space: spaces.Space) -> dict[str, Any]:
    """:func:`describe_inputs` for a task with no environment."""
    images: dict[Any, Any] = {key: part for key, part in by_key(observation_space).items() if is_image_space(part)}
    return {"channels_last": [key for key, part in images.items() if not is_image_space_channels_first(part)]}


@dataclass
class Input:
    """
    One part of an observation. Its arrays are flat, and in the order of the policy's space.

    :param key: ``None`` unless the observation is a Dict.
    :param channels_last: Whether the user's images have their axes in another order than ``space``.
    :param low: With ``high``, the range that training saw. For labels and pixels it is the space's.
    :param margin: How far beyond that range is far. It is infinite if no range was recorded.
    """

    key: Any
    space: spaces.Space
    is_amount: bool
    channels_last: bool
    low: np.ndarray
    high: np.ndarray
    margin: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """As the user has it."""
        shape = self.space.shape or ()
        return (*shape[1:], shape[0]) if self.channels_last else shape

    @property
    def has_range(self) -> bool:
        return bool(np.isfinite(self.high - self.low).all())

    def as_given(self, batch: np.ndarray) -> np.ndarray:
        """From the order of the policy's space to the user's."""
        batch = batch.reshape(-1, *self.space.shape or ())
        return np.ascontiguousarray(np.moveaxis(batch, 1, -1)) if self.channels_last else batch


@dataclass
class Controller:
    """
    :param model: A copy that no longer learns, whose ``predict`` the file is held to.
    :param statistics: Those of the ``VecNormalize`` that it was trained under.
    :param names: The user's own, if a table gave them: of the ``observation``, the ``action`` and its ``labels``.
    """

    model: Any
    parts: Parts
    has_masks: bool
    statistics: Statistics
    hold: int
    names: dict[str, list]
    inputs: list[Input] = field(default_factory=list)

    @classmethod
    def of(cls, model: Any, task: dict[str, Any], extremes: np.ndarray, n_readings: float) -> "Controller":
        """:param task: From :func:`describe_inputs`."""
        model = _frozen(model)
        statistics = _statistics(model.observation_space, model.get_vec_normalize_env(), task.get("vec_normalize"))
        found = cls(
            model,
            model.policy.parts(),
            bool(task.get("masks")),
            statistics,
            int(model.action_repeat),
            task.get("names", {}),
        )
        found.inputs += found._inputs(task.get("channels_last", []), seen_ranges(extremes, n_readings), n_readings)
        return found

    def as_raw(self, key: Any, values: np.ndarray) -> np.ndarray:
        """Flat values of a part as the policy sees them, before ``VecNormalize``."""
        mean, std, _ = self.statistics.get(key, (0, 1, 0))
        return np.ravel(mean) + np.ravel(std) * values

    def _inputs(self, channels_last: list[Any], ranges: np.ndarray | None, n_readings: float) -> Iterator[Input]:
        at = 0
        for key, part in self.parts.reader.parts.items():
            low, high = bounds(part.space)
            margin, is_amount = np.full(len(low), math.inf), isinstance(part.space, spaces.Box) and not part.is_image
            if is_amount and ranges is None:
                low, high = -margin, margin
            elif is_amount and ranges is not None:
                low, high = self.as_raw(key, ranges[:, at : at + part.size])
                margin, at = margins(high - low, n_readings), at + part.size
            yield Input(key, part.space, is_amount, key in channels_last, low, high, margin)


def _frozen(model: Any) -> Any:
    """A copy, since another thread may go on learning. A user's subclass may hold things that cannot be copied."""
    frozen, policy = object.__new__(type(model)), copy.copy(model.policy)
    modules = vars(policy)["_modules"]
    vars(policy)["_modules"] = modules | copy.deepcopy({name: modules[name] for name in ("actor", "normalizer")})
    vars(frozen).update(vars(model), policy=policy)
    return frozen


def _statistics(space: spaces.Space, wrapper: VecNormalize | None, is_needed: bool | None) -> Statistics:
    if is_needed and wrapper is None:
        raise ValueError(
            "This model was trained under VecNormalize, and without those statistics the file would act wrongly. "
            "Load the model with env=VecNormalize.load(path, venv), and export again."
        )
    statistics = copy_statistics(wrapper)
    if any(mean.shape != by_key(space)[key].shape for key, (mean, *_) in statistics.items()):
        raise ValueError(
            "A wrapper outside VecNormalize reshapes the observations, so the file could not normalise raw ones. "
            "Train without VecNormalize, since the model normalises for itself, or with it as the outermost wrapper."
        )
    return statistics
