"""What a learner logs: the means of its rewards, of named numbers and of its updates, between log dumps."""

import math
import time
from collections.abc import Mapping

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import safe_mean

from sb3_tdac.core.goal import EPISODE, STEP, Goal


class Meter:
    """:ivar train_sums: The number of updates, and then their sum for each of ``train_keys``. The engine adds to it."""

    def __init__(self, train_keys: tuple[str, ...]) -> None:
        self.train_keys = train_keys
        self.train_sums = np.zeros(1 + len(train_keys))
        self.n_steps = self.n_endings = 0
        self.reward = 0.0
        self.numbers: dict[str, float] = {}

    def add_numbers(self, totals: Mapping[str, float], n_endings: int) -> None:
        self.n_endings += n_endings
        for name, total in totals.items():
            self.numbers[name] = self.numbers.get(name, 0.0) + total

    def add_infos(self, infos: list[dict], names: set[str], n_endings: int) -> None:
        totals = {name: sum(np.asarray(info.get(name, math.nan)).item() for info in infos) for name in names}
        self.add_numbers(totals, n_endings)

    def write(self, logger: Logger, goal: Goal) -> None:
        """Named numbers are counted per the goal's unit, and a duration per step."""
        if self.n_steps:
            logger.record("rollout/reward_per_step", self.reward / self.n_steps)
        if span := {STEP: self.n_steps, EPISODE: self.n_endings}.get(goal.per, self.numbers.get(goal.per)):
            if goal.duration:
                logger.record(f"rollout/reward_per_{goal.per}", self.reward / span)
            for name, total in self.numbers.items():
                logger.record(f"info/{name}", total / (self.n_steps if name == goal.duration else span))
        n_updates, *sums = self.train_sums.tolist()
        if n_updates:
            for key, total in zip(self.train_keys, sums, strict=True):
                logger.record(f"train/{key}", total / n_updates)

    def clear(self, goal: Goal) -> None:
        """Sums that are counted per episode wait for one to end."""
        if goal.per != EPISODE or self.n_endings:
            self.numbers = {}
        self.n_steps = self.n_endings = 0
        self.reward = self.train_sums[:] = 0.0


def write_progress(model: BaseAlgorithm, n_updates: int, first_step: int) -> None:
    """The keys that SB3's own algorithms log."""
    record = model.logger.record
    if model.ep_info_buffer:
        record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in model.ep_info_buffer]))
        record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in model.ep_info_buffer]))
    if model.ep_success_buffer:
        record("rollout/success_rate", safe_mean(model.ep_success_buffer))
    seconds = max((time.time_ns() - model.start_time) / 1e9, 1e-9)
    record("train/n_updates", n_updates, exclude="tensorboard")
    record("time/fps", int((model.num_timesteps - first_step) / seconds))
    record("time/time_elapsed", int(seconds), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
