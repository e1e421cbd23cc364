"""STAC's arguments and networks, the engine that is bound to them, and how they are saved."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.actions.heads import make_head
from sb3_tdac.core.errors import check_choice, check_count, check_flag, check_range
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.core.networks import hidden_sizes
from sb3_tdac.core.schedules import rate_at
from sb3_tdac.core.spaces import channels_first, check_spaces
from sb3_tdac.core.step_rules import checked_step
from sb3_tdac.core.window import Window
from sb3_tdac.export.controller import describe_inputs, describe_spaces
from sb3_tdac.sb3.own_loop import OwnLoop
from sb3_tdac.stac.arguments import Arguments
from sb3_tdac.stac.automatic import AutomaticRate, automatic_rate, default_entropy, default_gate, default_width
from sb3_tdac.stac.engine import Engine, Workshop
from sb3_tdac.stac.kernel import CompiledEngine
from sb3_tdac.stac.ladder import wide_components
from sb3_tdac.stac.policies import MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.publishing import Publisher
from sb3_tdac.stac.reference import TorchEngine
from sb3_tdac.stac.review import Reviewer
from sb3_tdac.stac.state import State, new_decisions, restored_decisions
from sb3_tdac.stac.tuning import Tuning

SHAPING = ("net_arch", "features_extractor_class", "network")  # policy arguments that rule out the default width


class Setup(OwnLoop):
    _rate_names = ("learning_rate", "critic_learning_rate", "average_reward_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "actor_grad_norm", "average_reward")
    _settings = (*OwnLoop._settings, *Arguments._fields, "limits")
    _fixed_settings = (*OwnLoop._fixed_settings, "action_repeat", "per", "history")
    _transient = (*OwnLoop._transient, "_reviewer", "_lookout")
    _takes_composite_actions = True
    _tuning = Tuning()
    policy: MlpPolicy = None  # type: ignore[assignment]  # The actor and the critic, once they are built.
    _state: State
    _reviewer: Reviewer
    _clock: np.ndarray
    _decisions: dict[str, np.ndarray]
    _inputs: dict[str, Any]
    _width: int
    _first_radius: float | None
    _has_gate: bool  # by default, and not by `policy_kwargs`
    _automatic_entropy: float | None = None  # what "auto" became
    _limited: list[str] | None = None  # the names that the state was made for
    per: str
    limits: dict[str, float] | None
    critic_learning_rate: Any
    average_reward_learning_rate: Any
    average_reward_from: str
    reset_delay: float
    idle_reward: Any
    action_repeat: int
    history: int
    trace_decay: float
    ent_coef: Any
    search_flat_rewards: bool
    normalize_observations: bool
    normalize_rewards: bool

    @property  # type: ignore[override]
    def _n_updates(self) -> int:
        return self._clock.item()

    @_n_updates.setter
    def _n_updates(self, count: int) -> None:
        self._clock[0] = count

    @property
    def _is_automatic(self) -> bool:
        return isinstance(self.learning_rate, AutomaticRate)

    def _take_spaces(self, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> None:
        if [observation_space is None, action_space is None] != [self.env is not None] * 2:
            raise ValueError(
                "STAC builds its networks from one description of the task. Pass either env, or None for it and both "
                "observation_space and action_space; or use STAC.load."
            )
        if observation_space is not None and action_space is not None:
            if not (isinstance(observation_space, spaces.Space) and isinstance(action_space, spaces.Space)):
                raise ValueError("The spaces are not Gymnasium's, so they cannot be read. Use gymnasium.spaces.")
            check_spaces(observation_space, action_space, composite=True)
            self.observation_space, self.action_space, self.n_envs = channels_first(observation_space), action_space, 1
            self._inputs = describe_spaces(observation_space)

    def _default_width(self) -> int:
        if length := check_count("history", self.history, low=0):
            return default_width(Window(self.observation_space, self.action_space, length).space)
        return default_width(self.observation_space)

    def _check_holdable(self, has_masks: bool) -> None:
        if has_masks and self.action_repeat > 1:
            raise ValueError(
                f"action_repeat is {self.action_repeat}, but the task has masks, and a held action could become a "
                "forbidden one. Use action_repeat=1."
            )

    def _resolve_rates(self) -> None:
        for name in self._rate_names:
            if isinstance(rate := getattr(self, name), str) and rate == "auto":
                net_arch = self.policy_kwargs.get("net_arch") or []
                widest = max([1, *hidden_sizes(net_arch, "pi" if name == "learning_rate" else "vf")])
                is_rms = self.step_rule == "rms" and not self.policy_kwargs.get("optimizer_class")
                vars(self)[name] = automatic_rate(name, widest, is_rms)

    def _check_arguments(self) -> None:
        self._resolve_rates()
        if isinstance(self.ent_coef, str) and self.ent_coef == "auto":
            vars(self)["ent_coef"] = self._automatic_entropy = default_entropy(self.action_space)
        super()._check_arguments()
        checked_step(self.step_rule, self.projection_radius)
        self._check_goal()
        check_count("history", self.history, low=0)
        check_choice("average_reward_from", self.average_reward_from, ("td_error", "reward"))
        check_range("trace_decay", self.trace_decay, 0, 1)
        check_range("ent_coef (if not 'auto')", self.ent_coef)
        check_flag("search_flat_rewards", self.search_flat_rewards)
        if not isinstance(self.idle_reward, str) or self.idle_reward != "auto":
            check_range("idle_reward (if not 'auto')", self.idle_reward, low=-math.inf)
        delay = check_range("reset_delay", self.reset_delay) * (self.per == STEP)
        longest = check_count("action_repeat", self.action_repeat) + delay
        rate = rate_at("average_reward_learning_rate", self.average_reward_learning_rate, 1.0, self._n_updates)
        if self.average_reward_from == "reward" and longest > 1 and rate * longest > 1:
            raise ValueError(
                f"average_reward_learning_rate * (1 + reset_delay) is {rate * longest:g}, so the moving average would "
                "overshoot on a termination. Lower one of them until the product is at most 1."
            )

    def _check_goal(self) -> None:
        goal = Goal.checked(self.per, self.limits)
        if self._limited is None:
            self._limited = list(goal.limits)
        if set(goal.limits) != set(self._limited):
            raise ValueError(
                f"This model has learnt under limits on {self._limited}, so they cannot become {self.limits}. Change "
                "only their values, or build a new model and let it imitate this one."
            )
        self._goal = Goal(goal.per, {name: goal.limits[name] for name in self._limited})

    def _choose_first_radius(self) -> float | None:
        """Only an actor whose steps shrink with its spread can start in a small part of a wide range."""
        is_free = self.policy_kwargs.keys().isdisjoint(("log_std_init", "network"))
        is_free &= self.policy_kwargs.get("learn_std", True) and self._is_automatic
        radius, space = self._tuning.first_radius, self.action_space
        return (
            radius
            if is_free and len(wide_components(make_head(space, 1, True, radius).components(space), radius))
            else None
        )

    def _setup_model(self) -> None:
        self._check_arguments()
        if "_first_radius" not in vars(self):
            self._first_radius = self._choose_first_radius()
        is_plain = self.policy_class in (MlpPolicy, MultiInputPolicy) and self.policy_kwargs.keys().isdisjoint(SHAPING)
        if "_has_gate" not in vars(self):
            self._has_gate = is_plain and "gate" not in self.policy_kwargs and default_gate(self.action_space)
        unit = self._tuning.reward_unit * check_flag("normalize_rewards", self.normalize_rewards) * self.action_repeat
        self.policy = policy = self._build_policy(
            **({"net_arch": [self._width] * 2} if is_plain else {}),
            **({"gate": True} if self._has_gate else {}),
            **({} if self._first_radius is None else {"_first_radius": self._first_radius}),
            **({"_history": int(self.history)} if self.history else {}),
            normalize_observations=check_flag("normalize_observations", self.normalize_observations),
            reward_unit=unit,
        )
        policy.generator = self._streams["predict"]
        self._build_optimizer(policy, policy.actor, policy.critic)
        self._state = State(policy.parts(), self.n_envs, len(self._goal.limits))
        if self.env is not None:
            self._inputs = describe_inputs(self.env)
        self._bind()
        self._reviewer.set_mean_paces(np.zeros(policy.parts().head.n_components))
        if self._first_radius is not None and self._engine.book.mean_places.size:
            self._state.reviews.ladder.begin(policy.actor, self._engine.components, self._first_radius)
            self._reviewer.instruct()

    def _make_engine(self, compiled: bool) -> Engine:
        policy, state = self.policy, self._state
        self._check_holdable(self._inputs.get("masks", False))
        sizes = [sum(weights.numel() for weights in network.parameters()) for network in (policy.actor, policy.critic)]
        if sizes != [len(state.get_buffer(f"{name}_squares")) for name in ("actor", "critic")]:
            raise ValueError(
                "A network has changed size, so its traces and step sizes no longer fit. Build a new model, with "
                "net_arch or features_extractor_class in policy_kwargs."
            )
        state.fit_streams(self.n_envs)
        if len(self._decisions.get("streams", ())) != self.n_envs:
            self._decisions = new_decisions(policy.parts(), self.n_envs)
        if self._n_updates == 0:
            state.get_buffer("critic_centre").copy_(parameters_to_vector(policy.critic.parameters()).detach())
        policy.uses_kernels = self.backend != "torch" and self._compile_error is None
        self._bound_under = self._binding_settings()
        publisher = Publisher(policy.parts(), state, self._may_differ())
        if self._goal.limits and not publisher.may_differ:
            raise ValueError("Under limits the actor is copied, and a copy would lose its hooks. Remove them.")
        shared = self._decisions, self._streams["acting"], self._clock, self._meter.train_sums, self._goal.names
        workshop = Workshop(dict(state.named_buffers()), *shared, paces_means=self._is_automatic)
        optimizer = policy.optimizer if policy.optimizer_class else None
        parts = publisher.learner
        engine = CompiledEngine(parts, workshop) if compiled else TorchEngine(parts, workshop, optimizer)
        publisher.follow(state, engine.actor_vector, compiled)
        self._reviewer = Reviewer(engine, publisher, state.reviews, self._tuning)
        self._configure(engine)
        return engine

    def _may_differ(self) -> bool:
        """With a rate of the user's own, or frozen weights, learning goes on from the very policy that they saw."""
        is_free = all(weights.requires_grad for weights in self.policy.actor.parameters())
        return bool(self._goal.limits) or (self._is_automatic and self.learning_rate > 0 and is_free)  # type: ignore[operator]

    def _binding_settings(self) -> tuple:
        """A change of these needs a new engine."""
        return self.backend, self._is_automatic, self._is_automatic and self.learning_rate == 0

    def _configure(self, engine: Engine) -> None:
        rates = [(index, name, getattr(self, name)) for index, name in enumerate(self._rate_names)]
        automatic = [isinstance(rate, AutomaticRate) for _, _, rate in rates]
        normalised_steps = self.step_rule != "sgd" and self.policy.optimizer_class is not torch.optim.SGD
        arguments = Arguments(*(getattr(self, name) for name in Arguments._fields))
        arguments.write(engine.book, self._goal, self._tuning, normalised_steps, automatic[2])
        engine.exchange.rates[:] = [rate_at(name, rate, 1.0, self._n_updates) for _, name, rate in rates]
        self._schedules = [entry for entry in rates if callable(entry[2])]
        self._state.reviews.trials.set_bounds(list(self._goal.limits.values()))
        self._reviewer.automatic = automatic[0], automatic[1]
        self._state.reviews.ladder.stop_if_edited(self.policy.actor)
        if not (self._is_automatic and self._may_differ()):
            self._state.reviews.ladder.give_up(self.policy.actor, engine.components, self._tuning.first_radius)
        self._reviewer.instruct()

    def _has_same_policy(self) -> bool:
        is_same = self.policy is self._watched and self._reviewer.publisher.is_current()
        return is_same and (self.limits or {}) == self._goal.limits

    def _read_settings(self) -> None:
        self._check_arguments()
        if self._binding_settings() != self._bound_under:
            return self._bind()
        self._configure(self._engine)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """As in SB3."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        if self._has_gate:  # Releases before 0.3.0 had none.
            name, biases = [*self.policy.actor.named_parameters("actor")][-1]
            if len(parameters.get("policy", {}).get(name, biases)) == len(biases) - 1:
                self._has_gate = False
                self._setup_model()
        super().set_parameters(parameters, exact_match, device)
        estimates = self._state.estimates  # It may have counted more updates than this model has made.
        estimates.n_overridden = min(estimates.n_overridden, self._n_updates)
        self._bind()

    def _data_to_save(self) -> dict[str, Any]:
        """JSON would take an automatic rate for a plain number."""
        self.policy.keep_inputs_if_cloned()
        rates = {name: rate for name in self._rate_names if isinstance(rate := getattr(self, name), AutomaticRate)}
        automatic = {name: {"automatic": float(rate)} for name, rate in rates.items()}
        return {**super()._data_to_save(), **automatic, "_n_updates": self._n_updates}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clock", "_schedules", "_bound_under", "_tuning"]

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._n_updates = data.pop("_n_updates", 0)
        for name in self._rate_names:
            if isinstance(data.get(name), dict):
                data[name] = AutomaticRate(data[name]["automatic"])
        decisions = data.pop("_decisions", {})
        super()._restore(data, parameters)
        self._decisions = restored_decisions(decisions, self._state.estimates.average_reward)
        self._bound_engine = None
