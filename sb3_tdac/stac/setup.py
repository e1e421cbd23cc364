"""STAC's arguments and networks, the engine that is bound to them, and how they are saved."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.errors import check_choice, check_count, check_flag, check_range
from sb3_tdac.core.networks import hidden_sizes
from sb3_tdac.core.schedules import rate_at
from sb3_tdac.core.spaces import channels_first, check_spaces
from sb3_tdac.sb3.own_loop import OwnLoop
from sb3_tdac.stac import averaging
from sb3_tdac.stac.automatic import AutomaticRate, automatic_rate, default_entropy
from sb3_tdac.stac.engine import Engine, new_decisions, new_state
from sb3_tdac.stac.export import describe_inputs, describe_spaces
from sb3_tdac.stac.kernel import CompiledEngine
from sb3_tdac.stac.policies import MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.reference import TorchEngine
from sb3_tdac.stac.settings import ESTIMATES, HEALTH, Arguments

REWARD_UNIT = 10.0  # one unit of the critic's output, in typical rewards
SHAPING = ("net_arch", "features_extractor_class", "network")  # policy arguments that rule out the default width


class Setup(OwnLoop):
    _rate_names = ("learning_rate", "critic_learning_rate", "average_reward_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "actor_grad_norm", "average_reward")
    _settings = (*OwnLoop._settings, *Arguments._fields)
    _fixed_settings = (*OwnLoop._fixed_settings, "action_repeat")
    _added_in: ClassVar[dict[int, dict[str, Any]]] = {2: {"idle_reward": 0.0, "action_repeat": 1, "_width": 64}}
    _was_read = True  # whether anyone has had the policy since the last step
    _clock: np.ndarray
    _decisions: dict[str, np.ndarray]
    _inputs: dict[str, Any]
    _width: int
    average_reward_learning_rate: Any
    average_reward_from: str
    reset_delay: float
    idle_reward: Any
    action_repeat: int
    trace_decay: float
    ent_coef: Any
    search_flat_rewards: bool
    normalize_observations: bool
    normalize_rewards: bool

    @property  # type: ignore[override]
    def policy(self) -> MlpPolicy:
        """The actor and the critic. With an automatic ``learning_rate``, the actor has its recent weights' average."""
        if "policy" not in vars(self):
            raise AttributeError("policy")
        if not self._was_read:
            self._lend_average()
        return vars(self)["policy"]

    @policy.setter
    def policy(self, policy: MlpPolicy) -> None:
        if not self._was_read:
            self._lend_average()
        vars(self)["policy"] = policy

    def _lend_average(self) -> None:
        self._was_read = True
        averaging.lend(*self._averaged())

    def _take_back_average(self) -> None:
        self._was_read = False
        averaging.take_back(*self._averaged(), isinstance(self.learning_rate, AutomaticRate) and self.learning_rate > 0)

    def _averaged(self) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor, Any]:
        average, latest, health = map(self._state.get_buffer, ("actor_average", "actor_latest", "health"))
        return vars(self)["policy"].actor, average, latest, health.numpy().view(HEALTH)[0]

    @property  # type: ignore[override]
    def _n_updates(self) -> int:
        return self._clock.item()

    @_n_updates.setter
    def _n_updates(self, count: int) -> None:
        self._clock[0] = count

    @property
    def _estimates(self) -> Any:
        return self._state.estimates.numpy().view(ESTIMATES)[0]

    def _take_spaces(self, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> None:
        if [observation_space is None, action_space is None] != [self.env is not None] * 2:
            raise ValueError(
                "STAC builds its networks from one description of the task. Pass either env, or None for it and both "
                "observation_space and action_space; or use STAC.load."
            )
        if observation_space is not None and action_space is not None:
            if not (isinstance(observation_space, spaces.Space) and isinstance(action_space, spaces.Space)):
                raise ValueError("The spaces are not Gymnasium's, so they cannot be read. Use gymnasium.spaces.")
            check_spaces(observation_space, action_space)
            self.observation_space, self.action_space, self.n_envs = channels_first(observation_space), action_space, 1
            self._inputs = describe_spaces(observation_space)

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
            vars(self)["ent_coef"] = default_entropy(self.action_space)
        super()._check_arguments()
        check_choice("average_reward_from", self.average_reward_from, ("td_error", "reward"))
        check_range("trace_decay", self.trace_decay, 0, 1)
        check_range("ent_coef (if not 'auto')", self.ent_coef)
        check_flag("search_flat_rewards", self.search_flat_rewards)
        if not isinstance(self.idle_reward, str) or self.idle_reward != "auto":
            check_range("idle_reward (if not 'auto')", self.idle_reward, low=-math.inf)
        longest = check_count("action_repeat", self.action_repeat) + check_range("reset_delay", self.reset_delay)
        rate = rate_at("average_reward_learning_rate", self.average_reward_learning_rate, 1.0, self._n_updates)
        if self.average_reward_from == "reward" and longest > 1 and rate * longest > 1:
            raise ValueError(
                f"average_reward_learning_rate * (1 + reset_delay) is {rate * longest:g}, so the moving average would "
                "overshoot on a termination. Lower one of them until the product is at most 1."
            )

    def _setup_model(self) -> None:
        self._check_arguments()
        is_plain = self.policy_class in (MlpPolicy, MultiInputPolicy) and self.policy_kwargs.keys().isdisjoint(SHAPING)
        self.policy = policy = self._build_policy(
            **({"net_arch": [self._width] * 2} if is_plain else {}),
            normalize_observations=check_flag("normalize_observations", self.normalize_observations),
            reward_unit=REWARD_UNIT * check_flag("normalize_rewards", self.normalize_rewards) * self.action_repeat,
        )
        policy.generator = self._streams["predict"]
        self._build_optimizer(policy, policy.actor, policy.critic)
        self._state = new_state(policy.parts(), self.n_envs)
        if self.env is not None:
            self._inputs = describe_inputs(self.env)
        self._bind()

    def _make_engine(self, compiled: bool) -> Engine:
        policy, state = self.policy, self._state
        self._check_holdable(self._inputs.get("masks", False))
        sizes = [sum(weights.numel() for weights in network.parameters()) for network in (policy.actor, policy.critic)]
        if sizes != [len(state.actor_squares), len(state.critic_squares)]:
            raise ValueError(
                "A network has changed size, so its traces and step sizes no longer fit. Build a new model, with "
                "net_arch or features_extractor_class in policy_kwargs."
            )
        state.fit_streams(self.n_envs)
        if len(self._decisions.get("streams", ())) != self.n_envs:
            self._decisions = new_decisions(policy.parts(), self.n_envs)
        if self._n_updates == 0:
            state.critic_centre.copy_(parameters_to_vector(policy.critic.parameters()).detach())
        policy.uses_kernels = self.backend != "torch"
        arguments = policy.parts(), state, self._decisions, self._streams["acting"], self._clock, self._train_sums
        optimizer = policy.optimizer if policy.optimizer_class else None
        engine = CompiledEngine(*arguments) if compiled else TorchEngine(*arguments, optimizer=optimizer)
        self._configure(engine)
        return engine

    def _configure(self, engine: Engine) -> None:
        normalised_steps = self.step_rule != "sgd" and self.policy.optimizer_class is not torch.optim.SGD
        Arguments(*(getattr(self, name) for name in Arguments._fields)).write(engine.book.settings, normalised_steps)
        rates = [(index, name, getattr(self, name)) for index, name in enumerate(self._rate_names)]
        engine.exchange.rates[:] = [rate_at(name, rate, 1.0, self._n_updates) for _, name, rate in rates]
        engine.book.settings.automatic = sum(1 << index for index, _, rate in rates if isinstance(rate, AutomaticRate))
        self._schedules, self._configured_backend = [entry for entry in rates if callable(entry[2])], self.backend

    def _read_settings(self) -> None:
        self._lend_average()  # A new rate may end the averaging.
        if self.backend != self._configured_backend:
            return self._bind()
        self._check_arguments()
        self._configure(self._engine)

    def _data_to_save(self) -> dict[str, Any]:
        """JSON would take an automatic rate for a plain number."""
        self.policy.keep_inputs_if_cloned()
        rates = {name: rate for name in self._rate_names if isinstance(rate := getattr(self, name), AutomaticRate)}
        automatic = {name: {"automatic": float(rate)} for name, rate in rates.items()}
        return {**super()._data_to_save(), **automatic, "_n_updates": self._n_updates}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clock", "_schedules", "_configured_backend", "_was_read"]

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._n_updates = data.pop("_n_updates", 0)
        for name in self._rate_names:
            if isinstance(data.get(name), dict):
                data[name] = AutomaticRate(data[name]["automatic"])
        data["_decisions"] = {name: array.copy() for name, array in data.get("_decisions", {}).items()}  # writable
        super()._restore(data, parameters)
        self._bound_engine = None
