"""The SB3 plumbing that both learners share: construction, seeds, backends and the loop over an environment."""

import math
import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import check_choice, check_count, check_range
from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.randomness import GLOBAL_GENERATOR_LOCK, make_streams, torch_seed
from sb3_tdac.core.schedules import rate_at
from sb3_tdac.core.spaces import Batch, check_spaces
from sb3_tdac.core.step_rules import STEP_RULES
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.sb3.saving import SavingAlgorithm
from sb3_tdac.sb3.vec_env import lean_vec_env

ROLLOUT_STEPS = 1000  # between the rollout events of callbacks, when there are no log dumps to mark them


class Progress(ProgressBarCallback):
    """SB3's bar, moved by the model's own count, which also exists without an environment."""

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self.model._num_timesteps_at_start - self.pbar.n)
        return True


class Learner(SavingAlgorithm):
    """An algorithm with two backends that learns from each transition as it comes."""

    _rate_names: ClassVar[tuple[str, ...]]
    _train_keys: ClassVar[tuple[str, ...]]
    _last_obs: Any
    _learner: Any
    backend: str
    step_rule: str
    projection_radius: float | None
    gamma: float

    def __init__(self, policy: Any, env: GymEnv | str | None, learning_rate: Any, **arguments: Any) -> None:
        if env is not None:
            env = maybe_make_env(env, arguments["verbose"])
            check_spaces(env.observation_space, env.action_space)
        self._device_is_auto = arguments["device"] == "auto"
        arguments["policy_kwargs"] = dict(arguments["policy_kwargs"] or {})
        super().__init__(policy, env, learning_rate, support_multi_env=True, **arguments)
        self._streams: dict[str, np.random.Generator] = {}
        self._reported_obstacle = ""
        # The number of updates since the last dump, and their sums for each of the `train/` keys.
        self._train_sums = np.zeros(1 + len(self._train_keys))
        self._reward_sum, self._reward_count = 0.0, 0

    @property
    def active_backend(self) -> str:
        """``"compiled"`` or ``"torch"``: the one that runs."""
        return self._learner.backend

    @abstractmethod
    def _make_learner(self, compiled: bool) -> Any:
        """Bind a backend to the current weights and settings; raise ``Unsupported`` if the kernels cannot."""

    @abstractmethod
    def _act(self) -> np.ndarray:
        """The actions to take at ``_last_obs``."""

    @abstractmethod
    def _observe(self, new_obs: Batch, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]) -> None:
        """Learn from the step that followed :meth:`_act`."""

    def _begin_episodes(self) -> None:
        """Called when the environments have been reset from outside the loop."""

    def _flush(self) -> None:
        """Apply any updates that are waiting."""

    def _check_arguments(self) -> None:
        check_choice("backend", self.backend, ("auto", "compiled", "torch"))
        check_choice("step_rule", self.step_rule, STEP_RULES)
        check_range("gamma", self.gamma, 0, 1)
        if self.projection_radius not in (None, math.inf):
            check_range("projection_radius", self.projection_radius)
        for name in self._rate_names:
            if getattr(self, name) is not None:
                rate_at(name, getattr(self, name), 1.0, self._n_updates)

    def _build_policy(self, **arguments: Any) -> Any:
        if not self._streams:
            self.set_random_seed(self.seed)
        self._setup_lr_schedule()
        for name in sorted(arguments.keys() & self.policy_kwargs.keys()):
            raise ValueError(f"policy_kwargs holds {name}, which the model sets itself. Remove it from there.")
        with torch_seed(self._weight_seed):
            policy = self.policy_class(
                self.observation_space, self.action_space, self.lr_schedule, **arguments, **self.policy_kwargs
            )
        # One transition at a time through a small network is faster on the CPU than on any accelerator.
        if self._device_is_auto and not any(isinstance(module, torch.nn.Conv2d) for module in policy.modules()):
            self.device = torch.device("cpu")
        self._encoder: Encoder = policy._encoder  # type: ignore[assignment]
        policy.set_training_mode(False)
        return policy.to(self.device)

    def _build_optimizer(self, policy: Any, *networks: torch.nn.Module) -> None:
        if policy.optimizer_class is not None:
            groups = [{"params": list(network.parameters())} for network in networks]
            policy.optimizer = policy.optimizer_class(groups, lr=1e-3, **policy.optimizer_kwargs)

    def _bind(self) -> None:
        """Choose the backend anew, since the user may have changed weights, modules or settings."""
        self._check_arguments()
        self._state.follow(self.policy)
        if self.backend != "torch":
            try:
                if self.policy.optimizer_class is not None:
                    raise Unsupported("policy_kwargs has an optimizer_class", obvious=True)
                self._learner = self._make_learner(compiled=True)
                return
            except Unsupported as obstacle:
                self._report(obstacle)
        self._learner = self._make_learner(compiled=False)

    def _report(self, obstacle: Unsupported) -> None:
        if self.backend == "compiled":
            raise ValueError(f"The compiled backend cannot run this model: {obstacle.reason}. Use backend='auto'.")
        if obstacle.reason != self._reported_obstacle:
            self._reported_obstacle = obstacle.reason
            message = f"Using the torch backend, which is much slower, because {obstacle.reason}."
            if not obstacle.obvious:
                warnings.warn(f"{message} Pass backend='torch' to accept that.", stacklevel=5)
            elif self.verbose:
                print(message)

    def _refresh(self) -> None:
        """Take up whatever a callback has changed."""
        if not all(map(FlatWeights.is_bound, self._learner.flats)):
            self._bind()

    @property
    def _radius(self) -> float:
        return math.inf if self.projection_radius is None else float(self.projection_radius)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Restart the model's own generators; given a seed, also the global ones and the environment's, as in SB3."""
        if seed is None and self._streams:
            return
        with GLOBAL_GENERATOR_LOCK:
            super().set_random_seed(None if seed is None else check_count("seed", seed, low=0))
        self._streams = make_streams(np.random.randint(2**31) if seed is None else int(seed))
        self._weight_seed = int(self._streams["weights"].integers(2**63))

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, str):
            env = maybe_make_env(env, verbose)
        if isinstance(env, gym.Env):
            env = lean_vec_env(env, monitor_wrapper)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_learner", "_encoder", "_device_is_auto", "_train_sums", "lr_schedule"]
        return [*super()._excluded_save_params(), *rebuilt]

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
        if self.env.has_attr("action_masks"):
            warnings.warn(f"{type(self).__name__} does not use action_masks(): it may take any action.", stacklevel=3)
        total_timesteps = check_count("total_timesteps", total_timesteps, low=0)
        resets = reset_num_timesteps or self._last_obs is None
        total_timesteps, hooks = self._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name)
        with self._restart_on_error():
            self._encode_checked(self._last_obs)
        self._bind()
        if resets:
            self._begin_episodes()
        end = total_timesteps if stop_after is None else self.num_timesteps + stop_after
        watched = callback is not None or progress_bar
        with self._training(hooks, progress_bar, log_interval, tb_log_name, self.n_envs) as hooks:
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
        self._current_progress_remaining = 1 - self.num_timesteps / max(self._total_timesteps, 1)
        names = {"self": self, "total_timesteps": self._total_timesteps, "tb_log_name": tb_log_name}
        try:
            hooks.on_training_start({**names, "log_interval": log_interval, "timesteps_per_step": stride}, globals())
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
        hooks.on_rollout_end()
        if log_interval is not None:
            self.dump_logs()

    def _rollout(self, end: int, hooks: BaseCallback | None) -> bool:
        """Step until ``end``. Each step is finished before callbacks see it, since they may predict or save."""
        self._refresh()
        while self.num_timesteps < end:
            env: Any = self.env
            if self._last_obs is None:  # A callback has called set_env.
                self._last_obs = env.reset()
                self._begin_episodes()
            try:
                actions = self._act()
                new_obs, rewards, dones, infos = env.step(actions)
                self.num_timesteps += self.n_envs
                self._count_rewards(rewards)
                self._observe(new_obs, rewards, dones, infos)
            except BaseException:
                self._last_obs = None
                raise
            self._last_obs, self._last_episode_starts = new_obs, dones
            progress = 1 - self.num_timesteps / self._total_timesteps
            self._current_progress_remaining = progress if progress > 0 else 0.0
            self._update_info_buffer(infos, dones)
            if hooks is not None:
                step = {"actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                hooks.update_locals(step)
                if not hooks.on_step():
                    return False
                self._refresh()
        return True

    @contextmanager
    def _restart_on_error(self) -> Iterator[None]:
        try:
            yield
        except ValueError:
            self._last_obs = None
            raise

    def _raw_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """The last step's rewards, before any ``VecNormalize`` scaled them."""
        return rewards if self._vec_normalize_env is None else self._vec_normalize_env.get_original_reward()

    def _count_rewards(self, rewards: np.ndarray) -> None:
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()  # type: ignore[assignment]
        total = sum(self._raw_rewards(rewards).tolist())
        if not math.isfinite(total):
            raise self._not_finite("a reward", total)
        self._reward_sum += total
        self._reward_count += self.n_envs

    def _encode_checked(self, observations: Batch) -> np.ndarray:
        encoded = self._encoder(observations)
        flat = encoded.ravel()
        if not math.isfinite(flat.dot(flat)):
            raise self._not_finite("an observation", flat[np.argmax(np.abs(flat))])
        return encoded

    def _not_finite(self, what: str, value: float) -> ValueError:
        return ValueError(
            f"At step {self.num_timesteps} the environment returned {what} with the value {value} (NaN or infinite), "
            "so that step was not learnt from. The model is intact: fix the environment and call learn again."
        )

    def dump_logs(self) -> None:
        """Write the means since the last dump to the logger."""
        self._flush()
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        record = self.logger.record
        if self.ep_info_buffer:
            record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        if self.ep_success_buffer:
            record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        if self._reward_count:
            record("rollout/reward_per_step", self._reward_sum / self._reward_count)
        count, *sums = self._train_sums.tolist()
        for key, total in zip(self._train_keys, sums, strict=True) if count else ():
            record(f"train/{key}", total / count)
        progress = self._current_progress_remaining
        record("train/learning_rate", rate_at("learning_rate", self.learning_rate, progress, self._n_updates))
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)
        self._train_sums[:] = 0
        self._reward_sum, self._reward_count = 0.0, 0
