"""The base class of every learner: its settings, the engine that is bound to them, and the loop of ``learn``."""

import copy
import math
import os
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, check_for_correct_spaces

from sb3_tdac.core.errors import check_choice, check_count, check_range, warn
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, check_spaces
from sb3_tdac.core.state import GLOBAL_GENERATOR_LOCK, make_streams, torch_seed
from sb3_tdac.core.step_rules import rate_at, rates_at
from sb3_tdac.core.weights import Watch
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.sb3 import saving
from sb3_tdac.sb3.boundary import Boundary, warn_if_misnamed
from sb3_tdac.sb3.callbacks import Callbacks
from sb3_tdac.sb3.compiled_loop import CompiledLoop, Stretch, loop_obstacle
from sb3_tdac.sb3.meter import Meter, write_progress
from sb3_tdac.sb3.policy import pitfalls
from sb3_tdac.sb3.vec_env import check_not_gymnasium_vector, wrap_env
from tdac_envs.compiler.jit import CompileError, unavailable

ROLLOUT_STEPS = 1000  # between the rollout events of callbacks, when there are no log dumps to mark them
LONGEST_SILENCE = 0.1  # seconds, so that a progress bar moves on a slow environment
_EPISODE_BUFFERS = ("ep_info_buffer", "ep_success_buffer")


