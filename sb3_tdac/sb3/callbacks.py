"""
Running SB3's callbacks. Showing a step costs more than taking it, so calls that would do nothing are left out. SB3's
plain ``EvalCallback`` is made safe on tasks that have masks, or that never end.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    ProgressBarCallback,
)

from sb3_tdac.core.errors import check_count, warn
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, as_tensors, map_batch
from sb3_tdac.sb3.boundary import Boundary, has_masks, mask_reader, takes_masks

_PER_STEP = ("_on_step", "on_step", "update_locals")
_FREQUENCIES = {CheckpointCallback: "save_freq", EvalCallback: "eval_freq", MaskableEvalCallback: "eval_freq"}
_WRAPPERS = {
    "rewards": "gymnasium.wrappers.TransformReward",
    "new_obs": "gymnasium.wrappers.TransformObservation",
    "actions": "gymnasium.wrappers.TransformAction",
    "dones": "a wrapper such as gymnasium.wrappers.TimeLimit",
}

LONGEST_EPISODE = 50_000  # steps of an evaluation in which no episode ends, after which the user is told


class Callbacks:
    """
    Those of one call of ``learn``.

    :param stride: The transitions in one step of the vector environment.
    :ivar root: The one callback that stands for them all.
    """

    def __init__(self, model: BaseAlgorithm, root: BaseCallback, stride: int, progress_bar: bool) -> None:
        self.model, self.root, self.stride = model, root, stride
        self._bar = _Progress()
        if progress_bar:
            self._bar.init_callback(model)
            self.root = CallbackList([root, self._bar])
            self.root.model = model
        self.is_empty = _is_empty(self.root)

    @contextmanager
    def training(self, total_timesteps: int, log_interval: int | None, tb_log_name: str) -> Iterator[None]:
        if log_interval is not None:
            check_count("log_interval", log_interval)
        names = {
            "self": self.model,
            "total_timesteps": total_timesteps,
            "tb_log_name": tb_log_name,
            "log_interval": log_interval,
            "timesteps_per_step": self.stride,
        }
        try:
            self.root.on_training_start(names, globals())
            with guarding_evaluations(self.root, self.model):
                yield
            self.root.on_training_end()
        finally:
            if hasattr(self._bar, "pbar"):
                self._bar.pbar.close()

    def next_due(self) -> float:
        """The first ``num_timesteps`` at which a callback may do anything; 0 if one must see every step."""
        return min(map(self._due, _members(self.root)))

    def skip(self, n_calls: int) -> None:
        """Leave the callbacks as that many idle calls would have."""
        for member in _members(self.root):
            member.n_calls += n_calls
            member.num_timesteps = self.model.num_timesteps
            if member is self._bar:
                self._bar.move()

    def show_step(self, steps: Steps, boundary: Boundary) -> bool:
        """
        Call the callbacks with A2C's ``locals``, and return whether to go on. The step has been learnt from by now, so
        an edit to it, which would change A2C's run, is refused.
        """
        originals = {
            "rewards": steps.rewards,
            "new_obs": boundary.observations,
            "actions": steps.actions,
            "dones": boundary.starts,
        }
        shown = {name: map_batch(np.ndarray.copy, value) for name, value in originals.items()}
        more = {
            "clipped_actions": steps.actions.copy(),
            "obs_tensor": as_tensors(steps.observations, self.model.device),
        }
        self.root.update_locals({**shown, **more, "infos": boundary.infos, "env": boundary.env})
        going = bool(self.root.on_step())
        for name, value in shown.items():
            if _content(value) != _content(originals[name]):
                raise ValueError(
                    f"At step {boundary.n_steps} a callback changed locals[{name!r}], but the step has been learnt "
                    f"from by then, so the change would have no effect. Make it in the environment, with "
                    f"{_WRAPPERS[name]}."
                )
        return going

    def show_episodes(self, episodes: list[tuple[int, dict[str, Any]]]) -> None:
        """
        Show the episodes that ended inside the compiled loop to the callbacks that ask for them.

        :param episodes: Each with its last step, which is counted from the model's ``num_timesteps``.
        """
        first = self.model.num_timesteps
        for member in _members(self.root):
            if getattr(member, "sees_episode_ends", False):
                for step, episode in episodes:
                    self.model.num_timesteps = first + (step + 1) * self.stride
                    member.update_locals({"infos": [{"episode": episode}]})
                    member.on_step()
                    member.n_calls -= 1

    def _due(self, callback: BaseCallback) -> float:
        """One of our own callbacks says so itself."""
        if hasattr(callback, "next_due"):
            return callback.next_due()
        if _is_empty(callback) or behaves_as(callback, CallbackList):
            return math.inf
        for kind, name in _FREQUENCIES.items():
            if behaves_as(callback, kind) and (frequency := getattr(callback, name)) == int(frequency):
                if frequency <= 0:
                    return math.inf
                return self.model.num_timesteps + self.stride * (frequency - callback.n_calls % frequency)
        return 0


class _Progress(ProgressBarCallback):
    """SB3's bar, moved by the model's own count, which also exists without an environment."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first = self.model.num_timesteps

    def _on_step(self) -> bool:
        self.move()
        return True

    def _on_rollout_end(self) -> None:
        self.move()

    def move(self) -> None:
        self.pbar.update(self.model.num_timesteps - self._first - self.pbar.n)

    def next_due(self) -> float:
        return math.inf


def _is_empty(callback: BaseCallback) -> bool:
    return type(callback) is ConvertCallback and callback.callback is None


def behaves_as(callback: BaseCallback, kind: type) -> bool:
    """Whether it does at each step what ``kind`` does, which a subclass need not."""
    return isinstance(callback, kind) and all(
        getattr(type(callback), name) is getattr(kind, name) and name not in vars(callback) for name in _PER_STEP
    )


def _members(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback, and all that it passes every step on to."""
    yield callback
    if isinstance(callback, CallbackList) and behaves_as(callback, CallbackList):
        for member in callback.callbacks:
            yield from _members(member)


def _content(batch: Batch) -> object:
    return map_batch(np.ndarray.tobytes, batch)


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
