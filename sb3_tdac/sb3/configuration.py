"""A learner's arguments, and the engine that is bound to them and to the weights."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.errors import check_choice, check_count, check_range, warn
from sb3_tdac.core.randomness import GLOBAL_GENERATOR_LOCK, make_streams, torch_seed
from sb3_tdac.core.schedules import rate_at
from sb3_tdac.core.spaces import check_spaces
from sb3_tdac.core.step_rules import STEP_RULES
from sb3_tdac.core.watch import Watch, has_hooks
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.sb3.saving import SavingAlgorithm
from sb3_tdac.sb3.vec_env import check_not_gymnasium_vector, lean_vec_env
from tdac_envs.compiler.jit import CompileError, unavailable

_TRAINING_MODE_LAYERS = ("BatchNorm", "Dropout")


class Setting:
    """An attribute that tells its model before it changes. Reading it costs nothing more than usual."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: "ConfiguredAlgorithm", value: Any) -> None:
        if self.name in vars(model):
            model._on_change(self.name, value)
        vars(model)[self.name] = value


class ConfiguredAlgorithm(SavingAlgorithm):
    """
    Whatever a user changes is honoured from the next step on, or refused.

    :cvar _settings: The attributes that may change at any time. ``_fixed_settings`` shape the networks, and may not.
    """

    _rate_names: ClassVar[tuple[str, ...]]
    _settings: ClassVar[tuple[str, ...]] = ("gamma", "projection_radius", "step_rule", "backend")
    _transient: ClassVar[tuple[str, ...]] = ("_bound_engine", "_watch", "_is_stale", "_compile_error")
    _takes_composite_actions: ClassVar[bool] = False
    _compile_error: str | None = None
    _bound_engine: Any = None
    _watch: Watch
    _is_stale = False
    backend: str
    step_rule: str
    projection_radius: float | None
    gamma: float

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
        self._reported_obstacle = ""
        self._warned: list[str] = []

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

    @abstractmethod
    def _make_engine(self, compiled: bool) -> Any:
        """Bind a backend to the current weights and settings; raise ``Unsupported`` if the kernels cannot."""

    def _flush(self) -> None:
        """Apply any updates that are waiting."""

    def _fall_back(self, error: CompileError) -> None:
        """Go on without kernels, if ``backend`` allows that."""
        self._compile_error = str(error)
        self._bind()

    def _on_change(self, name: str, value: Any) -> None:
        if self._bound_engine is None:
            return
        if name in self._fixed_settings:
            self._check_unchanged(name, vars(self)[name], value)
        self._flush()  # Steps that were taken under the old value are learnt from under it.
        self._is_stale = True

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
        if clash := sorted(arguments.keys() & self.policy_kwargs.keys()):
            raise ValueError(f"policy_kwargs holds {clash[0]}, which the model sets itself. Remove it from there.")
        with torch_seed(self._weight_seed):
            policy: Any = self.policy_class(
                self.observation_space, self.action_space, self.lr_schedule, **arguments, **self.policy_kwargs
            )
        # One transition at a time through a small network is faster on the CPU than on any accelerator.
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
        policy = self.policy
        self._state.follow(policy)
        self._warn_of_unused_modules(policy)
        self._warn_of_vanishing_rewards()
        self._bound_engine = self._choose_engine(policy)
        self._watch, self._watched, self._is_stale = Watch(policy, self._state), policy, False

    def _refresh(self) -> None:
        """Take up whatever a user or a callback has changed."""
        engine = self._bound_engine
        if engine is None or self._watch.has_changed() or not self._has_same_policy():
            self._bind()
        elif self._is_stale:
            self._read_settings()
            self._is_stale = False

    def _has_same_policy(self) -> bool:
        return vars(self).get("policy", self._watched) is self._watched

    def _read_settings(self) -> None:
        """Take up a change of settings alone."""
        self._bind()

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

    def _warn_of_unused_modules(self, policy: torch.nn.Module) -> None:
        names = {kind.__name__ for module in policy.modules() for kind in type(module).__mro__}
        if found := [layer for layer in _TRAINING_MODE_LAYERS if any(layer in name for name in names)]:
            self._warn_once(
                "training mode",
                f"The policy has {' and '.join(found)}, but it learns from one transition at a time in evaluation "
                "mode, where Dropout drops nothing and BatchNorm keeps its statistics. Use LayerNorm instead.",
            )
        if has_hooks(policy) and not has_hooks(torch.nn.Module()):
            self._warn_once(
                "policy hook",
                "Learning calls the policy's networks, not the policy, so a hook on the policy does not run. "
                "Put it on one of the networks, such as policy.actor.",
            )

    def _warn_of_vanishing_rewards(self) -> None:
        wrapper = self._vec_normalize_env
        if wrapper is not None and wrapper.norm_reward and wrapper.training and wrapper.gamma >= 1:
            self._warn_once(
                "vanishing rewards",
                "VecNormalize has gamma=1, so it divides rewards by the size of their undiscounted sum, and they "
                "shrink to nothing as episodes grow. Give it norm_reward=False; the model can scale rewards itself.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.append(topic)
            warn(message, topic)

    @property
    def _radius(self) -> float:
        return math.inf if self.projection_radius is None else float(self.projection_radius)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Restart the model's own generators; given a seed, also the global ones and the environment's, as in SB3."""
        if seed is None and self._streams:
            return
        self._flush()
        with GLOBAL_GENERATOR_LOCK:
            super().set_random_seed(None if seed is None else check_count("seed", seed, low=0))
        fresh = make_streams(np.random.randint(2**31) if seed is None else int(seed))
        for name, stream in fresh.items():  # in place, since the engine and the policy hold them
            self._streams.setdefault(name, stream).bit_generator.state = stream.bit_generator.state
        self._weight_seed = int(self._streams["weights"].integers(2**63))

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrap_env(env, verbose, monitor_wrapper)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._transient, "_watched", "_device_is_auto", "_warned"]

    def __getstate__(self) -> dict[str, Any]:
        """A copy binds an engine of its own."""
        return {name: value for name, value in vars(self).items() if name not in self._transient}


def wrap_env(env: GymEnv | str, verbose: int = 0, monitor: bool = True) -> VecEnv:
    """As SB3 does, except that one environment gets the lean vector."""
    env = maybe_make_env(env, verbose)
    check_not_gymnasium_vector(env)
    return BaseAlgorithm._wrap_env(lean_vec_env(env, monitor) if isinstance(env, gym.Env) else env, verbose, monitor)
