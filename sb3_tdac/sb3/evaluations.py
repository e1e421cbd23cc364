"""Making SB3's plain ``EvalCallback`` safe on tasks that have masks, or that never end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_tdac.core.errors import warn
from sb3_tdac.sb3.boundary import has_masks, mask_reader
from tdac_envs.stdlib import signature

LONGEST_EPISODE = 50_000  # steps of an evaluation in which no episode ends, after which the user is told


def parameters_of(function: Any) -> Mapping[str, Parameter]:
    try:
        return signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def takes_masks(model: Any) -> bool:
    return "action_masks" in parameters_of(model.predict)


class _GuardedModel:
    """Stands in for the model inside one callback. Its ``predict`` knows that callback's environment."""

    def __init__(self, model: Any, callback: EvalCallback) -> None:
        needs_masks = takes_masks(model) and has_masks(callback.eval_env)
        needs_masks &= not isinstance(callback, MaskableEvalCallback)
        vars(self).update(_model=model, _read_masks=mask_reader(callback.eval_env) if needs_masks else None, _n_steps=0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, *more: Any, **named: Any) -> Any:
        goes_on = episode_start is not None and not np.any(episode_start)
        vars(self)["_n_steps"] = self._n_steps + 1 if goes_on else 0
        if self._n_steps == LONGEST_EPISODE:
            warn(
                f"EvalCallback has run {LONGEST_EPISODE:,} steps and no episode has ended, so it may never return. "
                "Give its environment a time limit, or use sb3_tdac's AverageRewardEvalCallback, which needs none.",
                "endless_episode",
            )
        if self._read_masks is not None and episode_start is not None:  # which `evaluate_policy` always passes
            named.setdefault("action_masks", self._read_masks())
        return self._model.predict(observation, state, episode_start, *more, **named)


def _evaluations(callback: BaseCallback | None) -> Iterator[EvalCallback]:
    if isinstance(callback, EvalCallback):
        yield callback
    for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
        if isinstance(child, BaseCallback):
            yield from _evaluations(child)


@contextmanager
def guarding_evaluations(hooks: BaseCallback, model: Any) -> Iterator[None]:
    callbacks = [callback for callback in _evaluations(hooks) if getattr(callback, "model", None) is model]
    for callback in callbacks:
        callback.model = _GuardedModel(model, callback)  # type: ignore[assignment]
    try:
        yield
    finally:
        for callback in callbacks:
            callback.model = model