class Setting:
    """An attribute that tells its model before it changes. Reading it costs nothing more than usual."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: "Learner", value: Any) -> None:
        if self.name in vars(model):
            model._on_change(self.name, value)
        vars(model)[self.name] = value


class Learner(BaseAlgorithm):
    """
    An SB3 algorithm that feeds transitions to an *engine*, which owns the weights and knows nothing of SB3. Whatever a
    user changes is honoured from the next step on, or refused.

    :cvar _algorithm: The name under which files are saved.
    :cvar _train_keys: What the engine logs under ``train/``.
    :cvar _settings: The attributes that may change at any time, as may those of ``_rate_names``. ``_fixed_settings``
        shape the networks, and may not.
    :cvar _transient: The attributes that are neither saved nor copied.
    :ivar _state: A ``LearnerState``: the tensors, besides the policy's, that the engine needs in order to go on.
    """

    _algorithm: ClassVar[str]
    _train_keys: ClassVar[tuple[str, ...]]
    _rate_names: ClassVar[tuple[str, ...]]
    _settings: ClassVar[tuple[str, ...]] = ("gamma", "backend")
    _fixed_settings: ClassVar[tuple[str, ...]] = ("normalize_observations", "normalize_rewards")
    _transient: ClassVar[tuple[str, ...]] = (
        *("_bound_engine", "_watch", "_is_stale", "_compile_error", "_reported_obstacle"),
        *("_boundary", "_compiled_loop", "_last_loop"),
    )
    _takes_composite_actions: ClassVar[bool] = False

    backend: str
    gamma: float
    _state: Any
    _last_obs: Any
    _goal = Goal()
    _bound_engine: Any = None
    _is_stale = False
    _compile_error: str | None = None
    _reported_obstacle = ""
    _compiled_loop: CompiledLoop | None = None
    _last_loop: str | None = None

    def __init_subclass__(cls) -> None:
        for name in (*getattr(cls, "_rate_names", ()), *cls._settings, *cls._fixed_settings):
            if not hasattr(cls, name):
                setattr(cls, name, Setting(name))

    def __init__(self, policy: Any, env: GymEnv | str | None, learning_rate: Any, **arguments: Any) -> None:
        if env is not None:
            env = maybe_make_env(env, arguments["verbose"])
            check_not_gymnasium_vector(env)
            check_spaces(env.observation_space, env.action_space, self._takes_composite_actions)
        self._device_is_auto = arguments["device"] == "auto"
        arguments["policy_kwargs"] = dict(arguments["policy_kwargs"] or {})
        super().__init__(policy, env, learning_rate, support_multi_env=True, **arguments)
        self._streams: dict[str, np.random.Generator] = {}
        self._warned: list[str] = []
        self._meter = Meter(self._train_keys)

    # What a learner supplies

    @abstractmethod
    def _make_engine(self, compiled: bool) -> Any:
        """Bind a backend to the current weights and settings; raise ``Unsupported`` if the kernels cannot."""

    @abstractmethod
    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        """The actions to take."""

    @abstractmethod
    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        """Learn from the step that followed :meth:`_act`. After an episode's end ``new_obs`` is the next one's."""

    @abstractmethod
    def _agent(self) -> Agent:
        """What the compiled loop calls in place of those two. Give the same object for as long as it is valid."""

    @abstractmethod
    def _longest_stretch(self) -> int:
        """The most steps of the vector that the compiled loop may take before it returns to Python."""

    @abstractmethod
    def _after_stretch(self, stretch: Stretch) -> None:
        """Called after the compiled loop has run, and ``num_timesteps`` has moved on."""

    @abstractmethod
    def _diverged(self) -> ValueError:
        """The error for a step that the engine has refused."""

    def _agent_obstacle(self) -> str | None:
        """Why this model cannot act and learn inside the compiled loop, if there is a reason."""
        return None if self.active_backend == "compiled" else "the model runs on the torch backend"

    def _begin_episodes(self, observations: Batch) -> None:
        """Called when the environments have been reset from outside the loop."""

    def _after_rollout(self) -> None:
        """Called before each log dump, or as often if there are none."""

    def _flush(self) -> None:
        """Apply any updates that are waiting."""

    # Settings, and the engine that is bound to them

    @property
    def active_backend(self) -> str:
        """``"compiled"`` or ``"torch"``: the one that runs."""
        return self._engine.backend

    @property  # type: ignore[override]
    def lr_schedule(self) -> Schedule:
        """``learning_rate`` as a function. SB3's users replace this to change the rate, so that sets the rate."""
        return FloatSchedule(self.learning_rate)

    @lr_schedule.setter
    def lr_schedule(self, schedule: Schedule) -> None:
        self.learning_rate = schedule.value_schedule if isinstance(schedule, FloatSchedule) else schedule

    def _setup_lr_schedule(self) -> None:
        """``lr_schedule`` always follows ``learning_rate``."""

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._flush()
        super().set_env(env, force_reset)
        self._last_loop = None

    _wrap_env = staticmethod(wrap_env)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Restart the model's own generators; given a seed, also the global ones and the environment's, as in SB3."""
        if seed is not None:
            seed = check_count("seed", seed, low=0)
        elif self._streams:
            return
        self._flush()
        with GLOBAL_GENERATOR_LOCK:
            super().set_random_seed(seed)
        fresh = make_streams(np.random.randint(2**31) if seed is None else seed)
        for name, stream in fresh.items():  # in place, since the engine and the policy hold them
            self._streams.setdefault(name, stream).bit_generator.state = stream.bit_generator.state
        self._weight_seed = int(self._streams["weights"].integers(2**63))

    def _on_change(self, name: str, value: Any) -> None:
        if self._bound_engine is None:
            return
        if name in self._fixed_settings:
            saving.check_unchanged(name, vars(self)[name], value)
        self._flush()  # Steps that were taken under the old value are learnt from under it.
        self._is_stale = True

    def _check_arguments(self) -> None:
        check_choice("backend", self.backend, ("auto", "compiled", "torch"))
        check_range("gamma", self.gamma, 0, 1)
        for name in self._rate_names:
            if getattr(self, name) is not None:
                rate_at(name, getattr(self, name), 1.0, self._n_updates)

    def _build_policy(self, **arguments: Any) -> Any:
        if not self._streams:
            self.set_random_seed(self.seed)
        if clash := sorted(arguments.keys() & self.policy_kwargs.keys()):
            raise ValueError(f"policy_kwargs holds {clash[0]}, which the model sets itself. Remove it from there.")
        with torch_seed(self._weight_seed):
            policy: Any = self.policy_class(
                self.observation_space, self.action_space, self.lr_schedule, **arguments, **self.policy_kwargs
            )
        # Small updates of a small network are faster on the CPU than on any accelerator.
        if self._device_is_auto and not any(isinstance(module, torch.nn.Conv2d) for module in policy.modules()):
            self.device = torch.device("cpu")
        policy.set_training_mode(False)
        return policy.to(self.device)

    def _build_optimizer(self, policy: Any, *networks: torch.nn.Module) -> None:
        if policy.optimizer_class is not None:
            groups = [{"params": list(network.parameters())} for network in networks]
            policy.optimizer = policy.optimizer_class(groups, lr=1e-3, **policy.optimizer_kwargs)

    @property
    def _engine(self) -> Any:
        if self._bound_engine is None:
            self._bind()
        return self._bound_engine

    def _bind(self) -> None:
        """Choose the backend anew, since the user may have changed weights, modules or settings."""
        self._check_arguments()
        policy = self._watched = self.policy
        self._state.follow(policy)
        for message, kind in pitfalls(policy, self._vec_normalize_env):
            self._warn_once(kind, message)
        self._bound_engine = self._choose_engine(policy)
        self._watch = Watch(policy, self._state)
        self._is_stale = False

    def _choose_engine(self, policy: Any) -> Any:
        if self.backend != "torch":
            try:
                if policy.optimizer_class is not None:
                    raise Unsupported("policy_kwargs has an optimizer_class", obvious=True)
                if reason := self._compile_error or unavailable():
                    raise Unsupported(reason)
                return self._make_engine(compiled=True)
            except Unsupported as obstacle:
                self._report(obstacle)
        return self._make_engine(compiled=False)

    def _report(self, obstacle: Unsupported) -> None:
        if self.backend == "compiled":
            raise ValueError(f"The compiled backend cannot run this model: {obstacle.reason}. Use backend='auto'.")
        if obstacle.reason != self._reported_obstacle:
            self._reported_obstacle = obstacle.reason
            message = f"Using the torch backend, which is much slower, because {obstacle.reason}."
            if not obstacle.obvious:
                warn(f"{message} Pass backend='torch' to accept that.", "backend")
            elif self.verbose:
                print(message)

    def _fall_back(self, error: CompileError) -> None:
        """Go on without kernels, if ``backend`` allows that."""
        self._compile_error = str(error)
        self._bind()

    def _refresh(self) -> None:
        """Take up whatever a user or a callback has changed."""
        if self._bound_engine is None or self._watch.has_changed() or not self._has_same_policy():
            self._bind()
        elif self._is_stale:
            self._read_settings()
            self._is_stale = False

    def _has_same_policy(self) -> bool:
        return self.policy is self._watched

    def _read_settings(self) -> None:
        """Take up a change of settings alone."""
        self._bind()

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.append(kind)
            warn(message, kind)

    # The loop

    @property
    def active_loop(self) -> str:
        """``"compiled"`` or ``"python"``: the loop of the last ``learn``, or before any, the one that it would pick."""
        return self._last_loop or ("python" if self._loop_obstacle() else "compiled")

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
            end, callback = self._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name)
            self._last_obs = self._boundary.resume(self._last_obs, self._last_episode_starts)
        if resets:
            self._begin_episodes(self._last_obs)
        if stop_after is not None:
            end = self.num_timesteps + stop_after
        with self._training(callback, progress_bar, log_interval, tb_log_name, self.n_envs) as callbacks:
            self._choose_loop(callbacks)
            going = True
            while going and self.num_timesteps < end:
                callbacks.root.on_rollout_start()
                next_dump = self.num_timesteps + int(log_interval or ROLLOUT_STEPS) * self.n_envs
                going = self._rollout(min(end, next_dump), callbacks)
                self._end_rollout(callbacks, log_interval)
        return self

    @contextmanager
    def _training(
        self, callback: BaseCallback, progress_bar: bool, log_interval: int | None, tb_log_name: str, stride: int
    ) -> Iterator[Callbacks]:
        callbacks = Callbacks(self, callback, stride, progress_bar)
        self._move_progress()
        try:
            with callbacks.training(self._total_timesteps, log_interval, tb_log_name):
                yield callbacks
        finally:
            self._flush()

    def _end_rollout(self, callbacks: Callbacks, log_interval: int | None) -> None:
        self._flush()
        self._after_rollout()
        callbacks.root.on_rollout_end()
        if log_interval is not None:
            self.dump_logs()

    def _loop_obstacle(self) -> str | None:
        if self.env is None:
            return "there is no environment"
        return self._agent_obstacle() or loop_obstacle(self.env, self._goal.names)

    def _choose_loop(self, callbacks: Callbacks) -> None:
        obstacle = self._loop_obstacle() if callbacks.next_due() else "a callback needs to see every step"
        self._last_loop = "python" if obstacle else "compiled"
        self._compiled_loop = None
        if obstacle and self.verbose:
            print(f"Using the Python loop, because {obstacle}.")

    def _rollout(self, end: int, callbacks: Callbacks) -> bool:
        """Step until ``end``. Each step is finished before callbacks see it, since they may predict or save."""
        self._catch_up(callbacks)
        while self.num_timesteps < end:
            if self._last_loop == "compiled" and self._run_compiled(end, callbacks):
                continue
            if callbacks.is_empty:
                self._step()
            elif callbacks.show_step(self._step_until_due(end, callbacks), self._boundary):
                self._catch_up(callbacks)
            else:
                return False
        return True

    def _catch_up(self, callbacks: Callbacks) -> None:
        """Take up whatever a callback has changed."""
        if self._is_stale or not callbacks.is_empty:
            self._refresh()
        assert self.env is not None
        if self.env is not self._boundary.env:
            self._boundary = Boundary(self.env, goal=self._goal)
            self._bind()
            self._last_loop = None
        if self._last_loop is None or (self._last_loop == "compiled" and self._agent_obstacle()):
            self._choose_loop(callbacks)
        self._boundary.n_steps = self.num_timesteps
        if self._last_obs is None:
            self._last_obs = self._boundary.reset()
            self._begin_episodes(self._last_obs)
        elif self._last_obs is not self._boundary.observations:
            with self._restart_on_error():
                self._last_obs = self._boundary.resume(self._last_obs, self._last_episode_starts)

    def _step_until_due(self, end: int, callbacks: Callbacks) -> Steps:
        """Run on to a step that a callback may need, and return that."""
        due = min(callbacks.next_due(), end)
        wake = time.monotonic() + LONGEST_SILENCE
        n_idle = 0
        try:
            while True:
                steps = self._step()
                if self.num_timesteps >= due or any(self._boundary.starts.tolist()) or time.monotonic() > wake:
                    return steps
                n_idle += 1
        finally:
            if n_idle:
                callbacks.skip(n_idle)

    def _step(self) -> Steps:
        """One turn of the Python loop."""
        boundary, meter = self._boundary, self._meter
        try:
            try:
                steps = boundary.step(self._act(boundary.observations, boundary.masks()))
            finally:
                self.num_timesteps = boundary.n_steps
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()  # type: ignore[assignment]
            meter.reward += sum(self._raw_rewards(steps.rewards).tolist())
            meter.n_steps += self.n_envs
            if steps.infos or boundary.own_names:
                meter.add_infos(boundary.infos, {*boundary.own_names, *self._goal.names}, sum(boundary.starts.tolist()))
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

    def _run_compiled(self, end: int, callbacks: Callbacks) -> bool:
        """Run up to ``end``, or to the step before a callback's next. False if that is no step at all."""
        now = self.num_timesteps
        last = min(end, callbacks.next_due() - self.n_envs)
        n_steps = min(math.ceil((last - now) / self.n_envs), self._longest_stretch())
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
                self._account_for(loop.settle(), callbacks)
            if loop.has_diverged:
                raise self._diverged()
        except BaseException:  # Ctrl-C may also come in the middle of the accounts.
            self.num_timesteps = now + loop.n_taken * self.n_envs
            self._last_obs = None
            raise
        return True

    def _rates_ahead(self, n_steps: int) -> np.ndarray:
        """A row of step sizes for each of the next steps."""
        rates = [(name, getattr(self, name)) for name in self._rate_names]
        if not any(callable(rate) for _, rate in rates):
            return np.full((n_steps, len(rates)), [rate or 0.0 for _, rate in rates], np.float64)
        progress = np.maximum(1 - (self.num_timesteps + self.n_envs * np.arange(n_steps)) / self._total_timesteps, 0)
        return np.stack([rates_at(name, rate or 0, progress, self._n_updates) for name, rate in rates], axis=1)

    def _account_for(self, stretch: Stretch, callbacks: Callbacks) -> None:
        assert self.ep_info_buffer is not None
        self.ep_info_buffer.extend(episode for _, episode in stretch.episodes)
        callbacks.show_episodes(stretch.episodes)
        self.num_timesteps = self._boundary.n_steps
        self._last_obs, self._last_episode_starts = self._boundary.observations, self._boundary.starts
        self._meter.reward += float(stretch.rewards.astype(np.float32).sum(dtype=np.float64))
        self._meter.n_steps += stretch.rewards.size
        if stretch.numbers:
            self._meter.add_numbers(stretch.numbers, int(np.count_nonzero(stretch.endings)))
        self._move_progress()
        self._after_stretch(stretch)
        callbacks.skip(len(stretch.rewards))

    def _move_progress(self) -> None:
        self._current_progress_remaining = max(1 - self.num_timesteps / (self._total_timesteps or 1), 0.0)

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
            self._meter.write(self.logger, self._goal)
            write_progress(self, self._n_updates, self._num_timesteps_at_start)
        self.logger.dump(step=self.num_timesteps)
        self._meter.clear(self._goal)

    # Saving

    def save(
        self, path: saving.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """
        Save everything that ``learn`` needs to go on. An earlier file at ``path`` stays until the new one is whole.

        :param path: A file name, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to save although they are left out by default.
        """
        parameters = self.get_parameters()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ()) | {"policy", "_state"}
        data = {name: value for name, value in self._data_to_save().items() if name not in left_out}
        saving.write(path, self._algorithm, data, parameters)

    @classmethod
    def load(
        cls,
        path: saving.File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model. The file holds pickles, which can run code: open only files that you trust.

        :param env: Needed only to go on with ``learn``.
        :param custom_objects: Attributes to use in place of the saved ones, which are then not unpickled.
        :param force_reset: False goes on from the saved observation, for an environment that is still live.
        :param kwargs: Constructor arguments to change, such as ``backend``. Only ``seed`` reseeds anything.
        """
        saving.check_keywords(cls, kwargs)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        data, parameters = cls._read(path, {**(custom_objects or {}), **kwargs}, print_system_info)
        if env is not None:
            env = cls._wrap_env(env, data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            if force_reset or env.num_envs != data["n_envs"]:
                data["_last_obs"] = None
            data["n_envs"] = env.num_envs
        model = cls(data.pop("policy_class"), env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        model._restore({**data, **kwargs}, parameters)
        if kwargs.get("seed") is not None:
            model.set_random_seed(kwargs["seed"])
        return model

    @classmethod
    def _read(cls, path: saving.File, changes: dict[str, Any], print_system_info: bool) -> tuple[dict, dict]:
        return saving.read(path, cls._algorithm, changes, cls._fixed_settings, print_system_info)

    def _data_to_save(self) -> dict[str, Any]:
        aliases = {policy_class: alias for alias, policy_class in self.policy_aliases.items()}
        return {
            **vars(self),
            **{name: copy.copy(getattr(self, name)) for name in _EPISODE_BUFFERS},  # Another thread may add to these.
            "policy_class": aliases.get(self.policy_class, self.policy_class),
            "tensorboard_log": self.tensorboard_log and os.fspath(self.tensorboard_log),  # A Path fits one system.
            "_streams": {name: stream.bit_generator.state for name, stream in self._streams.items()},
        }

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._streams = make_streams(0)
        for name, state in data.pop("_streams", {}).items():
            self._streams[name].bit_generator.state = state
        vars(self).update(data)
        for name in _EPISODE_BUFFERS:
            if getattr(self, name) is not None:
                setattr(self, name, deque(getattr(self, name), self._stats_window_size))
        self._setup_model()
        try:
            self.set_parameters(parameters)
        except RuntimeError as error:
            raise ValueError(
                f"The saved weights do not fit the model that these arguments build: {error}\n"
                "Leave the networks and their normalisation as they were saved."
            ) from error

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "_state", *(["policy.optimizer"] if self.policy.optimizer_class else [])], []

    def _excluded_save_params(self) -> list[str]:
        derived = "_watched", "_device_is_auto", "_warned", "_meter", "_goal"
        return [*super()._excluded_save_params(), *self._transient, *derived]

    def __getstate__(self) -> dict[str, Any]:
        """A copy binds an engine of its own."""
        return {name: value for name, value in vars(self).items() if name not in self._transient}
