"""The single-timescale actor-critic as an SB3 algorithm."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from tqdm.auto import tqdm

from sb3_tdac import export
from sb3_tdac.core.endings import Idling, ending_bounds
from sb3_tdac.core.errors import DivergenceError, RunWarning, check_count, warn
from sb3_tdac.core.goal import STEP
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.record import Steps
from sb3_tdac.core.schedules import ByUpdate, Rate, rate_at
from sb3_tdac.core.spaces import Batch, take
from sb3_tdac.export.controller import Controller, describe_inputs
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.sb3.compiled_loop import Stretch
from sb3_tdac.stac import imitation, lessons
from sb3_tdac.stac.alarms import LONG_RUN
from sb3_tdac.stac.automatic import default_entropy
from sb3_tdac.stac.holding import batched, hold
from sb3_tdac.stac.limits import Trials
from sb3_tdac.stac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.ranges import Lookout
from sb3_tdac.stac.setup import Setup
from tdac_envs.compiler.jit import CompileError

_UNMASKED = (
    "This model has learnt under action masks, but predict got none, so it may choose a forbidden action. Pass "
    "action_masks, or score it with evaluate_average_reward or sb3-contrib's maskable evaluate_policy."
)


class STAC(Setup):
    """
    Single-timescale actor-critic: maximises the long-run reward per step, with one update per transition.

    A rate is a number, an SB3 schedule, a :class:`~sb3_tdac.ByUpdate` or ``"auto"``. An automatic rate starts high,
    falls as the run settles, and rises again if the plant changes. With an automatic ``learning_rate``, the policy
    that you use and save has the average of the actor's recent weights.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id; ``None`` for a loop of your own, with :meth:`act`.
    :param learning_rate: The actor's step size (the paper's alpha).
    :param per: What reward is counted per: ``"step"``, ``"episode"``, or the name of a duration in ``info``.
    :param limits: For names in ``info``, the most that each may average, per the same unit. The policy that you get has
        met them with its deterministic actions, or there is a warning.
    :param critic_learning_rate: The critic's (beta).
    :param average_reward_learning_rate: That of the estimate eta of the reward per step (the paper's gamma).
    :param average_reward_from: ``"td_error"``, or ``"reward"`` for the paper's moving average.
    :param projection_radius: Radius of the critic's ball round its initial weights; ``None`` for none.
    :param gamma: 1 is the average-reward objective; less gives the discounted, reward-centred variant.
    :param reset_delay: Idle steps charged for a termination, if ``per`` is ``"step"``.
    :param idle_reward: What each idle step pays. ``"auto"`` is 0, except where that would reward a fined failure or
        punish a paid goal: such an ending counts by its own reward alone.
    :param action_repeat: Steps for which each action is held, with one update for them all.
    :param history: The number of earlier steps whose observations and actions the policy sees too.
    :param trace_decay: Lambda of the eligibility traces. Any reset clears them.
    :param ent_coef: Weight of the entropy's gradient, relative to the size of the TD error. ``"auto"`` is 0.12 for
        discrete actions. For a ``Box`` it is 0.18 divided by the number of components, and at least 0.06.
        :meth:`imitate` lowers it if there are several components.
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
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _algorithm = "STAC"

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: Rate | Literal["auto"] = "auto",
        *,
        per: str = "step",
        limits: dict[str, float] | None = None,
        critic_learning_rate: Rate | Literal["auto"] = "auto",
        average_reward_learning_rate: Rate | Literal["auto"] = "auto",
        average_reward_from: str = "td_error",
        projection_radius: float | None = None,
        gamma: float = 1.0,
        reset_delay: float = 100,
        idle_reward: float | Literal["auto"] = "auto",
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
    ) -> None:
        self._clock = np.zeros(1, np.int64)
        self._decisions: dict[str, np.ndarray] = {}
        self._inputs: dict[str, Any] = {}  # what `export` needs to know of the task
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
        self.average_reward_learning_rate = average_reward_learning_rate
        self.average_reward_from = average_reward_from
        self.projection_radius = projection_radius
        self.gamma = gamma
        self.reset_delay = reset_delay
        self.idle_reward = idle_reward
        self.action_repeat = action_repeat
        self.history = history
        self.trace_decay = trace_decay
        self.ent_coef = ent_coef
        self.search_flat_rewards = search_flat_rewards
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        if _init_setup_model:
            self._take_spaces(observation_space, action_space)
            self._width = self._default_width()
            self._setup_model()

    @property
    def average_reward(self) -> float:
        """The estimate eta of the exploring policy's reward per ``per``, with any idle steps counted."""
        return float(self._state.estimates.average_reward)

    @property
    def current_learning_rate(self) -> float:
        """The actor's step size now. An automatic ``learning_rate`` holds only its first value."""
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
        self._learn_live(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        if shortfall := self._shortfall():
            warn(str(shortfall), shortfall.kind)
        return self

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
        masks = {} if action_masks is None else {"action_masks": action_masks}
        if not masks and self._inputs.get("masks"):
            warn(_UNMASKED, "masks")
        actions, kept = self.policy.predict(observation, state, episode_start, deterministic, **masks)
        if self.action_repeat == 1 and not self.history:
            return actions, kept
        self._check_holdable(bool(masks))
        shape, held = self.action_space.shape or (), ()
        if self.action_repeat > 1:
            actions, held = hold(actions, shape, state, episode_start, self.action_repeat)
        return actions, (batched(actions, shape), kept[1], *held) if self.history else held

    def imitate(self, teacher: Any, total_timesteps: int = 20_000, progress_bar: bool = False) -> Self:
        """
        Start from what a teacher does, so that learning begins at its level. It prints how well the policy matches.

        :param teacher: A function from one observation to one action, a trained model, or
            :class:`~sb3_tdac.Transitions`. The first two run the environment, which is reset first.
        :param total_timesteps: For how many transitions they run it. A log is used whole.
        :param progress_bar: Whether to show one.
        """
        self._check_teachable(isinstance(teacher, Transitions))
        n_rows = len(teacher) if isinstance(teacher, Transitions) else total_timesteps
        n_rows, rng = (
            check_count("The number of the teacher's steps", n_rows, imitation.FEWEST_ROWS),
            self._streams["rows"],
        )
        n_watched = 0 if isinstance(teacher, Transitions) else n_rows
        with tqdm(
            total=n_watched + imitation.amount_of_work(n_rows), desc="Imitating", disable=not progress_bar
        ) as bar:
            if isinstance(teacher, Transitions):
                steps = lessons.read(teacher, self.observation_space, self.action_space, self._goal)
                lessons.check_remembered(steps, self.history)
            else:
                self._last_obs = None
                steps = lessons.watch(teacher, self.env, self._goal, n_rows, rng, bar.update)  # type: ignore[arg-type]
            self.n_envs, self._last_obs = 1, None
            if self.ent_coef == self._automatic_entropy:
                self.ent_coef = self._automatic_entropy = default_entropy(
                    self.action_space, self._tuning.keeps_together
                )
            self._state.reviews.is_apart = False
            self._state.reviews.trials = Trials.zeros(len(self._goal.limits))
            self._bind()
            self._prepare()
            self._start_statistics(take(steps.observations, slice(1)))
            try:
                if (match := imitation.imitate(self._reviewer, steps, rng, bar.update)) is None:
                    raise self._diverged()
            finally:
                self._hand_back()
                self._bind()
        self._meter.train_sums[:] = 0
        print(match)
        for doubt in imitation.doubts(match, self.policy.parts().head):
            warn(doubt, "imitation")
        return self

    def export(self, path: str | os.PathLike, opset: int | None = None) -> None:
        """
        Write the policy as a file that needs no Python. It takes raw observations, and their masks if the task has
        them, and returns the deterministic actions in the environment's units. It also records the range of each
        reading that training saw.

        :param path: A name that ends in ``.c`` gives one C99 file, with a comment on how to call it. Any other gives
            ONNX, which needs the extra ``onnx``.
        :param opset: ONNX's version of the operators, from 13 to 21. By default it is 18.
        """
        extremes, n_readings = self._state.get_buffer("extremes").numpy().copy(), self._state.estimates.n_readings
        export.write(Controller.of(self, self._inputs, extremes, n_readings), path, opset)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._inputs = describe_inputs(self.env)  # type: ignore[arg-type]

    def _idling(self) -> Idling:
        """The idle steps of this model's objective, as they are now."""
        if self.per != STEP:
            return Idling()
        if self.idle_reward != "auto":
            return Idling(self.reset_delay, self.idle_reward)
        seen = self._state.estimates
        return Idling(self.reset_delay, 0, *ending_bounds(seen.n_ordinary, seen.ordinary_mean, seen.ordinary_variance))

    def _check_teachable(self, is_log: bool) -> None:
        if self._vec_normalize_env is not None:
            raise ValueError(
                "A teacher knows raw observations, and VecNormalize hides them, so it cannot be imitated. Leave the "
                "wrapper out: STAC normalises for itself."
            )
        if self.env is None and not is_log:
            raise ValueError(
                "This model has no environment for the teacher to run. Pass a log of the teacher's steps as "
                "Transitions, or call set_env(env) first."
            )

    def _begin_episodes(self, observations: Batch) -> None:
        self._engine.interrupt()
        if self.policy.keep_inputs_if_cloned():
            self._warn_once(
                "cloned",
                "The actor was trained by hand on raw observations, so STAC will not normalise them: that would "
                "scramble it. The critic is untrained too. Use model.imitate, which sets up both.",
            )
        self._start_statistics(observations)

    def _after_rollout(self) -> None:
        reviews = self._state.reviews
        alarms = list(reviews.alarms.raised(reviews.course, self.per, self.idle_reward))
        if self._turn is not None and reviews.course.age > LONG_RUN and (shortfall := self._shortfall()):
            alarms.append(shortfall)  # A user's own loop has no end at which to say so.
        for alarm in alarms:
            if alarm.kind not in self._alarms:
                self._alarms.append(alarm.kind)
                warn(f"By step {self.num_timesteps:,}: {alarm}", alarm.kind)

    def _shortfall(self) -> RunWarning | None:
        names = list(self._goal.limits)
        message = self._state.reviews.trials.shortfall(names, self.per) if names else None
        return RunWarning(message, "limits") if message else None

    def _review(self) -> None:
        """Call it when a block of steps is complete."""
        if self.verbose and self.per == STEP and self._bound_engine.book.tally.n_terminations:
            self._say_what_is_maximised()
        self._reviewer.review()
        if self._state.reviews.is_apart != self._reviewer.publisher.is_apart:
            self._bind()

    def _say_what_is_maximised(self) -> None:
        if "objective" not in self._warned:
            self._warned.append("objective")
            print(
                f"Episodes terminate, so STAC maximises their return divided by their length plus {self.reset_delay:g} "
                "idle steps. For the return itself, pass per='episode'."
            )

    def _present_rate(self) -> float:
        pace = self._state.reviews.course.pace(self._tuning) if self._is_automatic else 1.0
        return float(super()._present_rate() * pace)

    def _start_statistics(self, observations: Batch) -> None:
        parts = self._engine.parts
        if parts.normalizer.counts[OBSERVATIONS] == 0:
            frames = parts.reader(observations)
            seen = parts.window.first(frames) if parts.window else frames
            parts.normalizer.observe(torch.as_tensor(seen, device=parts.normalizer.counts.device))

    def _prepare(self) -> None:
        try:
            self._engine.prepare()
        except CompileError as error:
            self._fall_back(error)

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        if masks is not None:
            self._check_holdable(True)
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
        if self._reviewer.steps_left() <= 0:
            self._review()

    def _observe_one(self, reward: float, following: Batch, ending: int, numbers: list[float]) -> None:
        if self._schedules:
            self._follow_schedules()
        if not self._bound_engine.is_prepared:
            self._prepare()
        if not self._bound_engine.update_one(reward, following, ending, numbers):
            raise self._diverged()
        if self._reviewer.steps_left() <= 0:
            self._review()

    def _after_stretch(self, stretch: Stretch) -> None:
        if self._reviewer.steps_left() <= 0:
            self._review()

    def _disown_action(self, done: Any) -> None:
        self._bound_engine.disown(done)

    def _after_act(self) -> None:
        engine = self._bound_engine
        if engine.is_extreme.item(0) and (warning := self._lookout.look(engine.book, self.num_timesteps + 1)):
            warn(str(warning), warning.kind)

    @cached_property
    def _lookout(self) -> Lookout:
        return Lookout(self.policy.parts().reader)

    def _follow_schedules(self) -> None:
        rates = self._bound_engine.exchange.rates
        for index, name, rate in self._schedules:
            rates[index] = rate_at(name, rate, self._current_progress_remaining, self._n_updates)

    def _agent_obstacle(self) -> str | None:
        return None if self.active_backend == "compiled" else "the model runs on the torch backend"

    def _agent(self) -> Agent:
        return self._engine.agent

    def _longest_stretch(self) -> int:
        """With held actions, nobody knows ahead how many updates there will have been."""
        return (
            1
            if self.action_repeat > 1 and any(isinstance(getattr(self, name), ByUpdate) for name in self._rate_names)
            else max(self._reviewer.steps_left(), 1)
        )

    def _diverged(self) -> DivergenceError:
        self._engine.interrupt()
        return DivergenceError(
            f"STAC diverged at step {self.num_timesteps}, and stopped before its weights overflowed. Lower "
            "learning_rate, critic_learning_rate or average_reward_learning_rate, or turn on the normalisation."
        )
