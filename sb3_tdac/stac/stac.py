"""The single-timescale actor-critic as an SB3 algorithm. ``algorithm_1.py`` has the paper's rule."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.errors import DivergenceError, check_choice, check_count, check_flag, check_range, warn
from sb3_tdac.core.goal import AUTO, EPISODE, STEP, Idling
from sb3_tdac.core.networks import hidden_sizes
from sb3_tdac.core.record import Steps
from sb3_tdac.core.step_rules import Rate, checked_step, rate_at
from sb3_tdac.core.window import Window
from sb3_tdac.learning.actor_critic import ActorCritic
from sb3_tdac.learning.cloning import Match, Pupil, clone, mean_places
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3 import migrations
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac.context import STREAM
from sb3_tdac.stac.engine import StacEngine, new_state
from sb3_tdac.stac.kernel import StacKernels
from sb3_tdac.stac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.ppo_arguments import check_unused
from sb3_tdac.stac.reference import StacReference
from sb3_tdac.stac.review import Reviewer, Schedules
from sb3_tdac.stac.rewards import counts_episodes
from sb3_tdac.stac.tuning import (
    LONG_RUN,
    AutomaticRate,
    Tuning,
    automatic_rate,
    default_entropy,
    default_gate,
    default_width,
    is_wide,
)
from tdac_envs.vectors import parts_of

SHAPING = ("net_arch", "features_extractor_class", "network")  # policy arguments that rule out the default width


class STAC(ActorCritic):
    """
    Single-timescale actor-critic, with one update for each transition.

    A rate is a number, an SB3 schedule, a :class:`~sb3_tdac.ByUpdate` or ``"auto"``. An automatic rate starts high,
    falls as the run settles, and rises again if the plant changes. The policy that you use and save has the average of
    the actor's recent weights.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id; ``None`` for a loop of your own, with :meth:`act`.
    :param learning_rate: The actor's step size (the paper's alpha).
    :param per: What reward is counted per: ``"step"``, ``"episode"``, or the name of a duration in ``info``. ``"auto"``
        is per step until an episode terminates, and per episode from then on; limits then stay per step.
    :param limits: For names in ``info``, the most that each may average, per the same unit. The policy that you get has
        met them with its deterministic actions, or there is a warning.
    :param critic_learning_rate: The critic's (beta).
    :param average_reward_learning_rate: That of the estimate eta of the reward per step (the paper's gamma).
    :param average_reward_from: ``"reward"``, the paper's moving average, or ``"td_error"``. Either asks for the plain
        rule, as does ``step_rule="sgd"``. ``"auto"`` is the former with the safeguards of the defaults.
    :param projection_radius: Radius of the critic's ball round its initial weights; ``None`` for none.
    :param gamma: 1 is the average-reward objective; less gives the discounted, reward-centred variant.
    :param reset_delay: Idle steps that are charged for a termination. With it, ``per="auto"`` means ``"step"``.
    :param idle_reward: What each of them pays.
    :param action_repeat: Steps for which each action is held, with one update for them all.
    :param history: The number of earlier steps whose observations and actions the policy sees too.
    :param trace_decay: Lambda of the eligibility traces. Any reset clears them.
    :param ent_coef: Weight of the entropy's gradient, relative to the size of the TD error. ``"auto"`` is 0.12 for
        discrete actions. For a ``Box`` it is 0.18 divided by the number of components, and at least 0.06.
        A lower weight takes over gradually, as the run settles.
    :param search_flat_rewards: Whether to hold the actions' noise over several steps, until the rewards have varied.
    :param step_rule: ``"rms"``, ``"adagrad"`` or ``"sgd"``. An ``optimizer_class`` in ``policy_kwargs`` replaces it.
    :param normalize_observations: Whether the policy standardises observations.
    :param normalize_rewards: Whether the critic works in units of the rewards' own size.
    :param backend: ``"auto"``, ``"compiled"`` or ``"torch"``.
    :param observation_space: With ``action_space``, it describes the task if there is no environment.
    :param action_space: See ``observation_space``.
    :param policy_kwargs: See :class:`~sb3_tdac.stac.MlpPolicy`.
    :param stats_window_size: Number of episodes in ``rollout/ep_rew_mean``.
    :param tensorboard_log: Folder for TensorBoard logs.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions and the environment.
    :param device: ``"auto"`` is the CPU, except for a convolutional network where there is a GPU.
    :param unused: Other arguments of PPO and A2C, which are accepted at their defaults.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _algorithm = "STAC"
    _rate_names = ("learning_rate", "critic_learning_rate", "average_reward_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "actor_grad_norm", "average_reward")
    _settings = (
        *ActorCritic._settings,
        *("trace_decay", "ent_coef", "projection_radius", "step_rule", "average_reward_from"),
        *("search_flat_rewards", "reset_delay", "idle_reward"),
    )
    _transient = (*ActorCritic._transient, "_reviewer", "_bound_under")
    _tuning = Tuning()
    policy: MlpPolicy
    _first_radius: float | None = None  # of the ranges that a model of format 3 has tried
    _has_gate: bool  # by default, and not by `policy_kwargs`
    _has_log_scale: bool

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: Rate | Literal["auto"] = "auto",
        *,
        per: str = "auto",
        limits: dict[str, float] | None = None,
        critic_learning_rate: Rate | Literal["auto"] = "auto",
        average_reward_learning_rate: Rate | Literal["auto"] = "auto",
        average_reward_from: str = "auto",
        projection_radius: float | None = None,
        gamma: float = 1.0,
        reset_delay: float | None = None,
        idle_reward: float = 0.0,
        action_repeat: int = 1,
        history: int = 0,
        trace_decay: float = 0.8,
        ent_coef: float | Literal["auto"] = "auto",
        search_flat_rewards: bool = True,
        step_rule: str = "rms",
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        backend: str = "auto",
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unused: Any,
    ) -> None:
        check_unused(unused)
        self._alarms: list[str] = []  # that the user has been told of
        super().__init__(
            policy,
            env,
            learning_rate,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self.per = per
        self.limits = dict(limits) if isinstance(limits, Mapping) else limits
        self.critic_learning_rate = critic_learning_rate
        self.average_reward_learning_rate: Any = average_reward_learning_rate
        self.average_reward_from = average_reward_from
        self.projection_radius = projection_radius
        self.gamma = gamma
        self.reset_delay = reset_delay
        self.idle_reward = idle_reward
        self.action_repeat = action_repeat
        self.history = history
        self.trace_decay = trace_decay
        self.ent_coef: Any = ent_coef
        self.search_flat_rewards = search_flat_rewards
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        if _init_setup_model:
            self._take_spaces(observation_space, action_space)
            self._choose_shape()
            self._setup_model()

    @property
    def average_reward(self) -> float:
        """
        What the exploring policy has earned per ``per`` over about the last tenth of the run, with any idle steps
        counted. Under the plain rule, its estimate eta of the reward per step.
        """
        estimates = self._estimates
        if not (self._is_guarded or counts_episodes(self._engine.context)):
            return float(estimates.eta)
        return float(estimates.earned / estimates.earned_in) if estimates.earned_in else 0.0

    @property
    def current_learning_rate(self) -> float:
        """The actor's step size now, before its bound. An automatic ``learning_rate`` holds only its first value."""
        return self._present_rate()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "STAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Act and learn for ``total_timesteps`` transitions. The arguments are SB3's.

        :param log_interval: Steps of the vector environment between log dumps; ``None`` for no dumps.
        """
        return self._learn_live(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def idling(self) -> Idling:
        """:meta private:"""
        return Idling(self.reset_delay, self.idle_reward) if self.reset_delay and self._goal.per == STEP else Idling()

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """As in SB3."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        if shape := migrations.earlier_shape(parameters, self.policy, self._has_gate):
            vars(self).update(shape)
            self._setup_model()
        fresh = new_state(self.policy.parts(), self.n_envs, len(self._goal.limits)).state_dict()
        super().set_parameters(migrations.stac_tensors(parameters, fresh), exact_match, device)
        # The saved state may have counted more updates than this model has made.
        self._estimates.n_overridden = min(self._estimates.n_overridden, self._n_updates)

    # Setting up

    @property
    def _has_terminated(self) -> bool:
        return self.reset_delay is None and self._estimates.n_terminations > 0

    @property
    def _is_automatic(self) -> bool:
        return isinstance(self.learning_rate, AutomaticRate)

    @property
    def _is_guarded(self) -> bool:
        """False for the plain rule."""
        is_sgd = self.policy_kwargs.get("optimizer_class", self.step_rule) in ("sgd", torch.optim.SGD)
        return self.average_reward_from == "auto" and not is_sgd

    @property
    def _averages(self) -> bool:
        return (self._is_guarded or self._is_automatic) and super()._averages

    def _default_width(self) -> int:
        if length := check_count("history", self.history, low=0):
            return default_width(Window(self.observation_space, self.action_space, length).space)
        return default_width(self.observation_space)

    def _widest(self, key: str) -> int:
        return max([1, *hidden_sizes(self.policy_kwargs.get("net_arch", [self._width]) or [], key)])

    def _check_arguments(self) -> None:
        is_rms = self.step_rule == "rms" and not self.policy_kwargs.get("optimizer_class")
        for name, key in zip(self._rate_names, ("pi", "vf", "vf"), strict=True):
            if isinstance(rate := getattr(self, name), str) and rate == "auto":
                vars(self)[name] = automatic_rate(name, self._widest(key), is_rms)
        if isinstance(self.ent_coef, str) and self.ent_coef == "auto":
            vars(self)["ent_coef"] = default_entropy(self.action_space)
        super()._check_arguments()
        checked_step(self.step_rule, self.projection_radius)
        check_choice("average_reward_from", self.average_reward_from, ("auto", "td_error", "reward"))
        check_range("trace_decay", self.trace_decay, 0, 1)
        check_range("ent_coef (if not 'auto')", self.ent_coef)
        check_flag("search_flat_rewards", self.search_flat_rewards)
        if self.reset_delay is not None:
            check_range("reset_delay", self.reset_delay)
        if check_range("idle_reward", self.idle_reward, low=-math.inf) and self.reset_delay is None:
            raise ValueError(
                "idle_reward is what idle steps pay, but there are none. Pass reset_delay too, such as 100."
            )
        longest = self.action_repeat + self.idling().delay
        rate = rate_at("average_reward_learning_rate", self.average_reward_learning_rate, 1.0, self._n_updates)
        if self.average_reward_from == "reward" and longest > 1 and rate * longest > 1:
            raise ValueError(
                f"average_reward_learning_rate * (1 + reset_delay) is {rate * longest:g}, so the moving average would "
                "overshoot on a termination. Lower one of them until the product is at most 1."
            )

    def _choose_shape(self) -> None:
        """The defaults that depend on the task. A loaded model keeps those that it was saved with."""
        given = self.policy_kwargs
        self._width = self._default_width()
        is_free = self._is_guarded and given.get("learn_std", True) and given.get("network", "mlp") == "mlp"
        self._has_gate = is_free and "gate" not in given and default_gate(self.action_space)
        has_wide_part = any(map(is_wide, parts_of(self.action_space)))
        self._has_log_scale = is_free and "log_std_init" not in given and has_wide_part and self._tuning.has_log_scale

    def _setup_model(self) -> None:
        self._check_arguments()
        shape: dict[str, Any] = {"reward_unit": 0.0}
        if self.policy_class in (MlpPolicy, MultiInputPolicy) and self.policy_kwargs.keys().isdisjoint(SHAPING):
            shape["net_arch"] = [self._width] * 2
        if self._has_gate:
            shape["gate"] = True
        if self._has_log_scale:
            shape["_log_scale"] = True
        if self._first_radius is not None:
            shape["_first_radius"] = self._first_radius
        if self.history:
            shape["_history"] = int(self.history)
        if check_flag("normalize_rewards", self.normalize_rewards):
            shape["reward_unit"] = self._tuning.reward_unit * self.action_repeat
        normalizes = check_flag("normalize_observations", self.normalize_observations)
        self.policy = policy = self._build_policy(normalize_observations=normalizes, **shape)
        self._build_optimizer(policy, policy.actor, policy.critic)
        self._state = new_state(policy.parts(), self.n_envs, len(self._goal.limits))
        self._bind()

    def _new_engine(self, parts: Parts, resources: Resources, compiled: bool) -> StacEngine:
        engine: StacEngine
        if compiled:
            engine = StacKernels(parts, resources)
        else:
            engine = StacReference(parts, resources, self.policy.optimizer if self.policy.optimizer_class else None)
        if self._n_updates == 0:
            engine.tensors["critic_centre"].copy_(parameters_to_vector(parts.critic.parameters()).detach())
        self._bound_under = self._binding_settings()
        self._reviewer = Reviewer(engine, self._averager, self._tuning)
        return engine

    def _binding_settings(self) -> tuple:
        """A change of these needs a new engine."""
        return self.backend, self._is_automatic, self._is_guarded, self.learning_rate == 0

    def _read_settings(self) -> None:
        self._check_arguments()
        if self._binding_settings() == self._bound_under:
            self._configure(self._engine)
        else:
            self._bind()

    def _configure(self, engine: StacEngine) -> None:
        bounds = self._state.reviews.validation.bounds.tolist()
        super()._configure(engine)
        if bounds != list(self._goal.limits.values()) and self._n_updates:
            self._reviewer.restart()
        settings, tuning, is_guarded = engine.context.settings, self._tuning, self._is_guarded
        for name in ("gamma", "action_repeat", "search_flat_rewards"):
            setattr(settings, name, getattr(self, name))
        for name in ("forgetting", "outlier", "follows_jumps", "unlikely_loss"):
            setattr(settings, name, getattr(tuning, name))
        settings.rule, settings.radius = checked_step(self.step_rule, self.projection_radius)
        settings.is_guarded = is_guarded
        settings.per_episode = self.per == EPISODE
        settings.per_auto = self.per == AUTO and self.reset_delay is None
        settings.has_durations = self._goal.duration is not None
        settings.eta_from_reward = is_guarded or self.average_reward_from == "reward"
        settings.eta_is_automatic = isinstance(self.average_reward_learning_rate, AutomaticRate)
        settings.reset_delay, settings.idle_reward = self.idling()
        settings.unlikely_log_odds = math.log(tuning.unlikely / len(engine.components))
        bound = math.inf
        if is_guarded or self._is_automatic:
            bound = tuning.step_bound * math.sqrt(len(engine.components))
        self._reviewer.schedules = Schedules(
            self.trace_decay,
            self.ent_coef,
            paces_actor=self._is_automatic,
            paces_critic=isinstance(self.critic_learning_rate, AutomaticRate),
            actor_bound=bound,
            least_entropy=tuning.entropy_floor * default_entropy(self.action_space) if is_guarded else 0.0,
        )
        self._reviewer.instruct()

    def _data_to_save(self) -> dict[str, Any]:
        """JSON would take an automatic rate for a plain number."""
        data = super()._data_to_save()
        for name in self._rate_names:
            if isinstance(data[name], AutomaticRate):
                data[name] = {"automatic": float(data[name])}
        return data

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        for name in self._rate_names:
            if isinstance(data.get(name), dict):
                data[name] = AutomaticRate(data[name]["automatic"])
        data["_decisions"] = migrations.stac_decisions(data.get("_decisions", {}), parameters, STREAM)
        data |= migrations.stac_idle_steps(data, parameters)
        super()._restore(data, parameters)

    # Learning

    def _review(self) -> None:
        self._reviewer.review()

    def _after_rollout(self) -> None:
        reviews = self._state.reviews
        unit = EPISODE if reviews.counts_episodes else self._goal.per
        alarms = dict(reviews.alarms.raised(reviews.course, unit, self.per if self.reset_delay is None else STEP))
        if self._turn is not None and reviews.course.age > LONG_RUN and (shortfall := self._shortfall()):
            alarms["limits"] = shortfall  # A user's own loop has no end at which to say so.
        if self.per == STEP and self._has_terminated:
            alarms["terminations"] = (
                "Episodes terminate, but per is 'step', so only their rewards count and not how soon they end. If "
                "time is lost after an ending, pass those steps as reset_delay; if none is, pass reset_delay=0."
            )
        for kind, message in alarms.items():
            if kind not in self._alarms:
                self._alarms.append(kind)
                warn(f"By step {self.num_timesteps:,}: {message}", kind)

    def _learn_from_teacher(self, steps: Steps, advance: Callable[[float], Any]) -> Match:
        """The critic goes first, since its steps set the normaliser."""
        if not self._reviewer.start_from_teacher(steps, lambda share: advance(share / 2)):
            raise self._diverged()
        engine = self._engine
        places = mean_places(engine.parts.actor, engine.components)
        return clone(Pupil(engine.parts, steps), places, self._streams["rows"], lambda share: advance(share / 2))

    def _present_rate(self) -> float:
        pace = self._state.reviews.course.pace(self._tuning) if self._is_automatic else 1.0
        return float(super()._present_rate() * pace)

    def _diverged(self) -> DivergenceError:
        self._engine.interrupt()
        return DivergenceError(
            f"STAC diverged at step {self.num_timesteps}, and stopped before its weights overflowed. Lower "
            "learning_rate, critic_learning_rate or average_reward_learning_rate, or turn on the normalisation."
        )
