"""Learning a policy's value from a live environment or from a log."""

import time
from abc import abstractmethod
from functools import partial
from typing import Any, Self

import numpy as np
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_tdac.core.checks import MaskCheck, Misfit
from sb3_tdac.core.errors import check_choice, check_count
from sb3_tdac.core.spaces import Batch, as_batch, batch_size, channels_first, check_spaces, map_batch
from sb3_tdac.logs.columns import action_space_of, check_column, observation_space_of
from sb3_tdac.logs.transitions import Transitions, provenance_of
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc.estimate import Estimate, Evidence
from sb3_tdac.tdc.feeding import EvaluationFeeding
from sb3_tdac.tdc.log_source import LogSource, check_has_probabilities
from sb3_tdac.tdc.snapshot import Snapshot, spare_copy
from sb3_tdac.tdc.sources import LiveSource, as_raw, as_seen
from sb3_tdac.tdc.step import Rule, Step, Vector
from sb3_tdac.tdc.values import Values


class PolicyEvaluation(EvaluationFeeding):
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

    _algorithm = "PolicyEvaluation"
    _evidence = Evidence()  # what a loaded model knows of its data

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
                self._source = LiveSource(self._network.encoder.size)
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
        size, position = self._log_position
        reading = self._streams["rows"] if sampling == "iid" else None, position * (size == len(transitions)), n_updates
        self._source = source = LogSource(transitions, self.observation_space, self.action_space, *reading)
        name = tb_log_name or type(self).__name__
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, name, reset_num_timesteps)
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps
        self._total_timesteps, self.ep_info_buffer, self.ep_success_buffer = self.num_timesteps + n_updates, None, None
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
        seen = self._checked("observation", observation, self.observation_space)
        try:
            masks = None if action_masks is None else MaskCheck(self.action_space)(action_masks, batch_size(seen), True)
        except Misfit as misfit:
            raise ValueError(f"predict got {misfit.fact}, so it cannot choose an action. {misfit.fix}") from None
        raw, target, rng = as_raw(self, seen), self._target, self._streams["predict"]
        actions = target.as_actions(target(raw, masks).mode()) if deterministic else target.act(raw, rng, masks)
        return actions if is_batch else actions.squeeze(axis=0), state

    def predict_values(self, observations: Batch, actions: np.ndarray | None = None) -> np.ndarray:
        """
        The target policy's values, of shape ``(n,)``, in the environment's units.

        :param observations: One observation or a batch.
        :param actions: With ``action_values=True``, gives Q(s, a) in place of V(s).
        """
        values, observations = self._values(), self._checked("observations", observations, self.observation_space)
        if actions is None:
            return values.of_states(observations)
        if not self.action_values:
            raise ValueError("This model learns state values, so it takes no actions. Use action_values=True.")
        actions = self._checked("actions", actions, self.action_space)
        if len(actions) != batch_size(observations):
            raise ValueError(f"There are {batch_size(observations)} observations but {len(actions)} actions.")
        return values.of_actions(observations, actions)

    def estimate(self, start_observations: Batch) -> Estimate:
        """The target's mean discounted value from these starts, with no time limit, and how far to trust it."""
        values, starts = self._values(), self._checked("start_observations", start_observations, self.observation_space)
        return self._current_evidence().estimate(
            self._estimand,
            self.policy.parameters_to_vector(),
            as_raw(self, starts),
            lambda raw: values.of_states(as_seen(self, raw)),
            lambda: values.mean_gradient(starts),
        )

    @staticmethod
    def _checked(name: str, values: Batch, space: Any) -> Batch:
        return check_column(name, as_batch(values, space, name), space)

    @property
    def _target(self) -> BoundPolicy:
        return self._estimand.target

    def _values(self) -> Values:
        return Values(self.policy.parts(), self._target, partial(as_raw, self), self._block_rows)

    def _current_evidence(self) -> Evidence:
        self._flush()
        return self._evidence if self._source is None else Evidence(self._source.evidence())

    def _snapshot(self) -> Snapshot:
        log = self._source.log if isinstance(self._source, LogSource) else None
        policy, rule = self.policy, (self._rule_name, self._spare_rule)
        return Snapshot(policy, self._state.aux, self._estimand, *rule, self._n_updates > 0, log)

    def _spare_rule(self) -> Rule:
        large = "_state", "_streams", "_evidence", "_mdp_states", "observation_space", "action_space", "ep_info_buffer"
        return spare_copy(self, {*PolicyEvaluation._excluded_save_params(self), *large}).directions

    def _data_to_save(self) -> dict[str, Any]:
        evidence = self._current_evidence().to_save(lambda: self._estimand)
        return super()._data_to_save() | {"_evidence": evidence}

    @classmethod
    def _read(cls, path: Any, changes: dict[str, Any], print_system_info: bool) -> tuple[dict, dict]:
        data, parameters = super()._read(path, changes, print_system_info)
        return data | {"_evidence": Evidence.from_save(data.get("_evidence"), changes)}, parameters

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        super()._restore(data, parameters)
        self._evidence = self._evidence._replace(summarised=self._estimand)

    def _draw_stop(self, total: int) -> int:
        return int(self._streams["stop"].integers(check_count("The number of steps", total)))

    def _adopt(self, log: Transitions) -> None:
        if not isinstance(log, Transitions):
            raise TypeError(f"learn_from got a {type(log).__name__}. Put the data in a Transitions first.")
        check_has_probabilities(log, self.action_values, self.behavior_policy is not None)
        mdp = provenance_of(log).mdp or find_mdp(self.env)
        if self._policy is None:
            # The log's own spaces, else those that the policies imply, else what the data show.
            observed, acted = self._pair.known_spaces(
                isinstance(log.observations, np.ndarray) and log.observations.ndim == 1
            )
            observation_space = log.observation_space or observed or observation_space_of(log.observations)
            action_space = log.action_space or acted or action_space_of(log.actions)
            check_spaces(observation_space, action_space)
            self.observation_space, self.action_space = channels_first(observation_space), action_space
            self.n_envs, self._mdp_states = 1, (mdp.features, mdp.terminal) if mdp else None
            self._setup_model()
        self._set_mdp(mdp)
