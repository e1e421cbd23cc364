"""Finding an environment's action masks, however they are offered."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_tdac.core.checks import MaskCheck
from sb3_tdac.sb3.vec_env import has_attribute

NAME = "action_masks"
_MISNAMED = (
    *("action_mask", "get_action_mask", "get_action_masks", "valid_action_mask", "valid_action_masks"),
    *("actions_mask", "get_mask", "valid_actions", "get_valid_actions", "legal_actions", "get_legal_actions"),
)


def mask_reader(env: VecEnv) -> Callable[[], Any] | None:
    """What gives a mask for each member of the vector, if there are masks."""
    layer = env
    while True:  # A wrapper's own attributes fall through to the vector inside, so look at each layer alone.
        if callable(vars(layer).get(NAME, getattr(type(layer), NAME, None))):
            return getattr(layer, NAME)
        if not isinstance(layer, VecEnvWrapper):
            return partial(env.env_method, NAME) if has_attribute(env, NAME) else None
        layer = layer.venv


def has_masks(env: VecEnv) -> bool:
    """Whether it has masks that its actions can use."""
    return MaskCheck(env.action_space).size > 0 and mask_reader(env) is not None


def warn_if_misnamed(env: VecEnv) -> None:
    if MaskCheck(env.action_space).size and mask_reader(env) is None:
        for name in filter(partial(has_attribute, env), _MISNAMED):
            if isinstance(env.unwrapped, DummyVecEnv) and _needs_arguments(env.get_attr(name, 0)[0]):
                continue
            warnings.warn(
                f"The environment has {name}, but masks are read only from a method called action_masks, so every "
                "action will be tried. If some are forbidden, add that method: it returns a flag for each action.",
                stacklevel=5,
            )
            return


def _needs_arguments(found: Any) -> bool:
    """Such a method is a tool of the environment's, and not the present state's mask."""
    parameters = inspect.signature(found).parameters.values() if inspect.ismethod(found) else ()
    return any(parameter.default is parameter.empty for parameter in parameters)
