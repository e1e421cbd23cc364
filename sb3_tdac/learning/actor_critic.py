"""The calls that STAC and TDAC have in common, and the parts that serve them."""

import copy
import os
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import tqdm

from sb3_tdac import export
from sb3_tdac.core.errors import check_count, tell, warn
from sb3_tdac.core.goal import AUTO, EPISODE, STEP, Goal, Idling
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.ranges import RangeCheck
from sb3_tdac.core.record import CONTINUED, Steps, leads_to_restart
from sb3_tdac.core.spaces import Batch, channels_first, check_spaces, take
from sb3_tdac.core.step_rules import ByUpdate, rate_at
from sb3_tdac.core.window import batched, check_holdable, hold
from sb3_tdac.export.controller import Controller, describe_inputs, describe_spaces
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.kernels.predictor import Predictor
from sb3_tdac.learning import cloning
from sb3_tdac.learning.averaging import Averager
from sb3_tdac.learning.engine import ActorState, Engine, Resources
from sb3_tdac.learning.limits import Validation
from sb3_tdac.learning.own_loop import Intake, Turn, are_equal, missing_context
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.sb3.algorithm import ROLLOUT_STEPS, Learner
from sb3_tdac.sb3.compiled_loop import Stretch
from sb3_tdac.sb3.policy import ActingPolicy, Parts
from tdac_envs.compiler.jit import CompileError

MOST_OVERRIDDEN = 0.95  # the share of a rollout's steps above which the user is told


