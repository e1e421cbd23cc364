"""Learning in a loop that the user drives, such as a plant's own: ``act``, then ``observe``, in turn."""

import copy
import math
import time
from abc import abstractmethod
from collections import deque
from functools import cached_property
from typing import Any, Self

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import configure_logger

from sb3_tdac.core.goal import EPISODE
from sb3_tdac.core.record import CONTINUED, leads_to_restart
from sb3_tdac.core.schedules import ByUpdate
from sb3_tdac.core.spaces import Batch
from sb3_tdac.sb3.algorithm import ROLLOUT_STEPS, Learner
from sb3_tdac.sb3.slips import MESSAGES, Slips, are_equal
from sb3_tdac.sb3.turns import Intake, Turn

MOST_OVERRIDDEN = 0.95  # the share of a rollout's steps above which the user is told


class OwnLoop(Learner):
    """Every argument is checked before anything changes, so a refused call leaves the model as it was."""

    _transient = (*Learner._transient, "_is_logging", "_intake", "_slips")
    _turn: Turn | None = None
    _is_logging = False

    @abstractmethod
    def _observe_one(self, reward: float, following: Batch, ending: int, numbers: list[float]) -> None:
        """Learn from a lone stream's step. After a termination ``following`` is the next episode's first state."""

    @abstractmethod
    def _disown_action(self, done: Any) -> None:
        """The action under way is not the one that was carried out."""

    @abstractmethod
    def _after_act(self) -> None:
        """Warn of anything in the observation for which an action has just been chosen."""

    def act(self, observation: Any, action_masks: Any = None) -> Any:
        """
        Choose an action in a loop of your own. It explores, as ``learn`` does. Carry it out, then call :meth:`observe`.
        It warns if a reading is far outside the range that training has seen.

        :param observation: One raw observation.
        :param action_masks: Which actions are allowed, by sb3-contrib's convention.
        """
        turn = self._turn
        batch, masks = self._intake.for_act(turn, self.num_timesteps + 1, observation, action_masks)
        if turn is None or not self._is_logging:
            turn = self._take_over(batch)
        if self._is_stale:
            self._warn_of_missing_context()
        self._refresh()
        if self._slips.steps_left and (slip := self._slips.review(batch)):
            self._warn_once(slip, MESSAGES[slip])
        if turn.action is not None:
            turn.action, turn.episode_return = None, math.nan
            self._begin_episodes(batch)
        if turn.last_reward is not None:
            reward, turn.last_reward = turn.last_reward, None
            self._learn_from(turn, reward, batch, turn.last_ending, turn.last_numbers)
        turn.action, turn.may_skip = self._act(batch, masks), False
        self._after_act()
        return copy.deepcopy(turn.action[0]) if turn.action.dtype == object else turn.action[0].copy()

    def observe(
        self,
        reward: float,
        next_observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        action: Any = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        """
        Learn from what followed :meth:`act`. After a termination the update waits for the next ``act``.

        If a value is refused, nothing is learnt. Call ``observe`` again with a sound one, or ``act`` to skip the step.

        :param next_observation: At an episode's end, its own last observation.
        :param terminated: Whether the task ended, by a failure or at a goal.
        :param truncated: Whether the episode was cut short, for example by a time limit.
        :param action: What was really done. If it is not what ``act`` chose, the actor gets no credit for the step,
            and a ``history`` holds this one.
        :param info: The numbers that ``per`` and ``limits`` name.
        """
        turn = self._turn
        if turn is None or turn.action is None:
            raise ValueError("observe was called with no action under way, so nothing was learnt. Call act first.")
        given = reward, next_observation, terminated, truncated, action, info
        reward, batch, ending, numbers, done = self._intake.for_observe(turn, self.num_timesteps + 1, self._goal, given)
        if self._is_stale or not self._is_logging:
            self._take_over(batch)
            self._refresh()
        if self._slips.steps_left:
            self._slips.note_outcome(reward, batch, ending == CONTINUED)
        if done is not None:
            turn.n_overridden += 1
            self._disown_action(done)
        turn.action = None
        self._count(turn, reward, ending, numbers)
        if leads_to_restart(ending, self._goal.per == EPISODE):
            turn.last_reward, turn.last_ending, turn.last_numbers = reward, ending, numbers
        else:
            self._learn_from(turn, reward, batch, ending, numbers)

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self.observation_space, self.action_space)

    @cached_property
    def _slips(self) -> Slips:
        return Slips()

    def _learn_from(self, turn: Turn, reward: float, following: Batch, ending: int, numbers: list[float]) -> None:
        self._observe_one(reward, following, ending, numbers)
        if self.num_timesteps % ROLLOUT_STEPS == 0:
            self._review_overrides(turn)
            self._after_rollout()
            self.dump_logs()

    def _review_overrides(self, turn: Turn) -> None:
        share, turn.n_overridden = turn.n_overridden / ROLLOUT_STEPS, 0
        self.logger.record("rollout/overridden_share", share)
        if share > MOST_OVERRIDDEN:
            self._warn_once(
                "overridden",
                f"{share:.0%} of the last {ROLLOUT_STEPS:,} actions were overridden, so the actor is hardly learning. "
                "Any difference from what act chose counts, even rounding or a noisy reading. Pass action to observe "
                "only when something else has taken control; to learn from another controller, use imitate.",
            )

    def _count(self, turn: Turn, reward: float, ending: int, numbers: list[float]) -> None:
        self.num_timesteps += 1
        self._meter.reward += reward
        self._meter.n_steps += 1
        if numbers:
            self._meter.add_numbers(dict(zip(self._goal.names, numbers, strict=True)), ending != CONTINUED)
        turn.episode_return += reward
        turn.episode_length += 1
        if ending != CONTINUED:
            assert self.ep_info_buffer is not None
            if not math.isnan(turn.episode_return):
                seconds = (time.time_ns() - self.start_time) / 1e9
                self.ep_info_buffer.append({"r": turn.episode_return, "l": turn.episode_length, "t": seconds})
            turn.episode_return, turn.episode_length = 0.0, 0

    def _take_over(self, first: Batch) -> Turn:
        """Go over from ``learn``, from a file or from nothing."""
        if not self._is_logging:
            self._start_logging()
        self._warn_of_missing_context()
        if self._turn is None:
            goes_on = self.n_envs == 1 and self._last_obs is not None and are_equal(self._last_obs, first)
            is_midway = goes_on and not np.all(self._last_episode_starts)
            self.n_envs, self._last_obs = 1, None
            self._bind()
            if not goes_on:
                self._begin_episodes(first)
            self._turn = Turn(episode_return=math.nan if is_midway else 0.0)
        return self._turn

    def _hand_back(self) -> None:
        """Leave the user's loop for one of our own. A step that is under way is given up."""
        self._turn, self._is_logging = None, False
        self.n_envs = self.n_envs if self.env is None else self.env.num_envs

    def _start_logging(self) -> None:
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, self._algorithm, not self.num_timesteps)
        if self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self.start_time, self._num_timesteps_at_start, self._is_logging = time.time_ns(), self.num_timesteps, True

    def _warn_of_missing_context(self) -> None:
        for name in self._rate_names:
            if callable(rate := getattr(self, name)) and not isinstance(rate, ByUpdate):
                self._warn_once(
                    f"endless {name}",
                    f"{name} is a schedule over the length of a run, and your own loop has no length, so it stays at "
                    f"{rate(self._current_progress_remaining):g}. Set model.{name} to a number or a ByUpdate.",
                )
        if self._vec_normalize_env is not None or self._last_original_obs is not None:
            self._warn_once(
                "own loop under VecNormalize",
                "This model learns under VecNormalize, which act and observe bypass, so raw values would mislead it. "
                "Pass them through the wrapper's normalize_obs and normalize_reward, or train without the wrapper.",
            )

    def _learn_live(self, *arguments: Any, **keywords: Any) -> Self:
        if self.env is not None:
            self._hand_back()
        return super()._learn_live(*arguments, **keywords)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self.n_envs = self.n_envs if self.env is None else self.env.num_envs
        try:
            super().set_env(env, force_reset)
        finally:
            self.n_envs = 1 if self._turn else self.n_envs

    def _data_to_save(self) -> dict[str, Any]:
        return {**super()._data_to_save(), "_turn": self._turn and dict(vars(self._turn))}

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        turn = data.pop("_turn", None)
        super()._restore(data | {"n_envs": 1} if turn else data, parameters)
        self._turn = turn and Turn(**turn | {"may_skip": True})  # After a restart the step's outcome may be lost.
