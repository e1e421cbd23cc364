"""Learning a policy's value from a live environment or from a log."""

import time
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from torch import Tensor

from sb3_tdac.core.errors import DivergenceError, check_choice, check_count
from sb3_tdac.core.record import Steps
from sb3_tdac.core.schedules import rates_at
from sb3_tdac.core.spaces import Batch, as_batch, batch_size, channels_first, check_spaces, map_batch
from sb3_tdac.core.step_rules import STEP_RULES
from sb3_tdac.logs.columns import action_space_of, check_column, observation_space_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.sb3.cadence import next_due, skip
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc.block import Block, Rows, make_block
from sb3_tdac.tdc.estimate import Estimand, Estimate, Evidence
from sb3_tdac.tdc.setup import EvaluationSetup
from sb3_tdac.tdc.sources import LiveSource, LogSource, as_raw, as_seen
from sb3_tdac.tdc.update import Settings, Step
from sb3_tdac.tdc.values import mean_gradient, state_values

BLOCK_ROWS = 4096
BLOCK_NUMBERS = 2**21  # of encoded observations, which bounds a block of images


class PolicyEvaluation(EvaluationSetup):
    """
    Learns the discounted value of a target policy from another policy's transitions. A subclass supplies the rule by
    overriding :meth:`directions`.

    A policy is a table, a trained model, a function or a :class:`~sb3_tdac.FixedPolicy`. Rates are numbers, SB3
    schedules or :class:`~sb3_tdac.ByUpdate`; ``None`` takes one that suits the rule and the network.

    :param policy: The value network: ``"MlpPolicy"``, ``"LinearPolicy"``, ``"SpiralPolicy"``, ``"CnnPolicy"`` or
        ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id; ``None`` takes the spaces from the first log.
    :param learning_rate: The step size of the value weights (alpha).
    :param aux_learning_rate: That of the auxiliary weights (beta).
    :param gamma: The discount.
    :param projection_radius: Radius of the ball round 0 that holds the auxiliary weights; ``None`` for none.
        ``"auto"`` is 3 for the built-in MLPs, except under TDRC, and otherwise none.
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

    _divergence_advice = "Lower learning_rate and aux_learning_rate, set a smaller projection_radius, or use TDRC."
    _source: LiveSource | LogSource | None = None
    _evidence = Evidence()  # what a loaded model knows of its data
    _log_position = (0, 0)  # the length of the last log read in sequence, and its next row
    _flushing = False

    @abstractmethod
    def directions(self, step: Step) -> tuple[Tensor, Tensor | None]:
        """
        The rule: the directions in which one transition moves the value weights and the auxiliary weights.

        Step sizes, the step rule and the projection are applied afterwards. Any attribute that the rule keeps on
        ``self`` is saved with the model.

        :param step: The transition, with its TD error and gradients.
        :return: Two flat vectors. The second is ``None`` if the rule has no use for ``step.omega``.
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
            self._bind_policies(find_mdp(self.env))
            if reset_num_timesteps or not isinstance(self._source, LiveSource):
                self._source = LiveSource(self)
        stop_after = self._draw_stop(total_timesteps) if random_stop else None
        name = tb_log_name or type(self).__name__
        return self._learn_live(
            total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar, stop_after
        )

    def learn_from(
        self,
        transitions: Transitions,
        total_updates: int | None = None,
        sampling: str = "iid",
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
        """
        check_choice("sampling", sampling, ("iid", "sequential"))
        self._adopt(transitions)
        n_updates = check_count("total_updates", len(transitions) if total_updates is None else total_updates, low=0)
        if reset_num_timesteps:
            self.num_timesteps, self._log_position = 0, (0, 0)
        self._source = source = LogSource(self, transitions, sampling == "sequential")
        name = tb_log_name or type(self).__name__
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, name, reset_num_timesteps)
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        self._total_timesteps, self.ep_info_buffer, self.ep_success_buffer = self.num_timesteps + n_updates, None, None
        end = self.num_timesteps + (self._draw_stop(n_updates) if random_stop else n_updates)
        self._bind()
        with self._training(self._init_callback(callback), progress_bar, log_interval, name, 1) as hooks:
            going = True
            while going and self.num_timesteps < end:
                hooks.on_rollout_start()
                stop = min(end, self._next_dump(log_interval or 10_000, 1))
                while going and self.num_timesteps < stop:
                    due = next_due(hooks, self.num_timesteps, 1)
                    stride = max(int(min(stop, due)) - self.num_timesteps, 1)
                    self.num_timesteps += stride
                    source.n_waiting += stride
                    skip(hooks, stride - 1, self.num_timesteps)
                    going = bool(hooks.on_step())
                self._current_progress_remaining = 1 - self.num_timesteps / self._total_timesteps
                self._end_rollout(hooks, log_interval)
        return self

    def predict(
        self, observation: Batch, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """The target policy's action, as in SB3."""
        is_batch = self._network.is_vectorized_observation(map_batch(np.asarray, observation))
        raw, target = as_raw(self, as_batch(observation, self.observation_space)), self._target
        actions = target.as_actions(target(raw).mode()) if deterministic else target.act(raw, self._streams["predict"])
        return actions if is_batch else actions.squeeze(axis=0), state

    def predict_values(self, observations: Batch, actions: np.ndarray | None = None) -> np.ndarray:
        """
        The target policy's values, of shape ``(n,)``, in the environment's units.

        :param observations: One observation or a batch.
        :param actions: With ``action_values=True``, gives Q(s, a) in place of V(s).
        """
        policy, observations = self.policy, self._checked("observations", observations, self.observation_space)
        if actions is None:
            return state_values(self, observations)
        if not self.action_values:
            raise ValueError("This model learns state values, so it takes no actions. Use action_values=True.")
        actions = self._checked("actions", actions, self.action_space)
        if len(actions) != batch_size(observations):
            raise ValueError(f"There are {batch_size(observations)} observations but {len(actions)} actions.")
        return policy._numpy_values(policy.encoder(observations), *policy._extras_and_heads(actions))

    def estimate(self, start_observations: Batch) -> Estimate:
        """The target's mean discounted value from these starts, with no time limit, and how far to trust it."""
        starts = self._checked("start_observations", start_observations, self.observation_space)
        return self._current_evidence().estimate(
            self._estimand(),
            self.policy.parameters_to_vector(),
            as_raw(self, starts),
            lambda raw: state_values(self, as_seen(self, raw)),
            lambda: mean_gradient(self, starts),
        )

    @staticmethod
    def _checked(name: str, values: Batch, space: Any) -> Batch:
        return check_column(name, as_batch(values, space, name), space)

    def _estimand(self) -> Estimand:
        return Estimand(self._target, self.gamma, self.observation_space)

    def _current_evidence(self) -> Evidence:
        self._flush()
        return self._evidence if self._source is None else Evidence(self._source.evidence())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_source", "_flushing"]

    def _data_to_save(self) -> dict[str, Any]:
        return super()._data_to_save() | {"_evidence": self._current_evidence().to_save(self._estimand)}

    @classmethod
    def _read(cls, path: Any, header: dict, changes: dict[str, Any], print_system_info: bool) -> tuple[dict, dict]:
        data, parameters = super()._read(path, header, changes, print_system_info)
        return data | {"_evidence": Evidence.from_save(data.get("_evidence"), changes)}, parameters

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        super()._restore(data, parameters)
        self._evidence = self._evidence._replace(summarised=self._estimand())

    def _draw_stop(self, total: int) -> int:
        return int(self._streams["stop"].integers(check_count("The number of steps", total)))

    def _adopt(self, log: Transitions) -> None:
        if not isinstance(log, Transitions):
            raise TypeError(f"learn_from got a {type(log).__name__}. Put the data in a Transitions first.")
        self._freeze_policies()
        if not self.action_values and self.behavior_policy is None and log.behavior_log_probs is None:
            raise ValueError(
                "The log has no behavior_log_probs, so state values cannot be corrected for the policy that made it. "
                "Pass behavior_policy, or use action_values=True, which needs no probabilities."
            )
        if self._policy is None:
            observation_space, action_space = self._spaces_for(log)
            check_spaces(observation_space, action_space)
            self.observation_space, self.action_space = channels_first(observation_space), action_space
            self.n_envs = 1
            self._set_mdp(log._mdp)
            self._setup_model()
        self._bind_policies(log._mdp or find_mdp(self.env))

    def _spaces_for(self, log: Transitions) -> tuple[spaces.Space, spaces.Space]:
        """The log's own, else those of a model that serves as a policy, else what the data show."""
        sources = [fixed._source for _, fixed in self._fixed.values() if fixed]
        known: dict[str, Any] = next((source["arguments"] for source in sources if isinstance(source, dict)), {})
        action_space = log.action_space or known.get("action_space")
        tables = [source for source in sources if isinstance(source, np.ndarray) and source.ndim == 2]
        if tables and isinstance(log.observations, np.ndarray) and log.observations.ndim == 1:
            known["observation_space"], action_space = map(spaces.Discrete, tables[0].shape)
        observation_space = log.observation_space or known.get("observation_space")
        return observation_space or observation_space_of(log.observations), action_space or action_space_of(log.actions)

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        assert isinstance(self._source, LiveSource)
        return self._source.act()

    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        assert isinstance(self._source, LiveSource)
        self._source.add(steps)
        if self._source.n_waiting >= self._block_rows:
            self._flush()

    @property
    def _block_rows(self) -> int:
        return max(min(BLOCK_ROWS, BLOCK_NUMBERS // self._network.encoder.size), 1)

    def _make_block(self, rows: Rows, generator: np.random.Generator) -> Block:
        behavior = None if rows.behavior_log_probs is not None else self._behavior
        return make_block(rows, self._network, self._target, behavior, self.gamma, generator)

    def _flush(self) -> None:
        source = self._source
        if source is None or not source.n_waiting or self._flushing:
            return
        self._flushing = True
        try:
            self._refresh()
            while source.n_waiting:
                rows, steps = source.take(self._block_rows)
                self._apply(self._make_block(rows, self._streams["target"]), steps)
        finally:
            self._flushing = False
            source.discard()

    def _apply(self, block: Block, steps: np.ndarray) -> None:
        """:param steps: The number of steps taken before each row's, which sets the progress of schedules."""
        progress = np.maximum(1 - steps / self._total_timesteps, 0)
        rates = aux_rates = rates_at("learning_rate", self.learning_rate, progress, self._n_updates)
        if self.aux_learning_rate is not None:
            aux_rates = rates_at("aux_learning_rate", self.aux_learning_rate, progress, self._n_updates)
        kappa = float(getattr(self, "aux_regularization", 0))
        settings = Settings(rates, aux_rates, STEP_RULES.index(self.step_rule), self._radius, kappa, self._n_updates)
        n_applied = self._engine.update(block, settings)
        self._n_updates += n_applied
        if n_applied < len(steps):
            raise DivergenceError(
                f"{type(self).__name__} diverged at step {steps[n_applied] + 1}, and stopped before its weights "
                f"overflowed. {self._divergence_advice}"
            )