class ActorCritic(Learner):
    """
    A learner that improves a policy. A subclass sets its arguments, calls :meth:`_take_spaces`, and in ``_setup_model``
    builds ``policy`` and ``_state`` and calls ``_bind``.

    :ivar _inputs: What ``export`` needs to know of the task.
    :ivar _turn: Where the user's own loop stands, while that drives the model.
    """

    _settings = (*Learner._settings, "limits")
    _fixed_settings = (*Learner._fixed_settings, "action_repeat", "per", "history")
    _transient = (*Learner._transient, "_averager", "_schedules", "_is_logging", "_intake", "_range_check")
    _takes_composite_actions: ClassVar[bool] = True

    policy: ActingPolicy = None  # type: ignore[assignment]  # once it is built
    per: str
    limits: dict[str, float] | None
    action_repeat: int
    history: int
    _state: ActorState
    _limited: list[str] | None = None  # the names that the state was made for
    _turn: Turn | None = None
    _is_logging = False

    def __init__(self, policy: Any, env: GymEnv | str | None, learning_rate: Any, **arguments: Any) -> None:
        self._clock = np.zeros(1, np.int64)
        self._decisions: dict[str, np.ndarray] = {}
        super().__init__(policy, env, learning_rate, **arguments)
        self._inputs: dict[str, Any] = {}

    # What a learner supplies, besides `_diverged`

    @abstractmethod
    def _new_engine(self, parts: Parts, resources: Resources, compiled: bool) -> Engine:
        """Raise ``Unsupported`` if the kernels cannot run this model."""

    @abstractmethod
    def _review(self) -> None:
        """Called when the engine has no ``steps_left``. It is the place to tell ``_averager`` of them."""

    @abstractmethod
    def _learn_from_teacher(self, steps: Steps, advance: Callable[[float], Any]) -> cloning.Match:
        """
        The engine has one stream, and is prepared.

        :param advance: Is told of each share of the work that is done.
        """

    @property
    def _averages(self) -> bool:
        """
        Whether the user is to get the average of the actor's recent weights. With a rate of 0, or frozen weights,
        learning goes on from the very policy that the user saw.
        """
        return self.learning_rate != 0 and all(weights.requires_grad for weights in self.policy.actor.parameters())

    @property
    @abstractmethod
    def _has_terminated(self) -> bool:
        """Whether ``per="auto"`` has come to mean per episode."""

    def _configure(self, engine: Any) -> None:
        """Give an engine the model's settings."""
        rates = [(index, name, getattr(self, name)) for index, name in enumerate(self._rate_names)]
        engine.exchange.rates[:] = [rate_at(name, rate, 1.0, self._n_updates) for _, name, rate in rates]
        self._schedules = [entry for entry in rates if callable(entry[2])]
        self._state.reviews.validation.set_bounds(list(self._goal.limits.values()))

    # The user's calls

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """
        The policy's action, as in SB3. It learns nothing.

        With a ``history`` or an ``action_repeat``, pass back the ``state`` that it returns, which holds the past steps
        and the actions that are held.

        :param action_masks: Which actions are allowed, by sb3-contrib's convention: one mask, or one for each row.
        """
        masks = {}
        if action_masks is not None:
            check_holdable(self.action_repeat)
            masks["action_masks"] = action_masks
        elif self._inputs.get("masks"):
            warn(
                "This model has learnt under action masks, but predict got none, so it may choose a forbidden action. "
                "Pass action_masks, or score it with evaluate_average_reward or sb3-contrib's maskable "
                "evaluate_policy.",
                "masks",
            )
        actions, kept = self.policy.predict(observation, state, episode_start, deterministic, **masks)
        shape = self.action_space.shape or ()
        held = ()
        if self.action_repeat > 1:
            actions, held = hold(actions, shape, state, episode_start, self.action_repeat)
        if self.history:
            return actions, (batched(actions, shape), kept[1], *held)
        return actions, held or kept

    def act(self, observation: Any, action_masks: Any = None) -> Any:
        """
        Choose an action in a loop of your own. It explores, as ``learn`` does. Carry it out, then call :meth:`observe`.
        It warns if a reading is far outside the range that training has seen.

        :param observation: One raw observation.
        :param action_masks: Which actions are allowed, by sb3-contrib's convention.
        """
        turn = self._turn
        batch, masks = self._intake.for_act(turn, self.num_timesteps + 1, observation, action_masks)
        if turn is None or self._is_stale or not self._is_logging:
            turn = self._take_over(batch)
        self._refresh()
        if turn.action is not None:
            turn.skip()
            self._begin_episodes(batch)
        if turn.last_reward is not None:
            reward, turn.last_reward = turn.last_reward, None
            self._learn_from_turn(turn, reward, batch, turn.last_ending, turn.last_numbers)
        turn.action = actions = self._act(batch, masks)
        turn.may_skip = False
        if self._bound_engine.readings.is_extreme.item(0):
            self._range_check(self._bound_engine.readings, self.num_timesteps + 1)
        return copy.deepcopy(actions[0]) if actions.dtype == object else actions[0].copy()

    def observe(
        self,
        reward: float,
        next_observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        action: Any = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        """
        Learn from what followed :meth:`act`. After a termination the update waits for the next ``act``.

        If a value is refused, nothing is learnt. Call ``observe`` again with a sound one, or ``act`` to skip the step.

        :param next_observation: At an episode's end, its own last observation.
        :param terminated: Whether the task ended, by a failure or at a goal.
        :param truncated: Whether the episode was cut short, for example by a time limit.
        :param action: What was really done. If it is not what ``act`` chose, the actor gets no credit for the step,
            and a ``history`` holds this one.
        :param info: The numbers that ``per`` and ``limits`` name.
        """
        turn = self._turn
        if turn is None or turn.action is None:
            raise ValueError("observe was called with no action under way, so nothing was learnt. Call act first.")
        given = reward, next_observation, terminated, truncated, action, info
        reward, batch, ending, numbers, done = self._intake.for_observe(turn, self.num_timesteps + 1, self._goal, given)
        if self._is_stale or not self._is_logging:
            self._take_over(batch)
            self._refresh()
        if done is not None:
            turn.n_overridden += 1
            self._bound_engine.disown(done)
        self.num_timesteps += 1
        self._meter.reward += reward
        self._meter.n_steps += 1
        if numbers:
            self._meter.add_numbers(dict(zip(self._goal.names, numbers, strict=True)), ending != CONTINUED)
        if episode := turn.finish(reward, ending):
            assert self.ep_info_buffer is not None
            self.ep_info_buffer.append(episode | {"t": (time.time_ns() - self.start_time) / 1e9})
        if leads_to_restart(ending, self.per == EPISODE or (self.per == AUTO and self._has_terminated)):
            turn.last_reward, turn.last_ending, turn.last_numbers = reward, ending, numbers
        else:
            self._learn_from_turn(turn, reward, batch, ending, numbers)

    def imitate(self, teacher: Any, total_timesteps: int = 20_000, progress_bar: bool = False) -> Self:
        """
        Start from what a teacher does, so that learning begins at its level. It prints how well the policy matches.

        :param teacher: Any policy, such as a rule, a controller or a trained model, which then runs the environment
            from a reset. Or its steps, as :class:`~sb3_tdac.Transitions`.
        :param total_timesteps: For how many transitions it runs the environment. A log is used whole.
        :param progress_bar: Whether to show one.
        """
        is_log = isinstance(teacher, Transitions)
        if self._vec_normalize_env is not None:
            raise ValueError(
                "A teacher knows raw observations, and VecNormalize hides them, so it cannot be imitated. Leave the "
                f"wrapper out: {self._algorithm} normalises for itself."
            )
        if self.env is None and not is_log:
            raise ValueError(
                "This model has no environment for the teacher to run. Pass a log of the teacher's steps as "
                "Transitions, or call set_env(env) first."
            )
        n_rows = len(teacher) if is_log else total_timesteps
        n_rows = check_count("The number of the teacher's steps", n_rows, cloning.FEWEST_ROWS)
        with tqdm(total=n_rows * (1 if is_log else 2), desc="Imitating", disable=not progress_bar) as bar:
            if is_log:
                steps = cloning.read_lessons(teacher, self.observation_space, self.action_space, self._goal)
                cloning.check_remembered(steps, self.history)
            else:
                assert self.env is not None
                self._last_obs = None
                steps = cloning.record_teacher(teacher, self.env, self._goal, n_rows, self._streams["rows"], bar.update)
            self.n_envs = 1
            self._last_obs = None
            self._state.reviews.is_apart = False
            self._state.reviews.validation = Validation.zeros(len(self._goal.limits))
            try:
                self._bind()
                self._prepare()
                self._start_statistics(take(steps.observations, slice(1)))
                match = self._learn_from_teacher(steps, lambda share: bar.update(int(share * n_rows)))
            finally:
                self._meter.train_sums[:] = 0
                self._hand_back()
                self._bind()
        tell(match)
        for doubt in cloning.doubts(match, self.policy.parts().head):
            warn(doubt, "imitation")
        return self

    def export(self, path: str | os.PathLike, opset: int | None = None, plain: bool = False) -> None:
        """
        Write the policy as a file that needs no Python. It takes raw observations, and their masks if the task has
        them, and returns the deterministic actions in the environment's units. It also records the range of each
        reading that training saw.

        :param path: A name that ends in ``.c`` gives one C99 file, with a comment on how to call it. Any other gives
            ONNX, which needs the extra ``onnx``.
        :param opset: ONNX's version of the operators, from 13 to 21. By default it is 18.
        :param plain: Whether an ONNX file computes in float32 alone and checks no input, for small runtimes such as
            OpenCV's.
        """
        extremes = self._state.get_buffer("extremes").numpy().copy()
        export.write(
            Controller.of(self, self._inputs, extremes, self._state.get_buffer("n_readings").item()), path, opset, plain
        )

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of environments may change."""
        self._flush()
        before = self.n_envs
        self.n_envs = getattr(env, "num_envs", 1)
        try:
            super().set_env(env, force_reset or self.n_envs != before)
        finally:
            self.n_envs = 1 if self._turn or self.env is None else self.env.num_envs
        if self.n_envs != before:
            self._bind()
        self._inputs |= describe_inputs(self.env)  # type: ignore[arg-type]

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """As in SB3."""
        super().set_parameters(load_path_or_dict, exact_match, device)
        self._bind()

    # What the rest of the package may ask

    @property
    def goal(self) -> Goal:
        """
        What the model is to be scored by. Under ``"auto"`` limits stay per step, and a goal has only one unit.

        :meta private:
        """
        if self.per == AUTO and self._has_terminated and not self._goal.limits:
            return Goal(EPISODE)
        return self._goal

    def idling(self) -> Idling:
        """
        The idle steps of this model's objective, as they are now.

        :meta private:
        """
        return Idling()

    def compiled_actor(self) -> Predictor | None:
        """
        The actor as a kernel, if that does just what ``predict`` does.

        :meta private:
        """
        is_plain = type(self).predict is ActorCritic.predict and "predict" not in vars(self)
        return self.policy.compiled_actor() if is_plain else None

    def describe_task(self, observations: Batch, names: dict[str, list]) -> None:
        """
        Let exports have the ranges and the names of a log, in place of those of the simulator that was fitted to it.

        :meta private:
        """
        self._inputs["names"] = names
        self._engine.readings.replace(self._engine.parts.reader(observations))

    # Setting up

    @property  # type: ignore[override]
    def _n_updates(self) -> int:
        return self._clock.item()

    @_n_updates.setter
    def _n_updates(self, count: int) -> None:
        self._clock[0] = count

    @property
    def _estimates(self) -> Any:
        return self._state.reviews.estimates[0]

    def _take_spaces(self, observation_space: spaces.Space | None, action_space: spaces.Space | None) -> None:
        if [observation_space is None, action_space is None] != [self.env is not None] * 2:
            raise ValueError(
                f"{self._algorithm} builds its networks from one description of the task. Pass either env, or None for "
                f"it and both observation_space and action_space; or use {self._algorithm}.load."
            )
        if self.env is not None:
            self._inputs = describe_inputs(self.env)
            return
        if not (isinstance(observation_space, spaces.Space) and isinstance(action_space, spaces.Space)):
            raise ValueError("The spaces are not Gymnasium's, so they cannot be read. Use gymnasium.spaces.")
        check_spaces(observation_space, action_space, composite=True)
        self.observation_space = channels_first(observation_space)
        self.action_space = action_space
        self.n_envs = 1
        self._inputs = describe_spaces(observation_space)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("history", self.history, low=0)
        check_count("action_repeat", self.action_repeat)
        goal = Goal.checked(STEP if self.per == AUTO else self.per, self.limits)
        if self._limited is None:
            self._limited = list(goal.limits)
        if set(goal.limits) != set(self._limited):
            raise ValueError(
                f"This model has learnt under limits on {self._limited}, so they cannot become {self.limits}. Change "
                "only their values, or build a new model and let it imitate this one."
            )
        self._goal = Goal(goal.per, {name: goal.limits[name] for name in self._limited})

    def _make_engine(self, compiled: bool) -> Engine:
        policy, state = self.policy, self._state
        if self._inputs.get("masks"):
            check_holdable(self.action_repeat)
        state.fit_streams(self.n_envs)
        if any(len(rows) != self.n_envs for rows in self._decisions.values()):
            self._decisions = {}
        policy.generator = self._streams["predict"]
        policy.uses_kernels = self.backend != "torch" and self._compile_error is None
        self._averager = Averager(policy.parts(), state, self._averages)
        shared = self._decisions, self._streams["acting"], self._clock, self._meter.train_sums, self._goal.names
        resources = Resources(state, *shared, self.n_envs, len(self._rate_names))
        engine = self._new_engine(self._averager.learner, resources, compiled)
        self._averager.follow(engine.actor_vector, compiled)
        self._configure(engine)
        return engine

    def _has_same_policy(self) -> bool:
        return self.policy is self._watched and self._averager.is_current() and (self.limits or {}) == self._goal.limits

    def _prepare(self) -> None:
        try:
            if not self._engine.is_prepared:
                self._engine.prepare()
        except CompileError as error:
            self._fall_back(error)

    def _data_to_save(self) -> dict[str, Any]:
        self.policy.keep_inputs_if_cloned()
        turn = self._turn and dict(vars(self._turn))
        return {**super()._data_to_save(), "_n_updates": self._n_updates, "_turn": turn}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clock", "_tuning"]

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._n_updates = data.pop("_n_updates", 0)
        data["_decisions"] = {name: rows.copy() for name, rows in data.get("_decisions", {}).items()}  # to be writable
        if self.env is not None:
            data["_inputs"] = data.get("_inputs", {}) | describe_inputs(self.env)
        if data.get("_turn"):  # After a restart, the outcome of the step that was under way may be lost.
            data |= {"_turn": Turn(**data["_turn"] | {"may_skip": True}), "n_envs": 1}
        super()._restore(data, parameters)

    # The loops

    def _learn_live(self, *arguments: Any, **keywords: Any) -> Self:
        if self.env is not None:
            self._hand_back()
        super()._learn_live(*arguments, **keywords)
        if shortfall := self._shortfall():
            warn(shortfall, "limits")
        return self

    def _shortfall(self) -> str | None:
        return self._state.reviews.validation.shortfall(list(self._goal.limits), self._goal.per)

    def _begin_episodes(self, observations: Batch) -> None:
        self._engine.interrupt()
        if self.policy.keep_inputs_if_cloned():
            self._warn_once(
                "cloned",
                f"The actor was trained by hand on raw observations, so {self._algorithm} will not normalise them: "
                "that would scramble it. The critic is untrained too. Use model.imitate, which sets up both.",
            )
        self._start_statistics(observations)

    def _start_statistics(self, observations: Batch) -> None:
        parts = self._engine.parts
        if parts.normalizer.counts[OBSERVATIONS] == 0:
            seen = parts.reader(observations)
            if parts.window:
                seen = parts.window.first(seen)
            parts.normalizer.observe(torch.as_tensor(seen, device=parts.normalizer.counts.device))

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        if masks is not None:
            check_holdable(self.action_repeat)
            self._inputs["masks"] = True
        if not self._bound_engine.is_prepared:
            self._prepare()
        if (actions := self._bound_engine.act(observations, masks)) is None:
            raise self._diverged()
        return actions

    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        if self._schedules:
            self._follow_schedules()
        if not self._bound_engine.update(steps, new_obs, self._raw_rewards(steps.rewards)):
            raise self._diverged()
        self._review_if_due()

    def _follow_schedules(self) -> None:
        rates = self._bound_engine.exchange.rates
        for index, name, rate in self._schedules:
            rates[index] = rate_at(name, rate, self._current_progress_remaining, self._n_updates)

    def _review_if_due(self) -> None:
        if self._bound_engine.steps_left() <= 0:
            self._review()
            if self._state.reviews.is_apart != self._averager.is_apart:
                self._bind()

    def _agent(self) -> Agent:
        return self._engine.agent

    def _longest_stretch(self) -> int:
        """With held actions or several streams, nobody knows ahead how many updates there will have been."""
        if self.action_repeat * self.n_envs > 1 and any(isinstance(rate, ByUpdate) for *_, rate in self._schedules):
            return 1
        return max(self._engine.steps_left(), 1)

    def _after_stretch(self, stretch: Stretch) -> None:
        self._review_if_due()

    # The user's own loop

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self.observation_space, self.action_space)

    @cached_property
    def _range_check(self) -> RangeCheck:
        return RangeCheck(self.policy.parts().reader)

    def _learn_from_turn(self, turn: Turn, reward: float, following: Batch, ending: int, numbers: list[float]) -> None:
        if not self._bound_engine.is_prepared:
            self._prepare()
        if self._schedules:
            self._follow_schedules()
        if not self._bound_engine.update_one(reward, following, ending, numbers):
            raise self._diverged()
        self._review_if_due()
        if self.num_timesteps % ROLLOUT_STEPS == 0:
            self._log_overrides(turn.n_overridden / ROLLOUT_STEPS)
            turn.n_overridden = 0
            self._after_rollout()
            self.dump_logs()

    def _log_overrides(self, share: float) -> None:
        self.logger.record("rollout/overridden_share", share)
        if share > MOST_OVERRIDDEN:
            self._warn_once(
                "overridden",
                f"{share:.0%} of the last {ROLLOUT_STEPS:,} actions were overridden, so the actor is hardly learning. "
                "Any difference from what act chose counts, even rounding or a noisy reading. Pass action to observe "
                "only when something else has taken control; to learn from another controller, use imitate.",
            )

    def _take_over(self, first: Batch) -> Turn:
        """Go over to the user's loop from ``learn``, from a file or from nothing."""
        if not self._is_logging:
            self._start_logging()
        rates = {name: getattr(self, name) for name in self._rate_names}
        is_normalised = self._vec_normalize_env is not None or self._last_original_obs is not None
        for kind, message in missing_context(rates, self._current_progress_remaining, is_normalised):
            self._warn_once(kind, message)
        if self._turn is None:
            goes_on = self.n_envs == 1 and self._last_obs is not None and are_equal(self._last_obs, first)
            self.n_envs = 1
            self._last_obs = None
            self._bind()
            if not goes_on:
                self._begin_episodes(first)
            self._turn = Turn()
            if goes_on and not np.all(self._last_episode_starts):
                self._turn.skip()
        return self._turn

    def _hand_back(self) -> None:
        """Leave the user's loop for one of our own. A step that is under way is given up."""
        self._turn = None
        self._is_logging = False
        if self.env is not None:
            self.n_envs = self.env.num_envs

    def _start_logging(self) -> None:
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, self._algorithm, not self.num_timesteps)
        if self.ep_info_buffer is None:
            self.ep_info_buffer = deque(maxlen=self._stats_window_size)
            self.ep_success_buffer = deque(maxlen=self._stats_window_size)
        self.start_time = time.time_ns()
        self._num_timesteps_at_start = self.num_timesteps
        self._is_logging = True
