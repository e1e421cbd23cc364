"""When callbacks must run, so that a loop can leave out the calls at which they would do nothing."""

import math
from collections.abc import Iterator

from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    ProgressBarCallback,
)

_PER_STEP = ("_on_step", "on_step", "update_locals")
_FREQUENCIES = {CheckpointCallback: "save_freq", EvalCallback: "eval_freq", MaskableEvalCallback: "eval_freq"}


class Progress(ProgressBarCallback):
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


def behaves_as(callback: BaseCallback, kind: type) -> bool:
    """Whether it does at each step what ``kind`` does, which a subclass need not."""
    return isinstance(callback, kind) and all(
        getattr(type(callback), name) is getattr(kind, name) and name not in vars(callback) for name in _PER_STEP
    )


def members(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback, and all that it passes every step on to."""
    yield callback
    if isinstance(callback, CallbackList) and behaves_as(callback, CallbackList):
        for member in callback.callbacks:
            yield from members(member)


def next_due(callback: BaseCallback, now: int, stride: int) -> float:
    """
    The first ``num_timesteps`` at which a callback may do anything; 0 if it must see every step. One of ours says so
    itself, in a method of this name.

    :param stride: Transitions in one step of the vector environment.
    """
    return min(_own_due(member, now, stride) for member in members(callback))


def _own_due(callback: BaseCallback, now: int, stride: int) -> float:
    if hasattr(callback, "next_due"):
        return callback.next_due()
    for kind, name in _FREQUENCIES.items():
        if behaves_as(callback, kind):
            frequency = getattr(callback, name)
            if frequency != int(frequency):
                return 0
            return now + stride * (frequency - callback.n_calls % frequency) if frequency > 0 else math.inf
    is_empty = type(callback) is ConvertCallback and callback.callback is None
    return math.inf if is_empty or behaves_as(callback, CallbackList) else 0


def skip(callback: BaseCallback, n_calls: int, now: int) -> None:
    """Leave the callbacks as that many idle calls would have."""
    for member in members(callback):
        member.n_calls += n_calls
        member.num_timesteps = now
        if isinstance(member, Progress):
            member.move()
