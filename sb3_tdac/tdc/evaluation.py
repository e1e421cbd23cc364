"""Learning a policy's value from a live environment or from a log."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import configure_logger
from torch import nn

from sb3_tdac.core.checks import MaskCheck, Misfit
from sb3_tdac.core.errors import DivergenceError, check_choice, check_count, check_flag, check_range, warn
from sb3_tdac.core.goal import AUTO, STEP
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, batch_size, concatenate, map_batch, take
from sb3_tdac.core.state import torch_seed
from sb3_tdac.core.step_rules import Rate, checked_step, rates_at
from sb3_tdac.kernels.layout import Unsupported
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.logs.transitions import Transitions, from_columns, provenance_of
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.policies.state_table import StateTable
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.boundary import mask_reader
from sb3_tdac.sb3.callbacks import Callbacks
from sb3_tdac.sb3.compiled_loop import Stretch
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc import defaults
from sb3_tdac.tdc.block import Estimand, Recipe, Rows, check_support, restarted
from sb3_tdac.tdc.centering import AVERAGE_LEVEL
from sb3_tdac.tdc.defaults import Annealed
from sb3_tdac.tdc.kernel import CompiledEngine
from sb3_tdac.tdc.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, SpiralPolicy, ValuePolicy
from sb3_tdac.tdc.policy_pair import Given, PolicyPair, is_saved_as_target
from sb3_tdac.tdc.reference import AuxVector, Engine, Rule, Settings, Step, TorchEngine, Vector, new_state
from sb3_tdac.tdc.sources import Due, LiveSource, LogSource, View, block_rows, check_has_probabilities
from sb3_tdac.tdc.table_agent import TableAgent, table_obstacle
from sb3_tdac.tdc.values import AVERAGE_REWARD, VALUES, Estimate, Snapshot, Values, checked, columns_to_save, spare_copy
from tdac_envs import FiniteMDP
from tdac_envs.compiler.jit import CompileError


class PolicyEvaluation(Learner):
    """
    Learns the value of a target policy from another policy's transitions. A subclass supplies the rule by overriding
    :meth:`directions`.

    A policy is a table, a trained model, a function or a :class:`~sb3_tdac.FixedPolicy`. Rates are numbers, SB3
    schedules or :class:`~sb3_tdac.ByUpdate`; a built-in rule has tuned ones.

    ``"auto"`` and a rate of ``None`` take the *tuned* defaults. If you set a rate, a step rule or an optimiser, or
    write a rule, they take the *plain* ones: SGD on raw inputs, as in the paper. The manual lists both.

    :param policy: The value network: ``"MlpPolicy"``, ``"LinearPolicy"``, ``"SpiralPolicy"``, ``"CnnPolicy"`` or
        ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id; ``None`` takes the spaces from the first log.
    :param learning_rate: The step size of the value weights (alpha).
    :param aux_learning_rate: That of the auxiliary weights (beta).
    :param gamma: The discount.
    :param per: ``"step"`` learns the target's reward per step and its differential values, with no discount.
    :param trace_decay: Lambda, by which eligibility traces fade; 0 for none.
    :param center_rewards: Whether the constant part of the values is learnt apart, which makes a high ``gamma`` fast.
        It is on for the built-in rules. At ``gamma=1`` only the tuned defaults have it.
    :param projection_radius: Radius of the ball round 0 that holds the auxiliary weights; ``None`` for none.
    :param action_values: Whether to learn Q(s, a), which needs no behaviour probabilities.
    :param target_policy: The policy to evaluate; by default the behaviour policy, or else the uniform one.
    :param behavior_policy: The policy that acts. In ``learn`` it defaults to the target.
    :param step_rule: ``"sgd"``, ``"rms"`` or ``"adagrad"``. An ``optimizer_class`` in ``policy_kwargs`` replaces it.
    :param normalize_observations: Whether to standardise observations; ``None`` does so for the built-in MLPs only.
    :param normalize_rewards: Whether the network works in units of the rewards' own size.
    :param backend: ``"auto"``, ``"compiled"`` or ``"torch"``.
    :param policy_kwargs: See :class:`~sb3_tdac.tdc.MlpPolicy`.
    :param stats_window_size: Number of episodes in ``rollout/ep_rew_mean``.
    :param tensorboard_log: Folder for TensorBoard logs.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the sampling and the environment.
    :param device: ``"auto"`` is the CPU, except for a convolutional network where there is a GPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "LinearPolicy": LinearPolicy,
        "MlpPolicy": MlpPolicy,
        "SpiralPolicy": SpiralPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _algorithm = "PolicyEvaluation"
    _rate_names = ("learning_rate", "aux_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "aux_norm")
    _settings = (*Learner._settings, "step_rule", "projection_radius", "trace_decay")
    _fixed_settings = (*Learner._fixed_settings, "action_values", "center_rewards", "per")
    _transient = (
        *Learner._transient,
        *("_bound_to", "_table_agent", "_flushing", "_acting", "_most_waiting", "_is_learning"),
    )
    # The `directions` of the built-in class that this one derives from, and that class's name.
    _built_in: ClassVar[tuple[Any, str | None]] = (None, None)
    _divergence_advice = "Lower learning_rate and aux_learning_rate, set a smaller projection_radius, or use TDRC."

    _source: LiveSource | LogSource | None = None
    _table_agent: TableAgent | None = None
    _log_position = (0, 0)  # the length of the last log read in sequence, and its next row
    _first_step = 0  # from which the tuned step sizes are annealed
    _saved_rows: dict[str, Any] | None = None  # the columns that a file held
    _verdict: tuple[int, dict[str, str]] = (0, {})  # a number of updates, and the doubts about convergence then
    _flushing = False
    _is_learning = False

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
        per: str | None = None,
        trace_decay: float = 0.0,
        center_rewards: bool | str = AUTO,
        projection_radius: float | str | None = AUTO,
        action_values: bool = False,
        target_policy: Any = None,
        behavior_policy: Any = None,
        step_rule: str = AUTO,
        normalize_observations: bool | str | None = AUTO,
        normalize_rewards: bool | str = AUTO,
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
        self.per = per
        self.trace_decay = trace_decay
        self.center_rewards = center_rewards
        self.projection_radius = projection_radius
        self.action_values = action_values
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        sets_steps = learning_rate is not None or aux_learning_rate is not None or step_rule not in (AUTO, "adagrad")
        self._is_tuned = bool(self._rule_name) and not (sets_steps or self.policy_kwargs.get("optimizer_class"))
        self._policy: ValuePolicy | None = None
        self._mdp_states: tuple[np.ndarray, np.ndarray] | None = None
        self._pair = PolicyPair.of(target_policy, behavior_policy)
        self._known_estimand: Estimand | None = None
        if _init_setup_model:
            self._check_arguments()
            if env is not None:
                self._setup_model()

    @abstractmethod
    def directions(self, step: Step) -> tuple[Vector, Vector | None]:
        """
        The rule: the directions in which one transition moves the value weights and the auxiliary weights.

        Step sizes, the step rule and the projection are applied afterwards. Any attribute that the rule keeps on
        ``self`` is saved with the model.

        :param step: The transition, with its TD error and gradients.
        :return: Two flat vectors, as tensors or NumPy arrays. The second is ``None`` if the rule
            has no auxiliary weights.
        """

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        random_stop: bool = False,
    ) -> Self:
        """
        Follow the behaviour policy for ``total_timesteps`` transitions, with one update for each.

        :param log_interval: Steps of the vector environment between log dumps; ``None`` for no dumps.
        :param random_stop: Whether to stop after a number of steps drawn uniformly from 0 to ``total_timesteps - 1``,
            which is the iterate that the theorem is about.
        """
        if self.env is not None:
            self._set_mdp(find_mdp(self.env))
            if reset_num_timesteps or not isinstance(self._source, LiveSource):
                self._source = LiveSource(self._network)
        self._begin_annealing(reset_num_timesteps)
        stop_after = self._draw_stop(total_timesteps) if random_stop else None
        name = tb_log_name or type(self).__name__
        return self._learn_live(
            total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar, stop_after
        )

    def learn_from(
        self,
        transitions: Transitions,
        total_updates: int | None = None,
        sampling: str = AUTO,
        callback: MaybeCallback = None,
        log_interval: int | None = 10_000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        random_stop: bool = False,
    ) -> Self:
        """
        Learn from a log. The other arguments are those of :meth:`learn`, with an update in place of a step.

        :param total_updates: By default, the number of rows.
        :param sampling: ``"iid"`` draws rows with replacement; ``"sequential"`` reads them in order, round and round.
            ``"auto"`` is the first, unless there are traces. They need the second, which then takes one episode after
            another.
        """
        check_choice("sampling", sampling, (AUTO, "iid", "sequential"))
        if sampling == "iid" and self.trace_decay:
            raise ValueError(
                "Rows that are drawn at random leave no trace. Use sampling='sequential' or trace_decay=0."
            )
        self._adopt(transitions)
        n_updates = check_count("total_updates", len(transitions) if total_updates is None else total_updates, low=0)
        self._begin_annealing(reset_num_timesteps)
        if reset_num_timesteps:
            self.num_timesteps = 0
            self._log_position = (0, 0)
        size, position = self._log_position
        if size != len(transitions):
            position = 0
        generator = None if sampling == "sequential" or self.trace_decay else self._streams["rows"]
        source = LogSource(transitions, self._network, self._estimand, generator, position, n_updates)
        self._source = source
        name = tb_log_name or type(self).__name__
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, name, reset_num_timesteps)
        self.start_time = time.time_ns()
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + n_updates
        self.ep_info_buffer = self.ep_success_buffer = None
        end = self.num_timesteps + (self._draw_stop(n_updates) if random_stop else n_updates)
        self._bind()
        with self._training(self._init_callback(callback), progress_bar, log_interval, name, 1) as callbacks:
            going = True
            while going and self.num_timesteps < end:
                callbacks.root.on_rollout_start()
                stop = min(end, self.num_timesteps + int(log_interval or 10_000))
                while going and self.num_timesteps < stop:
                    due = callbacks.next_due()
                    stride = max(int(min(stop, due)) - self.num_timesteps, 1)
                    self.num_timesteps += stride
                    source.n_waiting += stride
                    callbacks.skip(stride - 1)
                    if due == 0:  # The callback may hold the network itself.
                        self._flush()
                    going = bool(callbacks.root.on_step())
                self._current_progress_remaining = 1 - self.num_timesteps / self._total_timesteps
                self._end_rollout(callbacks, log_interval)
        source.review_ratios()
        self._state.fit_streams(0)  # A trace holds the last rows' features, and would be saved.
        self._bind()
        return self

    def predict(
        self,
        observation: Batch,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """
        The target policy's action, as in SB3.

        :param action_masks: Which actions are allowed, by sb3-contrib's convention: one mask, or one for each row.
        """
        is_batch = self.policy.is_vectorized_observation(map_batch(np.asarray, observation))
        seen = checked("observation", observation, self.observation_space)
        try:
            masks = None if action_masks is None else MaskCheck(self.action_space)(action_masks, batch_size(seen), True)
        except Misfit as misfit:
            raise ValueError(f"predict got {misfit.fact}, so it cannot choose an action. {misfit.fix}") from None
        raw = View.of(self).as_raw(seen)
        target = self._estimand.target
        if deterministic:
            actions = target.as_actions(target(raw, masks).mode())
        else:
            actions = target.act(raw, self._streams["predict"], masks)
        return actions if is_batch else actions.squeeze(axis=0), state

    def predict_values(self, observations: Batch, actions: np.ndarray | None = None) -> np.ndarray:
        """
        The target policy's values, of shape ``(n,)``, in the environment's units. Under ``per="step"`` they are
        differential values, of which only the differences count. It warns if they have not converged.

        :param observations: One observation or a batch.
        :param actions: With ``action_values=True``, gives Q(s, a) in place of V(s).
        """
        values = self._values()
        observations = checked("observations", observations, self.observation_space)
        found = values.of_states(observations) if actions is None else values.of_actions(observations, actions)
        self._warn_if_unconverged(VALUES)
        return found

    def estimate(self, start_observations: Batch) -> Estimate:
        """The target's mean discounted value from these starts, with no time limit, and how far to trust it."""
        if self.per == STEP:
            raise ValueError(
                "Under per='step' a start has no discounted value. Read average_reward, or use evaluate_policies for "
                "an interval."
            )
        values = self._values()
        return values.estimate(self._rows(), checked("start_observations", start_observations, self.observation_space))

    @property
    def average_reward(self) -> float:
        """Under ``per="step"``, the target's reward per step. It warns if that has not converged."""
        if self.per != STEP:
            raise AttributeError("This model learns discounted values, and no reward per step. Use per='step'.")
        self._warn_if_unconverged(AVERAGE_REWARD)
        return self._average_level

    @property
    def _average_level(self) -> float:
        return self._state.get_buffer("means")[AVERAGE_LEVEL].item()

    def _warn_if_unconverged(self, quantity: str) -> None:
        """A callback that reads the values knows that the run is not over."""
        self._flush()
        if not self._is_learning and (doubt := self._doubts().get(quantity)):
            warn(doubt, "not_converged")

    def _doubts(self) -> dict[str, str]:
        self._flush()
        if self._source and self._verdict[0] != self._n_updates and (sample := self._source.sample()):
            with suppress(ValueError), np.errstate(all="ignore"):  # `learn` reports what it cannot learn from.
                self._verdict = self._n_updates, self._values().doubts(*sample, self._average_level, self._n_updates)
        return self._verdict[1]

    def _values(self) -> Values:
        return Values(self.policy, self._estimand, View.of(self))

    def _rows(self) -> Transitions | None:
        """Those that the model has learnt from, if it has them."""
        self._flush()
        if self._source is not None:
            return self._source.evidence()
        return from_columns(self._saved_rows) if self._saved_rows else None

    def snapshot(self) -> Snapshot:
        """:meta private:"""
        return Snapshot(
            policy=self.policy,
            aux=self._state.aux,
            estimand=self._estimand,
            rule_name=self._rule_name,
            spare_rule=self._spare_rule,
            has_learnt=self._n_updates > 0,
            log=self._source.log if isinstance(self._source, LogSource) else None,
            has_level=self._has_level,
            means=self._state.get_buffer("means").numpy(),
        )

    def _spare_rule(self) -> Rule:
        large = "_state", "_streams", "_mdp_states", "observation_space", "action_space", "ep_info_buffer"
        return spare_copy(self, {*PolicyEvaluation._excluded_save_params(self), *large}).directions

    def _draw_stop(self, total: int) -> int:
        return int(self._streams["stop"].integers(check_count("The number of steps", total)))

    def _adopt(self, log: Transitions) -> None:
        if not isinstance(log, Transitions):
            raise TypeError(f"learn_from got a {type(log).__name__}. Put the data in a Transitions first.")
        check_has_probabilities(log, self.action_values, self.behavior_policy is not None, self.trace_decay)
        mdp = provenance_of(log).mdp or find_mdp(self.env)
        if self._policy is None:
            self.observation_space, self.action_space = self._pair.spaces_of(log)
            self.n_envs = 1
            self._mdp_states = (mdp.features, mdp.terminal) if mdp else None
            self._setup_model()
        self._set_mdp(mdp)

    # Settings and networks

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
    def _has_level(self) -> bool:
        return bool(self.center_rewards) or self.per == STEP

    @property
    def _defaults(self) -> defaults.Defaults:
        rule = self._built_in[1]
        network = defaults.network_kind(self.policy_class, self.policy_kwargs)
        if rule and self._is_tuned:
            return defaults.tuned(rule, network, self._has_level)
        return defaults.plain(rule, network, issubclass(self.policy_class, MlpPolicy), self._has_level, self.gamma)

    @property
    def _rule_name(self) -> str | None:
        """The built-in rule that ``directions`` is, unless a subclass, a mixin or the instance has another."""
        function, name = self._built_in
        return name if getattr(self.directions, "__func__", None) is function else None

    @property
    def _estimand(self) -> Estimand:
        """What is being estimated now. It is replaced, never changed."""
        known = self._known_estimand or self._bind_policies()
        gamma = 1.0 if self.per == STEP else self.gamma
        if (known.gamma, known.trace_decay) != (gamma, self.trace_decay):
            known = known._replace(gamma=gamma, trace_decay=self.trace_decay)
        self._known_estimand = known
        return known

    def _build_aux(self, policy: ValuePolicy) -> nn.Module:
        return AuxVector(sum(parameter.numel() for parameter in policy.parameters()))

    def _check_arguments(self) -> None:
        if self.per not in (None, STEP):
            raise ValueError(f"per is {self.per!r}, which is unknown here. Use 'step', or None for discounted values.")
        if self._policy is None:
            self._choose_centering()
        check_range("gamma", self.gamma, 0, 1)
        chosen = self._defaults
        for name in self._rate_names:
            if getattr(self, name) is None:
                vars(self)[name] = getattr(chosen, name)
        for name in ("projection_radius", "step_rule", "normalize_observations", "normalize_rewards"):
            if getattr(self, name) == AUTO:
                vars(self)[name] = getattr(chosen, name)
        super()._check_arguments()
        checked_step(self.step_rule, self.projection_radius)  # type: ignore[arg-type]
        check_range("trace_decay", self.trace_decay, 0, 1)

    def _choose_centering(self) -> None:
        if self.center_rewards == AUTO:
            vars(self)["center_rewards"] = self._rule_name is not None
        check_flag("center_rewards", self.center_rewards)
        if self.gamma == 1 and not (self._n_updates or self._is_tuned):
            vars(self)["center_rewards"] = False

    def _setup_model(self) -> None:
        self._check_arguments()
        chosen = self._defaults
        self.policy_kwargs = chosen.policy_kwargs | self.policy_kwargs
        normalize_observations = self.normalize_observations
        if normalize_observations is None:
            normalize_observations = defaults.network_kind(self.policy_class, self.policy_kwargs) == defaults.MLP
        self._policy = policy = self._build_policy(
            action_values=check_flag("action_values", self.action_values),
            has_level=self.center_rewards and self.per != STEP,
            normalize_observations=check_flag("normalize_observations", normalize_observations),
            reward_unit=chosen.unit if check_flag("normalize_rewards", self.normalize_rewards) else 0.0,
        )
        self._level_pace = chosen.level_pace
        with torch_seed(self._weight_seed + 1):
            aux = self._build_aux(policy)
        self._state = new_state(policy.network, aux)
        self._state.follow(policy)
        self._build_optimizer(policy, policy.network, aux)
        self._bind()
        self._set_mdp(find_mdp(self.env))

    def _bind(self) -> None:
        self._flush()
        if self._policy is not None:
            self._state.fit_streams(self.n_envs if self.trace_decay else 0)
        super()._bind()

    @property
    def _engine_settings(self) -> tuple:
        """An engine is made anew if any of these changes."""
        return self.backend, self.directions, bool(self.trace_decay)

    def _make_engine(self, compiled: bool) -> Engine:
        policy, name = self._network, self._rule_name
        self._bound_to = self._engine_settings
        arguments = policy, self._state, self._meter.train_sums
        if not compiled:
            return TorchEngine(*arguments, self.directions, policy.optimizer if policy.optimizer_class else None)
        if name is None:
            raise Unsupported(f"{type(self).__name__} has its own update rule", obvious=True)
        return CompiledEngine(*arguments, name, self._engine_after)

    def _engine_after(self, error: CompileError) -> Engine:
        self._fall_back(error)
        return self._engine

    def _has_same_policy(self) -> bool:
        return self._policy is self._watched and self._bound_to == self._engine_settings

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
        return Estimand(target, behavior, self.gamma, self.per == STEP, self.trace_decay)

    def _excluded_save_params(self) -> list[str]:
        data = "rows", "_saved_rows", "_evidence"  # The last is release 0.1.0's summary of its rows.
        return [*super()._excluded_save_params(), "_policy", "_pair", "_known_estimand", "_source", *data]

    def _data_to_save(self) -> dict[str, Any]:
        self._doubts()  # A loaded model has no rows to judge by.
        rows = self._rows()
        data = super()._data_to_save() | self._pair.saved() | {"_rule_owner": self._rule_owner()}
        data["rows"] = rows and columns_to_save(rows, self.action_space)
        return data | {name: None for name in self._rate_names if isinstance(data[name], Annealed)}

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
        self._saved_rows = data.pop("rows", None)
        super()._restore(data, parameters)

    # Transitions wait, and are applied in blocks. Nobody can tell: they are applied before any setting changes, before
    # the weights are read, and before each call of a callback that looks at every step.

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._set_mdp(find_mdp(self.env))

    def set_random_seed(self, seed: int | None = None) -> None:
        """Restart the model's own generators; given a seed, also the global ones and the environment's, as in SB3."""
        super().set_random_seed(seed)
        if isinstance(self._source, LogSource):
            self._source.forget()

    @property
    def _actor(self) -> BoundPolicy:
        estimand = self._estimand
        return estimand.behavior or estimand.target

    @contextmanager
    def _training(self, *arguments: Any) -> Iterator[Callbacks]:
        self._is_learning = True
        try:
            with super()._training(*arguments) as callbacks:
                yield callbacks
        finally:
            self._is_learning = False

    def _begin_annealing(self, reset_num_timesteps: bool) -> None:
        """Each call anneals the tuned step sizes anew, unless it goes on with one that was stopped."""
        if reset_num_timesteps:
            self._first_step = 0
        elif self.num_timesteps >= self._total_timesteps:
            self._first_step = self.num_timesteps

    def _rates(self, name: str, clock: np.ndarray) -> np.ndarray:
        """A step size for each of the next updates, given the number of steps before each."""
        rate = getattr(self, name)
        first = self._first_step if isinstance(rate, Annealed) else 0
        progress = np.maximum(1 - (clock - first) / max(self._total_timesteps - first, 1), 0)
        return rate(progress) if isinstance(rate, Annealed) else rates_at(name, rate, progress, self._n_updates)

    def _present_rate(self) -> float:
        return self._rates("learning_rate", np.array([self.num_timesteps])).item()

    def _choose_loop(self, callbacks: Callbacks) -> None:
        super()._choose_loop(callbacks)
        is_watched = callbacks.next_due() == 0
        self._most_waiting = 1 if is_watched else block_rows(self._network)

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        self._acting = View.of(self).present(observations)
        return self._actor.act(self._acting, self._streams["acting"], masks)

    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        if self.per == STEP:
            steps = restarted(steps, new_obs)
        if self._vec_normalize_env is not None:
            steps = steps._replace(rewards=self._raw_rewards(steps.rewards))
        self._add(View.of(self).live_rows(steps, self._acting))

    def _add(self, rows: Rows) -> None:
        assert isinstance(self._source, LiveSource)
        self._source.add(rows, self.num_timesteps)
        if self._source.n_waiting >= self._most_waiting:
            self._flush()

    def _agent_obstacle(self) -> str | None:
        return super()._agent_obstacle() or table_obstacle(self._network.encoder, self._estimand.target, self._actor)

    def _longest_stretch(self) -> int:
        return max(block_rows(self._network) // self.n_envs, 1)

    def _agent(self) -> Agent:
        agent, shape = self._table_agent, (self._longest_stretch(), self.n_envs)
        if agent is None or (agent.policy, agent.shape) != (self._actor, shape):
            features = self._mdp_states[0] if self._mdp_states else None
            agent = TableAgent(self._actor, self._network.encoder, features, self._streams["acting"], shape)
        self._table_agent = agent
        return agent.begin(self._boundary.starts)

    def _rates_ahead(self, n_steps: int) -> np.ndarray:
        """The loop only records. Rates are read when a block is applied."""
        return np.zeros((n_steps, 0))

    def _after_stretch(self, stretch: Stretch) -> None:
        assert self._table_agent is not None and isinstance(self._source, LiveSource)
        if len(stretch.rewards):
            steps = self._table_agent.steps(stretch.rewards, stretch.endings, self._boundary.has_masks)
            if self.per == STEP:
                later = take(steps.observations, slice(self.n_envs, None))
                steps = restarted(steps, concatenate([later, self._boundary.observations]))
            self._add(Rows(steps, steps.observations, steps.next_observations))

    def _diverged(self) -> ValueError:
        """The loop stops only if the table has no action, and then the policy itself says why."""
        assert self._table_agent is not None
        observations, masks = self._table_agent.present()
        self._actor(observations, masks)
        return ValueError(
            f"At step {self.num_timesteps + self.n_envs} the observation {observations} is not exactly a state's "
            "features, so the policy table has no row for it. Give every environment the same features."
        )

    def _flush(self) -> None:
        source = self._source
        if source is None or not source.n_waiting or self._flushing:
            return
        self._flushing = True
        try:
            self._refresh()
            recipe = Recipe(self._engine.policy, self._estimand, self._streams["target"])
            if isinstance(source, LiveSource):
                self._apply(source.take(recipe))
            else:
                self._apply_log(source, recipe)
        finally:
            self._flushing = False
            source.discard()

    def _apply_log(self, source: LogSource, recipe: Recipe) -> None:
        try:
            while source.n_waiting:
                self._apply(source.take(recipe, View.of(self), self.num_timesteps, self._rule_name is None))
        finally:
            self.num_timesteps -= source.n_waiting
            if source.generator is None:
                self._log_position = len(source.log), source.position

    def _apply(self, due: Due) -> None:
        rates = aux_rates = self._rates("learning_rate", due.clock)
        if self.aux_learning_rate is not None:
            aux_rates = self._rates("aux_learning_rate", due.clock)
        rule, radius = checked_step(self.step_rule, self.projection_radius)  # type: ignore[arg-type]
        kappa = float(getattr(self, "aux_regularization", 0))
        settings = Settings(
            due.first, rates, aux_rates, rule, radius, kappa, self._has_level, self._level_pace, self._n_updates
        )
        n_applied = self._engine.update(due.block, due.steps, settings)
        self._n_updates += n_applied
        if n_applied < len(rates):
            raise DivergenceError(
                f"{type(self).__name__} diverged at step {due.clock[n_applied] + 1}, and stopped before its weights "
                f"overflowed. {self._divergence_advice}"
            )
