"""Where the rows that wait for an update come from: a live environment or a log."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, as_batch, concatenate, map_batch, take
from sb3_tdac.logs.columns import check_column
from sb3_tdac.logs.episodes import Chain
from sb3_tdac.logs.transitions import Transitions, chain_of
from sb3_tdac.tdc.block import Rows

if TYPE_CHECKING:
    from sb3_tdac.tdc.evaluation import PolicyEvaluation

# `estimate` looks at no more than this many rows of a live run, nor at more than this many numbers.
LIVE_EVIDENCE_ROWS = 20_000
EVIDENCE_NUMBERS = 2**24


def _normalizer(model: "PolicyEvaluation") -> VecNormalize | None:
    """``VecNormalize``, unless a wrapper outside it reshapes the observations, which then count as raw."""
    wrapper = model.get_vec_normalize_env()
    return wrapper if wrapper and wrapper.norm_obs and wrapper.observation_space == model.observation_space else None


def as_raw(model: "PolicyEvaluation", seen: Batch) -> Batch:
    """The value network sees what the environment returns, but fixed policies take raw observations."""
    wrapper = _normalizer(model)
    return wrapper.unnormalize_obs(seen) if wrapper else seen


def as_seen(model: "PolicyEvaluation", raw: Batch) -> Batch:
    wrapper = _normalizer(model)
    return wrapper.normalize_obs(raw) if wrapper else raw


class LiveSource:
    """Acts with the behaviour policy, and keeps the steps until they are learnt from."""

    def __init__(self, model: "PolicyEvaluation") -> None:
        self.model, self.n_waiting = model, 0
        self._waiting: list[tuple] = []
        self._recent: deque[Rows] = deque()
        self._n_recent = 0

    def act(self) -> np.ndarray:
        model = self.model
        self._wrapper = _normalizer(model)
        self._seen = map_batch(np.array, model._last_obs)
        self._raw = self._wrapper.get_original_obs() if self._wrapper else self._seen
        self._actions = model._behavior.act(self._raw, model._streams["acting"])
        return self._actions.copy()

    def add(self, step: Steps) -> None:
        model, seen, dones, ended = self.model, step.next_observations, step.endings > 0, step.terminations
        raw = self._wrapper.get_original_obs() if self._wrapper else seen
        if True in dones.tolist():
            raw = map_batch(lambda last, now: np.where(dones, last.T, now.T).T, as_raw(model, seen), raw)
        rewards = model._raw_rewards(step.rewards)
        steps = [model.num_timesteps - model.n_envs] * model.n_envs
        self._waiting.append((self._raw, self._actions, rewards.copy(), raw, ended, self._seen, seen, steps))
        self.n_waiting += model.n_envs

    def take(self, most: int) -> tuple[Rows, np.ndarray]:
        """The rows that wait, which are never many more than ``most``, and the number of steps before each."""
        *columns, steps = (concatenate(list(column)) for column in zip(*self._waiting, strict=True))
        self.discard()
        rows = Rows(*columns)
        self._recent.append(rows)
        self._n_recent += len(steps)
        limit = min(LIVE_EVIDENCE_ROWS, EVIDENCE_NUMBERS // self.model._network.encoder.size)
        while self._n_recent - len(self._recent[0].rewards) >= limit:
            self._n_recent -= len(self._recent.popleft().rewards)
        return rows, steps

    def discard(self) -> None:
        self._waiting, self.n_waiting = [], 0

    def evidence(self) -> Chain | None:
        """The latest rows. Episodes are told apart by where the rows join up."""
        if not self._recent:
            return None
        columns = [concatenate(list(column)) for column in list(zip(*self._recent, strict=True))[:5]]
        return Chain(*columns, truncations=np.zeros(self._n_recent, bool))  # type: ignore[misc]


class LogSource:
    """Counts the updates that are due, and draws their rows only when they are applied."""

    def __init__(self, model: "PolicyEvaluation", log: Transitions, sequential: bool) -> None:
        self.model, self.log, self.sequential, self.n_waiting = model, log, sequential, 0
        self._observations, self._next_observations = (
            check_column(name, getattr(log, name), model.observation_space, finite=False)
            for name in ("observations", "next_observations")
        )
        self._actions = check_column("actions", log.actions, model.action_space, finite=False)
        log._check_probabilities(model.action_space)

    def take(self, most: int) -> tuple[Rows, np.ndarray]:
        model, size, n_rows = self.model, len(self.log), min(most, self.n_waiting)
        offsets = np.arange(n_rows)
        if self.sequential:
            known_size, position = model._log_position
            indices = (offsets + (position if known_size == size else 0)) % size
            model._log_position = size, int(indices[-1] + 1) % size
        else:
            indices = (model._streams["rows"].random(n_rows) * size).astype(np.int64)
        steps = model.num_timesteps - self.n_waiting + offsets
        self.n_waiting -= n_rows
        return self._rows(indices), steps

    def discard(self) -> None:
        self.model.num_timesteps -= self.n_waiting
        self.n_waiting = 0

    def evidence(self) -> Chain:
        checked = {"observations": self._observations, "next_observations": self._next_observations}
        return chain_of(self.log)._replace(actions=self._actions, **checked)

    def _rows(self, indices: np.ndarray) -> Rows:
        model, log = self.model, self.log
        raw, next_raw = (
            as_batch(take(column, indices), model.observation_space)
            for column in (self._observations, self._next_observations)
        )
        logged = None if model.behavior_policy is not None else log.behavior_log_probs
        return Rows(
            *(raw, self._actions[indices], log.rewards[indices], next_raw, log.terminations[indices]),
            *(as_seen(model, raw), as_seen(model, next_raw), None if logged is None else logged[indices]),
        )
