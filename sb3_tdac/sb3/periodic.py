"""A callback that measures something on a schedule, and keeps what it finds."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_tdac.core.errors import check_count
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.callbacks import behaves_as


class PeriodicCallback(BaseCallback):
    """
    Fires at the start and the end of every ``learn``, and in between as ``eval_freq`` says.

    :ivar history: A list for each logged key, and for ``"timesteps"``. A key that comes late begins with NaN.
    """

    def __init__(self, eval_freq: int | Iterable[int], verbose: int = 0) -> None:
        super().__init__(verbose)
        self.eval_freq = (
            sorted({check_count("A step in eval_freq", step, low=0) for step in eval_freq})
            if isinstance(eval_freq, Iterable)
            else check_count("eval_freq", eval_freq)
        )
        self.history: dict[str, list[float]] = {"timesteps": []}

    @abstractmethod
    def _measure(self) -> dict[str, float]: ...

    def next_due(self) -> float:
        """The next ``num_timesteps`` at which it measures. A loop may leave out the calls before that."""
        return self._due if behaves_as(self, PeriodicCallback) else 0

    def _on_training_start(self) -> None:
        self._stride = self.locals.get("timesteps_per_step", self.model.n_envs)
        self._fire()

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._due:
            self._fire()
        return True

    def _on_training_end(self) -> None:
        if self.history["timesteps"][-1] == self.model.num_timesteps:
            if isinstance(self.model, Learner):
                return
            for values in self.history.values():  # PPO and A2C train once more after their last step.
                values.pop()
        self._fire()

    def _fire(self) -> None:
        timesteps = self.model.num_timesteps
        measured = self._measure()
        n_before = len(self.history["timesteps"])
        for key, value in {"timesteps": timesteps, **measured}.items():
            self.history.setdefault(key, [math.nan] * n_before).append(value)
        for key, value in measured.items():
            self.logger.record(key, value)
        self.logger.dump(timesteps)
        step = timesteps // self._stride
        freq = self.eval_freq
        due = (step // freq + 1) * freq if isinstance(freq, int) else next((s for s in freq if s > step), math.inf)
        self._due = due * self._stride


def check_separate(eval_env: Any, env: Any) -> None:
    def members(vector: Any) -> set[int]:
        return {id(vector.unwrapped), *(id(one.unwrapped) for one in getattr(vector.unwrapped, "envs", ()))}

    if eval_env is not None and env is not None and members(eval_env) & members(env):
        raise ValueError(
            "eval_env is the training environment, so evaluating would disturb the run. Make a second one."
        )
