"""The arguments and networks of policy evaluation, and how they are saved."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from sb3_tdac.core.errors import check_flag
from sb3_tdac.core.randomness import torch_seed
from sb3_tdac.core.schedules import Rate
from sb3_tdac.core.step_rules import checked_step
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.policies.state_table import StateTable
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.boundary import mask_reader
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc.coverage import check_support
from sb3_tdac.tdc.engine import AuxVector, Engine, new_state
from sb3_tdac.tdc.estimate import Estimand
from sb3_tdac.tdc.kernel import CompiledEngine
from sb3_tdac.tdc.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, SpiralPolicy, ValuePolicy
from sb3_tdac.tdc.policy_pair import Given, PolicyPair, is_saved_as_target
from sb3_tdac.tdc.reference import TorchEngine
from sb3_tdac.tdc.step import Step, Vector
from tdac_envs import FiniteMDP
from tdac_envs.compiler.jit import CompileError

LONGEST_HORIZON = 100


class EvaluationSetup(Learner):
    """The part of :class:`~sb3_tdac.PolicyEvaluation` that builds things."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "LinearPolicy": LinearPolicy,
        "MlpPolicy": MlpPolicy,
        "SpiralPolicy": SpiralPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _rate_names = ("learning_rate", "aux_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "aux_norm")
    _settings = (*Learner._settings, "step_rule", "projection_radius")
    _fixed_settings = (*Learner._fixed_settings, "action_values")
    _transient = (*Learner._transient, "_bound_to")
    _mlp_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # The Hessian term grows with the square of omega, and without a bound it blows up on values in the hundreds.
    _mlp_radius: ClassVar[float | None] = 3.0
    # The `directions` of the built-in class that this one derives from, and that class's name.
    _built_in: ClassVar[tuple[Any, str | None]] = (None, None)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "directions" in vars(cls):
            cls._algorithm = cls.__name__
        if cls.__module__ == "sb3_tdac.tdc.algorithms":
            cls._built_in = cls.directions, cls.__name__

    def __init__(
        self,
        policy: str | type[ValuePolicy],
        env: GymEnv | str | None,
        learning_rate: Rate | None = None,
        *,
        aux_learning_rate: Rate | None = None,
        gamma: float = 0.99,
        projection_radius: float | Literal["auto"] | None = "auto",
        action_values: bool = False,
        target_policy: Any = None,
        behavior_policy: Any = None,
        step_rule: str = "sgd",
        normalize_observations: bool | None = False,
        normalize_rewards: bool = False,
        backend: str = "auto",
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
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
        self.aux_learning_rate = aux_learning_rate
        self.gamma = gamma
        self.projection_radius = projection_radius  # type: ignore[assignment]
        self.action_values = action_values
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        self._policy: ValuePolicy | None = None
        self._mdp_states: tuple[np.ndarray, np.ndarray] | None = None
        self._pair = PolicyPair.of(target_policy, behavior_policy)
        self._known_estimand: Estimand | None = None
        if _init_setup_model:
            self._check_arguments()
            if env is not None:
                self._setup_model()

    @abstractmethod
    def directions(self, step: Step) -> tuple[Vector, Vector | None]: ...

    @property
    def target_policy(self) -> Any:
        """The policy to evaluate. It is copied when it is set, so set it again to take up a change in the original."""
        return self._pair.target.shown

    @target_policy.setter
    def target_policy(self, policy: Any) -> None:
        self._set_pair(self._pair._replace(target=Given.of(policy, self._pair.behavior)))

    @property
    def behavior_policy(self) -> Any:
        """The policy that acts, which is copied in the same way."""
        return self._pair.behavior.shown

    @behavior_policy.setter
    def behavior_policy(self, policy: Any) -> None:
        self._set_pair(self._pair._replace(behavior=Given.of(policy, self._pair.target)))

    @property  # type: ignore[override]
    def policy(self) -> ValuePolicy:
        """The value network. Reading it applies any updates that are waiting, so it is always current."""
        self._flush()
        return self._network

    @policy.setter
    def policy(self, policy: ValuePolicy) -> None:
        self._flush()
        self._policy = policy

    @property
    def _network(self) -> ValuePolicy:
        if self._policy is None:
            raise ValueError("This model has no network yet: without env, its spaces come from learn_from. Call that.")
        return self._policy

    @property
    def _has_builtin_mlp(self) -> bool:
        return issubclass(self.policy_class, MlpPolicy) and not self.policy_kwargs.get("value_net_class")

    @property
    def _rule_name(self) -> str | None:
        """The built-in rule that ``directions`` is, unless a subclass, a mixin or the instance has another."""
        function, name = self._built_in
        return name if getattr(self.directions, "__func__", None) is function else None

    @property
    def _estimand(self) -> Estimand:
        """What is being estimated now. It is replaced, never changed."""
        known = self._known_estimand or self._bind_policies()
        self._known_estimand = known if known.gamma == self.gamma else known._replace(gamma=self.gamma)
        return self._known_estimand

    def _default_rates(self) -> tuple[Rate, Rate | None]:
        """The paper's, unless the network is wide enough for them to overshoot."""
        return (1e-3, 5e-3) if issubclass(self.policy_class, MlpPolicy) else (0.01, 0.05)

    def _build_aux(self, policy: ValuePolicy) -> nn.Module:
        return AuxVector(sum(parameter.numel() for parameter in policy.parameters()))

    def _check_arguments(self) -> None:
        for name, default in zip(self._rate_names, self._default_rates(), strict=True):
            if getattr(self, name) is None:
                vars(self)[name] = default
        if self.projection_radius == "auto":
            vars(self)["projection_radius"] = self._mlp_radius if self._has_builtin_mlp else None
        super()._check_arguments()
        checked_step(self.step_rule, self.projection_radius)

    def _setup_model(self) -> None:
        self._check_arguments()
        mlp = self._has_builtin_mlp
        if mlp:
            self.policy_kwargs = {**dict(self._mlp_defaults), **self.policy_kwargs}
        observations = mlp if self.normalize_observations is None else self.normalize_observations
        # An MLP learns best when its outputs are near 1, and values are up to a horizon's worth of rewards.
        unit = 1 / max(1 - self.gamma, 1 / LONGEST_HORIZON) if mlp else 1.0
        self._policy = policy = self._build_policy(
            action_values=check_flag("action_values", self.action_values),
            normalize_observations=check_flag("normalize_observations", observations),
            reward_unit=unit * check_flag("normalize_rewards", self.normalize_rewards),
        )
        with torch_seed(self._weight_seed + 1):
            aux = self._build_aux(policy)
        self._state = new_state(policy.network, aux)
        self._state.follow(policy)
        self._build_optimizer(policy, policy.network, aux)
        self._bind()
        self._set_mdp(find_mdp(self.env))

    def _make_engine(self, compiled: bool) -> Engine:
        policy, name = self._network, self._rule_name
        self._bound_to = self.backend, self.directions
        arguments = policy.parts(), self._state, self._meter.train_sums
        if not compiled:
            return TorchEngine(*arguments, self.directions, policy.optimizer if policy.optimizer_class else None)
        if name is None:
            raise Unsupported(f"{type(self).__name__} has its own update rule", obvious=True)
        return CompiledEngine(*arguments, name, self._engine_after)

    def _engine_after(self, error: CompileError) -> Engine:
        self._fall_back(error)
        return self._engine

    def _has_same_policy(self) -> bool:
        return self._policy is self._watched and self._bound_to == (self.backend, self.directions)

    def _read_settings(self) -> None:
        """The engine is given them with each block."""
        self._check_arguments()

    def _set_pair(self, pair: PolicyPair) -> None:
        self._flush()
        self._pair, self._known_estimand = pair, None

    def _set_mdp(self, mdp: FiniteMDP | None) -> None:
        """The features of the latest MDP are kept, and saved, because a table needs them."""
        if mdp is not None:
            states = mdp.features, mdp.terminal
            if self._mdp_states is None or not all(map(np.array_equal, states, self._mdp_states)):
                self._mdp_states, self._known_estimand = states, None
        self._known_estimand = self._estimand  # Policies that do not fit are refused now.

    def _bind_policies(self) -> Estimand:
        target, behavior = self._pair.bind(self.observation_space, self.action_space, self._mdp_states)
        # Under masks, only the steps themselves show what the policies do.
        is_masked = self.env is not None and mask_reader(self.env) is not None
        is_listed = isinstance(target.source, StateTable) and not (is_masked or self.action_values)
        if is_listed and self._mdp_states and behavior and behavior is not target:
            live = self._mdp_states[0][~self._mdp_states[1]]
            check_support(target(live), behavior(live), target, live)
        return Estimand(target, self.gamma, self.observation_space, behavior)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_policy", "_pair", "_known_estimand"]

    def _data_to_save(self) -> dict[str, Any]:
        return super()._data_to_save() | self._pair.saved() | {"_rule_owner": self._rule_owner()}

    @classmethod
    def _rule_owner(cls) -> str:
        return next(kind.__name__ for kind in cls.__mro__ if "directions" in vars(kind))

    @classmethod
    def _read(cls, path: Any, changes: dict[str, Any], print_system_info: bool) -> tuple[dict, dict]:
        data, parameters = super()._read(path, changes, print_system_info)
        if (owner := data.pop("_rule_owner", cls._rule_owner())) != cls._rule_owner():
            raise ValueError(
                f"{path} was trained with the rule of {owner}, but {cls.__name__} has that of {cls._rule_owner()}. "
                "Load it with the class that saved it."
            )
        if "target_policy" in changes and is_saved_as_target(data.get("behavior_policy")):
            # A new target does not change who acts, unless it stands in for one that can no longer be read.
            others = {name: value for name, value in changes.items() if name != "target_policy"}
            with suppress(ValueError, ImportError):
                data["behavior_policy"] = super()._read(path, others, False)[0]["target_policy"]
        return data, parameters

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._pair = PolicyPair.of(data.pop("target_policy", None), data.pop("behavior_policy", None))
        super()._restore(data, parameters)
