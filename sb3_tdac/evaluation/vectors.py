"""The totals of a run on a vector of environments, by which the evaluation callback and ``compare`` score a goal."""

import math

import numpy as np

from sb3_tdac.core.goal import EPISODE, Goal
from sb3_tdac.evaluation.schedule import LONG_EPISODE
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.kernels.futures import EPISODES, NUMBERS, STEPS
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.scoring import N_BATCHES


class Tally:
    """
    It watches ``scoring.score``. Per episode only whole episodes count, so each environment goes on to the end of one.

    :param n_episodes: The least that each environment must then finish.
    """

    def __init__(self, goal: Goal, n_episodes: int = 1) -> None:
        self.goal, self._n_episodes = goal, n_episodes

    def begin(self, boundary: Boundary, length: int) -> None:
        self._names = tuple(dict.fromkeys((*boundary.own_names, *self.goal.names)))
        self._length, self._n_steps, self._left = length, 0, np.full(boundary.n_envs, self._n_episodes)
        self._longest = max(length, 10 * LONG_EPISODE)
        self._is_open = np.full(boundary.n_envs, self.goal.per == EPISODE)
        self._pending, self._rows = np.zeros((boundary.n_envs, NUMBERS + len(self._names))), list[np.ndarray]()

    def add(self, rewards: np.ndarray, boundary: Boundary) -> None:
        self._n_steps += 1
        for pending, reward, has_ended, info in zip(
            self._pending, rewards, boundary.starts, boundary.infos, strict=True
        ):
            pending[: EPISODES + 1] += reward, 1, has_ended
            pending[NUMBERS:] += [np.asarray(info.get(name, math.nan)).item() for name in self._names]
        if self.goal.per == EPISODE:
            self._end_episodes(np.flatnonzero(boundary.starts & self._is_open))
        elif self._n_steps * N_BATCHES // self._length > (self._n_steps - 1) * N_BATCHES // self._length:
            self._rows.append(self._pending.sum(0))
            self._pending[:] = 0

    def wants_more(self) -> bool:
        if self._pending[self._is_open, STEPS].max(initial=0) > self._longest:
            raise ValueError(
                f"per is 'episode', but an episode has not ended in {self._longest:,} steps, so it has "
                "no return. Wrap the environment in a TimeLimit, or use per='step'."
            )
        return bool(self._is_open.any())

    def score(self) -> Score:
        return Score(np.array(self._rows), self._names, self.goal)

    def _end_episodes(self, ended: np.ndarray) -> None:
        self._rows += list(self._pending[ended])
        self._pending[ended], self._left[ended] = 0, self._left[ended] - 1
        self._is_open[ended] = (self._left[ended] > 0) | (self._n_steps < self._length)
