"""The SB3 plumbing that both learners share: the loop over an environment, its callbacks and its logs."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import safe_mean

from sb3_tdac.core.errors import DivergenceError, check_count
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import Steps
from sb3_tdac.core.schedules import ByUpdate, rate_at, rates_at
from sb3_tdac.core.spaces import Batch
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.sb3.boundary import Boundary, warn_if_misnamed
from sb3_tdac.sb3.cadence import Progress, members, next_due, skip
from sb3_tdac.sb3.compiled_loop import CompiledLoop, Stretch, loop_obstacle
from sb3_tdac.sb3.configuration import ConfiguredAlgorithm
from sb3_tdac.sb3.evaluations import guarding_evaluations
from sb3_tdac.sb3.meter import Meter
from sb3_tdac.sb3.step_locals import show_step
from tdac_envs.compiler.jit import CompileError

ROLLOUT_STEPS = 1000  # between the rollout events of callbacks, when there are no log dumps to mark them
LONGEST_SILENCE = 0.1  # seconds, so that a progress bar moves on a slow environment


class Learner(ConfiguredAlgorithm):
    """An algorithm that learns from each transition as it comes."""

    _train_keys: ClassVar[tuple[str, ...]]
    _transient = (*ConfiguredAlgorithm._transient, "_boundary", "_compiled_loop", "_last_loop")
    _last_obs: Any
    _boundary: Boundary
    _compiled_loop: CompiledLoop | None = None
    _last_loop: str | None = None
    _goal = Goal()

    def __init__(self, policy: Any, env: GymEnv | str | None, learning_rate: Any, **arguments: Any) -> None:
        super().__init__(policy, env, learning_rate, **arguments)
        # The number of updates since the last dump, and their sums for each of the `train/` keys.
        self._train_sums = np.zeros(1 + len(self._train_keys))
        self._meter = Meter()

    @property
    def active_loop(self) -> str:
        """``"compiled"`` or ``"python"``: the loop of the last ``learn``, or before any, the one that it would pick."""
        return self._last_loop or ("python" if self._loop_obstacle(None) else "compiled")

    @abstractmethod
    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        """The actions to take."""

    @abstractmethod
    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        """Learn from the step that followed :meth:`_act`. After an episode's end ``new_obs`` is the next one's."""

    def _begin_episodes(self, observations: Batch) -> None:
        """Called when the environments have been reset from outside the loop."""

    def _after_rollout(self) -> None:
        """Called before each log dump, or as often if there are none."""

    def _agent_obstacle(self) -> str | None:
        """Why this model cannot act and learn inside the compiled loop, if there is a reason."""
        return f"{type(self).__name__} acts in Python"

    def _agent(self) -> Agent:
        """What the compiled loop calls. Give the same object for as long as it is valid."""
        raise NotImplementedError

    def _longest_stretch(self) -> int:
        """The most steps of the vector that the agent can take before it needs Python again."""
        return 4096

    def _after_stretch(self, stretch: Stretch) -> None:
        """Called after the compiled loop has run, and ``num_timesteps`` has moved on."""

    def _diverged(self) -> DivergenceError:
        raise NotImplementedError

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._flush()
        super().set_env(env, force_reset)
        self._last_loop = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_train_sums", "_meter", "_goal"]

    def _learn_live(
        self,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
        stop_after: int | None = None,
    ) -> Self:
        if self.env is None:
            raise ValueError("This model has no environment to learn from. Call set_env(env) first.")
        total_timesteps = check_count("total_timesteps", total_timesteps, low=0)
        self._bind()
        resets = reset_num_timesteps or self._last_obs is None
        self._boundary = Boundary(self.env, 0 if reset_num_timesteps else self.num_timesteps, goal=self._goal)
        if resets:
            warn_if_misnamed(self.env)
        with self._restart_on_error(), self._boundary.naming_the_step():
            total_timesteps, hooks = self._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name)
            self._last_obs = self._boundary.resume(self._last_obs, self._last_episode_starts)
        if resets:
            self._begin_episodes(self._last_obs)
        end = total_timesteps if stop_after is None else self.num_timesteps + stop_after
        watched = callback is not None or progress_bar
        with self._training(hooks, progress_bar, log_interval, tb_log_name, self.n_envs) as hooks:
            self._choose_loop(hooks)
            going = True
            while going and self.num_timesteps < end:
                hooks.on_rollout_start()
                going = self._rollout(min(end, self._next_dump(log_interval, self.n_envs)), hooks if watched else None)
                self._end_rollout(hooks, log_interval)
        return self

    @contextmanager
    def _training(
        self, hooks: BaseCallback, progress_bar: bool, log_interval: int | None, tb_log_name: str, stride: int
    ) -> Iterator[BaseCallback]:
        if log_interval is not None:
            check_count("log_interval", log_interval)
        bar = Progress()
        if progress_bar:
            bar.init_callback(self)
            hooks = CallbackList([hooks, bar])
            hooks.model = self
        self._move_progress()
        names = {"self": self, "total_timesteps": self._total_timesteps, "tb_log_name": tb_log_name}
        try:
            hooks.on_training_start({**names, "log_interval": log_interval, "timesteps_per_step": stride}, globals())
            with guarding_evaluations(hooks, self):
                yield hooks
            hooks.on_training_end()
        finally:
            if hasattr(bar, "pbar"):
                bar.pbar.close()
            self._flush()

    def _next_dump(self, log_interval: int | None, per_step: int) -> int:
        return self.num_timesteps + int(log_interval or ROLLOUT_STEPS) * per_step

    def _end_rollout(self, hooks: BaseCallback, log_interval: int | None) -> None:
        self._flush()
        self._after_rollout()
        hooks.on_rollout_end()
        if log_interval is not None:
            self.dump_logs()

    def _loop_obstacle(self, hooks: BaseCallback | None) -> str | None:
        if hooks is not None and next_due(hooks, self.num_timesteps, self.n_envs) == 0:
            return "a callback needs to see every step"
        if self.env is None:
            return "there is no environment"
        return self._agent_obstacle() or loop_obstacle(self.env, self._goal.names)

    def _choose_loop(self, hooks: BaseCallback | None) -> None:
        obstacle = self._loop_obstacle(hooks)
        self._last_loop, self._compiled_loop = "python" if obstacle else "compiled", None
        if obstacle and self.verbose:
            print(f"Using the Python loop, because {obstacle}.")

    def _rollout(self, end: int, hooks: BaseCallback | None) -> bool:
        """Step until ``end``. Each step is finished before callbacks see it, since they may predict or save."""
        self._catch_up(hooks)
        while self.num_timesteps < end:
            if self._last_loop == "compiled" and self._run_compiled(end, hooks):
                continue
            if hooks is None:
                self._step()
            else:
                steps = self._step_until_due(end, hooks)
                if not show_step(hooks, steps, self._boundary, self.device):
                    return False
                self._catch_up(hooks)
        return True

    def _step_until_due(self, end: int, hooks: BaseCallback) -> Steps:
        """Showing a step costs more than taking it, so run on to one that a callback may need, and return that."""
        due, n_idle = min(next_due(hooks, self.num_timesteps, self.n_envs), end), 0
        wake = time.monotonic() + LONGEST_SILENCE
        try:
            while True:
                steps = self._step()
                if self.num_timesteps >= due or any(self._boundary.starts.tolist()) or time.monotonic() > wake:
                    return steps
                n_idle += 1
        finally:
            if n_idle:
                skip(hooks, n_idle, self.num_timesteps)

    def _catch_up(self, hooks: BaseCallback | None) -> None:
        """Take up whatever a callback has changed."""
        if hooks is not None or self._is_stale:
            self._refresh()
        assert self.env is not None
        is_new = self.env is not self._boundary.env
        if is_new:
            self._boundary = Boundary(self.env, goal=self._goal)
            self._bind()
        if is_new or self._last_loop is None or (self._last_loop == "compiled" and self._agent_obstacle()):
            self._choose_loop(hooks)
        self._boundary.n_steps = self.num_timesteps
        if self._last_obs is None:
            self._last_obs = self._boundary.reset()
            self._begin_episodes(self._last_obs)
        elif self._last_obs is not self._boundary.observations:
            with self._restart_on_error():
                self._last_obs = self._boundary.resume(self._last_obs, self._last_episode_starts)

    def _step(self) -> Steps:
        """One turn of the Python loop."""
        boundary = self._boundary
        try:
            try:
                steps = boundary.step(self._act(boundary.observations, boundary.masks()))
            finally:
                self.num_timesteps = boundary.n_steps
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()  # type: ignore[assignment]
            self._meter.reward += sum(self._raw_rewards(steps.rewards).tolist())
            self._meter.n_steps += self.n_envs
            if steps.infos or boundary.own_names:
                self._measure_numbers(boundary)
            self._observe(steps, boundary.observations)
        except BaseException:
            self._last_obs = None
            raise
        self._last_obs, self._last_episode_starts = boundary.observations, boundary.starts
        self._move_progress()
        for info in boundary.infos:
            if "episode" in info or "is_success" in info:
                self._update_info_buffer(boundary.infos, boundary.starts)
                break
        return steps

    def _measure_numbers(self, boundary: Boundary) -> None:
        names = {*boundary.own_names, *self._goal.names}
        for info in boundary.infos:
            self._meter.add_numbers({name: np.asarray(info.get(name, math.nan)).item() for name in names})
        self._meter.n_endings += sum(boundary.starts.tolist())

    def _run_compiled(self, end: int, hooks: BaseCallback | None) -> bool:
        """Run up to ``end``, or to the step before a callback's next. False if that is no step at all."""
        now, stride = self.num_timesteps, self.n_envs
        due = end + stride if hooks is None else min(next_due(hooks, now, stride), end + stride)
        n_steps = min(-((now - end) // stride), int(-((now - due) // stride)) - 1, self._longest_stretch())
        if n_steps < 1:
            return False
        try:
            agent = self._agent()
            if self._compiled_loop is None or self._compiled_loop.agent is not agent:
                self._compiled_loop = CompiledLoop(self._boundary, agent)
        except CompileError as error:
            self._fall_back(error)
            self._last_loop = "python"
            return False
        loop = self._compiled_loop
        loop.begin()
        try:
            try:
                loop.run(self._rates_ahead(min(n_steps, loop.longest)))
            finally:
                self._account_for(loop.settle(), hooks)
            if loop.has_diverged:
                raise self._diverged()
        except BaseException:  # Ctrl-C may also come in the middle of the accounts.
            self.num_timesteps, self._last_obs = now + loop.n_taken * stride, None
            raise
        return True

    def _rates_ahead(self, n_steps: int) -> np.ndarray:
        """A row of step sizes for each of the next steps."""
        rates = [(name, getattr(self, name)) for name in self._rate_names]
        if not any(callable(rate) for _, rate in rates):
            return np.full((n_steps, len(rates)), [rate or 0.0 for _, rate in rates], np.float64)
        progress = np.maximum(1 - (self.num_timesteps + self.n_envs * np.arange(n_steps)) / self._total_timesteps, 0)
        return np.stack([rates_at(name, rate or 0, progress, self._n_updates) for name, rate in rates], axis=1)

    def _account_for(self, stretch: Stretch, hooks: BaseCallback | None) -> None:
        first = self.num_timesteps
        listeners = [one for one in members(hooks) if getattr(one, "sees_episode_ends", False)] if hooks else []
        assert self.ep_info_buffer is not None
        for step, episode in stretch.episodes:
            self.ep_info_buffer.append(episode)
            self.num_timesteps = first + (step + 1) * self.n_envs
            for listener in listeners:
                listener.update_locals({"infos": [{"episode": episode}]})
                listener.on_step()
                listener.n_calls -= 1
        self.num_timesteps = self._boundary.n_steps
        self._last_obs, self._last_episode_starts = self._boundary.observations, self._boundary.starts
        self._meter.reward += float(stretch.rewards.astype(np.float32).sum(dtype=np.float64))
        self._meter.n_steps += stretch.rewards.size
        if stretch.numbers:
            self._meter.add_numbers(stretch.numbers)
            self._meter.n_endings += int(np.count_nonzero(stretch.endings))
        self._move_progress()
        self._after_stretch(stretch)
        if hooks is not None:
            skip(hooks, len(stretch.rewards), self.num_timesteps)

    def _move_progress(self) -> None:
        progress = 1 - self.num_timesteps / (self._total_timesteps or 1)
        self._current_progress_remaining = progress if progress > 0 else 0.0

    @property
    def _counts_updates(self) -> bool:
        """Whether any rate depends on the number of updates."""
        return any(isinstance(getattr(self, name), ByUpdate) for name in self._rate_names)

    @contextmanager
    def _restart_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._last_obs = None
            raise

    def _raw_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """The last step's rewards, before any ``VecNormalize`` scaled them."""
        return rewards if self._vec_normalize_env is None else self._vec_normalize_env.get_original_reward()

    def _present_rate(self) -> float:
        return rate_at("learning_rate", self.learning_rate, self._current_progress_remaining, self._n_updates)

    def dump_logs(self) -> None:
        """Write the means since the last dump to the logger."""
        self._flush()
        self.logger.record("train/learning_rate", self._present_rate())
        if self.logger.output_formats or self._custom_logger:  # Else nobody would see the means.
            self._record_logs()
        self.logger.dump(step=self.num_timesteps)
        self._train_sums[:] = 0
        self._meter.clear(self._goal)

    def _record_logs(self) -> None:
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        record = self.logger.record
        if self.ep_info_buffer:
            record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        if self.ep_success_buffer:
            record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        self._meter.write(self.logger, self._goal)
        count, *sums = self._train_sums.tolist()
        for key, total in zip(self._train_keys, sums, strict=True) if count else ():
            record(f"train/{key}", total / count)
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
