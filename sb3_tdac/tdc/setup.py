"""The arguments and networks of policy evaluation, and how they are saved."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.errors import check_flag
from sb3_tdac.core.randomness import torch_seed
from sb3_tdac.core.schedules import Rate
from sb3_tdac.core.state import LearnerState
from sb3_tdac.fixed.policy import BoundPolicy, FixedPolicy
from sb3_tdac.fixed.state_table import StateTable
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc.block import check_support
from sb3_tdac.tdc.kernel import CompiledLearner
from sb3_tdac.tdc.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, SpiralPolicy, ValuePolicy
from sb3_tdac.tdc.update import AuxVector, Step, TorchLearner
from tdac_envs import FiniteMDP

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
    _mlp_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # The Hessian term grows with the square of omega, and without a bound it blows up on values in the hundreds.
    _mlp_radius: ClassVar[float | None] = 3.0
    _rule_is_builtin: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "directions" in vars(cls):
            cls._algorithm = cls.__name__
            cls._rule_is_builtin = cls.directions.__globals__["__name__"] == "sb3_tdac.tdc.algorithms"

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
        automatic = self._mlp_radius if self._has_builtin_mlp else None
        self.projection_radius = automatic if projection_radius == "auto" else projection_radius
        self.action_values = action_values
        self.target_policy = target_policy
        self.behavior_policy = behavior_policy
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        self._policy: ValuePolicy | None = None
        self._mdp: FiniteMDP | None = None
        self._mdp_states: tuple[np.ndarray, np.ndarray] | None = None
        self._fixed: dict[str, tuple[Any, FixedPolicy | None]] = {}
        self._bound: dict[str, BoundPolicy] = {}
        if _init_setup_model:
            self._check_arguments()
            self._freeze_policies()
            if env is not None:
                self._setup_model()

    @abstractmethod
    def directions(self, step: Step) -> tuple[Tensor, Tensor | None]: ...

    @property  # type: ignore[override]
    def policy(self) -> ValuePolicy:
        """The value network. Reading it applies any updates that are waiting, so it is always current."""
        self._flush()
        return self._network

    @policy.setter
    def policy(self, policy: ValuePolicy) -> None:
        self._policy = policy

    @property
    def _network(self) -> ValuePolicy:
        if self._policy is None:
            raise ValueError("This model has no network yet: without env, its spaces come from learn_from. Call that.")
        return self._policy

    @property
    def _has_builtin_mlp(self) -> bool:
        return issubclass(self.policy_class, MlpPolicy) and not self.policy_kwargs.get("value_net_class")

    def _default_rates(self) -> tuple[Rate, Rate | None]:
        """The paper's, unless the network is wide enough for them to overshoot."""
        return (1e-3, 5e-3) if issubclass(self.policy_class, MlpPolicy) else (0.01, 0.05)

    def _build_aux(self, policy: ValuePolicy) -> nn.Module:
        return AuxVector(sum(parameter.numel() for parameter in policy.parameters()))

    def _check_arguments(self) -> None:
        rate, aux_rate = self._default_rates()
        self.learning_rate = rate if self.learning_rate is None else self.learning_rate
        self.aux_learning_rate = aux_rate if self.aux_learning_rate is None else self.aux_learning_rate
        super()._check_arguments()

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
        self._state = LearnerState(
            squares=torch.zeros_like(parameters_to_vector(policy.parameters()).detach()),
            aux_squares=torch.zeros_like(parameters_to_vector(aux.parameters()).detach()),
        )
        self._state.aux = aux.eval()
        self._state.follow(policy)
        self._build_optimizer(policy, policy.network, aux)
        self._bind()
        self._bind_policies(find_mdp(self.env) or self._mdp)

    def _make_engine(self, compiled: bool) -> CompiledLearner | TorchLearner:
        if not compiled:
            return TorchLearner(self._network, self._state, self.directions, self._train_sums)
        if not self._rule_is_builtin or "directions" in vars(self):
            raise Unsupported(f"{type(self).__name__} has its own update rule", obvious=True)
        return CompiledLearner(self._network, self._state, self._algorithm, self._train_sums)

    def _freeze_policies(self) -> None:
        """Copy each policy when it is first seen, whether as an argument or as an attribute set later."""
        for name in ("target_policy", "behavior_policy"):
            given = getattr(self, name)
            if name not in self._fixed or self._fixed[name][0] is not given:
                fixed = given if given is None or isinstance(given, FixedPolicy) else FixedPolicy(given)
                self._fixed[name] = given, fixed
                self._bound.clear()

    def _set_mdp(self, mdp: FiniteMDP | None) -> None:
        """The features of the latest MDP are kept, and saved, because a table needs them."""
        if mdp is not None and mdp is not self._mdp:
            self._mdp_states = mdp.features, mdp.terminal
            self._bound.clear()
        self._mdp = mdp

    def _bind_policies(self, mdp: FiniteMDP | None) -> None:
        self._freeze_policies()
        self._set_mdp(mdp)
        if self._bound:
            return
        target, behavior = (self._fixed[name][1] for name in ("target_policy", "behavior_policy"))
        context = self.observation_space, self.action_space, self._mdp_states
        bound_target = bound_behavior = BoundPolicy(target or behavior, *context)
        if target and behavior and self.target_policy is not self.behavior_policy:
            bound_behavior = BoundPolicy(behavior, *context)
            if isinstance(bound_target.source, StateTable) and self._mdp_states and not self.action_values:
                live = self._mdp_states[0][~self._mdp_states[1]]
                check_support(bound_target(live), bound_behavior(live), bound_target, live)
        self._bound = {"target": bound_target, "behavior": bound_behavior}

    @property
    def _target(self) -> BoundPolicy:
        self._bind_policies(self._mdp)
        return self._bound["target"]

    @property
    def _behavior(self) -> BoundPolicy:
        self._bind_policies(self._mdp)
        return self._bound["behavior"]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_policy", "_mdp", "_fixed", "_bound"]

    def _data_to_save(self) -> dict[str, Any]:
        """A model is saved as its frozen copy, and never with its environment."""
        self._freeze_policies()
        data = super()._data_to_save()
        for name, (given, fixed) in self._fixed.items():
            data[name] = fixed if isinstance(given, BaseAlgorithm) else given
        if self.target_policy is self.behavior_policy:
            data["behavior_policy"] = None if self.target_policy is None else "target_policy"
        return data

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        if isinstance(data.get("behavior_policy"), str):
            data["behavior_policy"] = data["target_policy"]
        super()._restore(data, parameters)
