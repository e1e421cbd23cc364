"""The rows that wait for an update. They never depend on what has been learnt, so they can be prepared in blocks."""

from collections import deque
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, concatenate
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.tdc.block import Recipe
from sb3_tdac.tdc.engine import Block, Rows

# `estimate` looks at no more than this many rows of a live run, nor at more than this many numbers.
LIVE_EVIDENCE_ROWS = 20_000
EVIDENCE_NUMBERS = 2**24


def normalizer_of(model: BaseAlgorithm) -> VecNormalize | None:
    """``VecNormalize``, unless a wrapper outside it reshapes the observations, which then count as raw."""
    wrapper = model.get_vec_normalize_env()
    return wrapper if wrapper and wrapper.norm_obs and wrapper.observation_space == model.observation_space else None


def as_raw(model: BaseAlgorithm, seen: Batch) -> Batch:
    """The value network sees what the environment returns, but fixed policies take raw observations."""
    wrapper = normalizer_of(model)
    return wrapper.unnormalize_obs(seen) if wrapper else seen


def as_seen(model: BaseAlgorithm, raw: Batch) -> Batch:
    wrapper = normalizer_of(model)
    return wrapper.normalize_obs(raw) if wrapper else raw


class Due(NamedTuple):
    """
    Rows to apply now.

    :param first: Where they begin in ``block`` and ``steps``.
    :param clock: The number of steps taken before each, which sets the progress of schedules.
    """

    block: Block
    steps: Steps
    first: int
    clock: np.ndarray


class LiveSource:
    """Keeps an environment's steps until they are learnt from, and the latest of them for longer."""

    def __init__(self, observation_size: int) -> None:
        self.n_waiting, self._most_recent = 0, max(min(LIVE_EVIDENCE_ROWS, EVIDENCE_NUMBERS // observation_size), 1)
        self._waiting: list[Rows] = []
        self._recent: deque[Steps] = deque()
        self._n_recent = self._first_step = 0

    def add(self, rows: Rows, now: int) -> None:
        """:param now: The number of steps so far, with these."""
        if not self._waiting:
            self._first_step = now - len(rows.steps.rewards)
        self._waiting.append(rows)
        self.n_waiting += len(rows.steps.rewards)

    def take(self, recipe: Recipe) -> Due:
        parts, seen, next_seen, _ = zip(*self._waiting, strict=True)
        self.discard()
        steps = parts[0] if len(parts) == 1 else Steps.join(list(parts))
        rows = Rows(steps, steps.observations, steps.next_observations)
        if seen[-1] is not parts[-1].observations:
            rows = Rows(steps, concatenate(list(seen)), concatenate(list(next_seen)))
        block = recipe.block(rows)
        self._recent.append(steps)
        self._n_recent += len(steps.rewards)
        while self._n_recent - len(self._recent[0].rewards) >= self._most_recent:
            self._n_recent -= len(self._recent.popleft().rewards)
        return Due(block, steps, 0, self._first_step + np.arange(len(steps.rewards)) - steps.streams)

    def discard(self) -> None:
        self._waiting, self.n_waiting = [], 0

    def evidence(self) -> Transitions | None:
        """The latest rows, one environment's after another's."""
        if not self._recent:
            return None
        parts = [part._replace(infos=None) for part in self._recent]
        if any(part.masks is None for part in parts):
            parts = [part for part in parts if (part.masks is None) == (parts[-1].masks is None)]
        steps = Steps.join(parts).take(slice(-self._most_recent, None))
        steps = steps.take(np.argsort(steps.streams, kind="stable"))
        starts = steps.starts | (np.diff(steps.streams, prepend=-1) != 0)
        names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
        log = Transitions(**{name: getattr(steps, name) for name in names}, episode_starts=starts)
        log.episode_ids, log.action_masks = starts.cumsum(), steps.masks
        return log
