"""TDAC as an SB3 algorithm. ``reference.py`` has its update."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq
from torch import nn

from sb3_tdac.core.errors import DivergenceError, check_choice, check_count, check_flag, check_range
from sb3_tdac.core.goal import AUTO, EPISODE, STEP, Idling
from sb3_tdac.core.normalization import OBSERVATIONS, SCALE
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, Steps
from sb3_tdac.core.step_rules import ByUpdate, Rate
from sb3_tdac.learning import cloning
from sb3_tdac.learning.actor_critic import ActorCritic
from sb3_tdac.learning.engine import Resources
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.sb3.saving import File
from sb3_tdac.tdac import rules
from sb3_tdac.tdac.context import Tally, Tuning
from sb3_tdac.tdac.engine import TdacEngine, new_state
from sb3_tdac.tdac.kernel import TdacKernels
from sb3_tdac.tdac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.tdac.reference import TdacReference
from sb3_tdac.tdac.replay import ReplayBuffer

MOST_ROWS, MOST_NUMBERS = 1_000_000, 500_000_000  # in a buffer of the automatic size; the latter in its observations
LESSON_UPDATES = (2000, 20_000)  # The critics make one for each of a teacher's steps, within these bounds.
USUAL_ENDINGS = 30  # terminations among the latest rows, from which they are no accident
SETTLED_COUNT = 100_000  # A clone's statistics of observations stay put, as if they came from this many.


class TDAC(ActorCritic):
    """
    An actor-critic that learns off-policy from a replay buffer, for tasks whose steps are dear. Write it where you had
    SAC, TD3 or DQN. The policy that you use and save has the average of the actor's recent weights.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id; ``None`` for a loop of your own, with :meth:`act`.
    :param learning_rate: Adam's step size, for the actor and the critics: a number, an SB3 schedule or a
        :class:`~sb3_tdac.ByUpdate`. ``"auto"`` starts high, and falls as the run goes on.
    :param buffer_size: The most rows that are kept. ``"auto"`` is a million, or fewer for large observations.
    :param learning_starts: The steps that the buffer must hold before updates begin.
    :param batch_size: Transitions in each update. ``"auto"`` grows with the buffer, from 32 to 128.
    :param tau: The share of the way by which each update moves the target critics.
    :param gamma: The discount of each step, below 1.
    :param train_freq: Updates come after this many steps of the vector, or after ``(n, "episode")``.
    :param gradient_steps: How many come then. -1 is one for each transition since the last.
    :param per: What reward is counted per: ``"step"``, ``"episode"``, or the name of a duration in ``info``.
        ``"auto"`` is per step until an episode terminates, and per episode from then on.
    :param limits: For names in ``info``, the most that each may average, per the same unit; under ``"auto"``, per step.
        The policy that you get has met them with its deterministic actions, or there is a warning.
    :param n_steps: The most rewards that a target sums before it takes the critics' word.
    :param ent_coef: The weight of the entropy in the actor's objective, in units of reward. ``"auto"`` adapts it.
    :param target_entropy: What it adapts to: the entropy of the squashed amounts, or if there are none, of the choices.
        ``"auto"`` falls as the run goes on for amounts, and comes to 30% of the most for a choice.
    :param reset_delay: Idle steps that are charged for a termination, if ``per`` is ``"step"``.
    :param action_repeat: Steps for which each action is held. They make one transition.
    :param history: The number of earlier steps whose observations and actions the policy sees too.
    :param normalize_observations: Whether the policy standardises observations.
    :param backend: ``"auto"``, ``"compiled"`` or ``"torch"``.
    :param observation_space: With ``action_space``, it describes the task if there is no environment.
    :param action_space: See ``observation_space``.
    :param policy_kwargs: See :class:`~sb3_tdac.tdac.MlpPolicy`.
    :param stats_window_size: Number of episodes in ``rollout/ep_rew_mean``.
    :param tensorboard_log: Folder for TensorBoard logs.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions, the minibatches and the environment.
    :param device: ``"auto"`` is the CPU, except for a convolutional network where there is a GPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _algorithm = "TDAC"
    _rate_names = ("learning_rate",)
    _train_keys = ("td_error_sq", "ent_coef", "eta")
    _settings = (
        *ActorCritic._settings,
        *("buffer_size", "learning_starts", "batch_size", "tau", "train_freq", "gradient_steps", "n_steps"),
        *("ent_coef", "target_entropy", "reset_delay"),
    )
    _tuning = Tuning()
    _automatic_rate: float | None = None  # what "auto" became
    policy: MlpPolicy
    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: Rate | Literal["auto"] = "auto",
        buffer_size: int | Literal["auto"] = "auto",
        learning_starts: int = 200,
        batch_size: int | Literal["auto"] = "auto",
        tau: float = 0.1,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = -1,
        *,
        per: str = AUTO,
        limits: dict[str, float] | None = None,
        n_steps: int = 3,
        ent_coef: float | Literal["auto"] = "auto",
        target_entropy: float | Literal["auto"] = "auto",
        reset_delay: float = 0,
        action_repeat: int = 1,
        history: int = 0,
        normalize_observations: bool = True,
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
        self.buffer_size: Any = buffer_size
        self.learning_starts = learning_starts
        self.batch_size = batch_size
        self.tau = tau
        self.gamma = gamma
        self.train_freq = train_freq
        self.gradient_steps = gradient_steps
        self.per = per
        self.limits = dict(limits) if isinstance(limits, Mapping) else limits
        self.n_steps = n_steps
        self.ent_coef = ent_coef
        self.target_entropy = target_entropy
        self.reset_delay = reset_delay
        self.action_repeat = action_repeat
        self.history = history
        self.normalize_observations = normalize_observations
        self.backend = backend
        if _init_setup_model:
            self._take_spaces(observation_space, action_space)
            self._setup_model()

    @property
    def average_reward(self) -> float:
        """What the exploring policy has earned per ``per``, over about the last tenth of the run."""
        paid, elapsed = self._state.reviews.recent
        return float(paid / elapsed) if elapsed else 0.0

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "TDAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Act and learn for ``total_timesteps`` transitions. The arguments are SB3's.

        :param log_interval: Steps of the vector environment between log dumps; ``None`` for no dumps.
        """
        return self._learn_live(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def save_replay_buffer(self, path: File) -> None:
        """Save the buffer, which ``save`` leaves out. A name with no suffix gets ``.pkl``, as in SB3."""
        self.replay_buffer.save(path, int(self._estimates["n_steps"]))

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """
        Load a buffer in place of this model's. With the one that was saved beside the model, a run goes on exactly.

        :param truncate_last_traj: It concerns only SB3's HER, and has no effect here, as in SAC.
        """
        self.replay_buffer.load(path, int(self._estimates["n_steps"]))
        self._bind()

    def idling(self) -> Idling:
        """:meta private:"""
        return Idling(self.reset_delay)

    # Setting up

    @property
    def _has_terminated(self) -> bool:
        return self._estimates["n_terminations"] > 0

    def _setup_model(self) -> None:
        self._check_arguments()
        self.policy = policy = self._build_policy(
            normalize_observations=check_flag("normalize_observations", self.normalize_observations),
            _history=check_count("history", self.history, low=0),
        )
        self._state = new_state(policy.parts(), len(self._goal.limits))
        head, size = policy.parts().head, policy.encoder.size
        if _is_auto(self.buffer_size):
            self.buffer_size = min(MOST_ROWS, MOST_NUMBERS // size)
        widths = size, head.n_flags, head.n_components, len(self._goal.limits)
        is_pixels = bool(policy.encoder.is_pixel.all())
        self.replay_buffer = ReplayBuffer(check_count("buffer_size", self.buffer_size), widths, is_pixels)
        self._bind()

    def _check_arguments(self) -> None:
        if _is_auto(self.learning_rate):
            vars(self)["learning_rate"] = self._automatic_rate = self._tuning.first_rate
        super()._check_arguments()
        if self.gamma == 1:
            raise ValueError("gamma is 1, so a critic's values could grow without limit. Use 0.999 or less, or STAC.")
        if check_range("reset_delay", self.reset_delay) and self.per != STEP:
            raise ValueError(f"reset_delay counts only if per is 'step', but per is {self.per!r}. Pass per='step'.")

    def _new_engine(self, parts: Parts, resources: Resources, compiled: bool) -> TdacEngine:
        settings, buffer = self._checked_settings(parts), self.replay_buffer
        if self.buffer_size != buffer.buffer_size:
            buffer = self.replay_buffer = buffer.resized(int(self.buffer_size))
        buffer.fit_streams(self.n_envs)
        return (TdacKernels if compiled else TdacReference)(parts, resources, buffer.rows, settings)

    def _checked_settings(self, parts: Parts) -> dict[str, Any]:
        frequency, unit = _frequency_and_unit(self.train_freq)
        if self.gradient_steps != -1:
            check_count("gradient_steps (if not -1)", self.gradient_steps, low=0)
        pending = 3 * self.n_envs * self.action_repeat  # rows that can come while one decision is under way
        check_count("buffer_size", self.buffer_size, low=pending)
        radii = [radius for part in parts.head.parts if part.is_box for radius in part.radius]
        entropy = _unless_auto(check_range, "target_entropy", self.target_entropy, low=-math.inf)
        return vars(self._tuning) | {
            "least_window": max(self._tuning.least_window, pending),
            "gamma": self.gamma,
            "tau": check_range("tau", self.tau, 0, 1),
            "n_steps": check_count("n_steps", self.n_steps),
            "batch_size": _unless_auto(check_count, "batch_size", self.batch_size),
            "learning_starts": check_count("learning_starts", self.learning_starts, low=0),
            "train_freq": frequency,
            "counts_episodes": unit == "episode",
            "gradient_steps": self.gradient_steps,
            "action_repeat": self.action_repeat,
            "ent_coef": _unless_auto(check_range, "ent_coef", self.ent_coef),
            "target_entropy": entropy / (len(radii) or parts.head.n_components),
            "reset_delay": self.reset_delay,
            "is_rate_automatic": self.learning_rate == self._automatic_rate,
            "log_stretch": np.log(np.maximum(radii or 1, 1)).mean(),
            "width": _width(parts.actor, parts.critic),
            "per_episode": self.per == EPISODE,
            "stops_at_terminations": self.per in (AUTO, EPISODE),
            "has_durations": self._goal.duration is not None,
            "is_validating": self._state.reviews.validation.length > 0,
        }

    # Learning

    def _longest_stretch(self) -> int:
        """Nobody knows ahead how many updates there will have been."""
        return 1 if isinstance(self.learning_rate, ByUpdate) else super()._longest_stretch()

    def _review(self) -> None:
        engine, reviews, averager = self._bound_engine, self._state.reviews, self._averager
        block, rate = Tally(*reviews.tally.item()), self._tuning.averaging
        if self.limits and min(block.span, block.elapsed) <= 0:  # There is nothing to score yet, so the block goes on.
            reviews.tally["n_vector_steps"] = 0
            return
        if reviews.validation.length:
            averager.validate(block.paid, block.span, block.elapsed)
        else:
            share = min(rate * block.n_rewards / self._estimates["n_steps"], 1)
            reviews.recent += share * (np.array([block.paid, block.elapsed]) - reviews.recent)
            engine.parts.normalizer.reward_stats[SCALE] = self._estimates["scale"] or 1.0
            self.policy.level.fill_(rules.eta(engine.context) / (1 - self.gamma))
            averager.average(block.n_rewards, rate)
            if self.limits:
                spread = math.sqrt(max(block.squares / block.n_rewards - (block.paid / block.n_rewards) ** 2, 0))
                averager.steer(block.span, block.n_rewards, spread, rules.pace(engine.context))
        engine.clear_tally()
        engine.context.settings["is_validating"] = reviews.validation.length > 0

    def _learn_from_teacher(self, steps: Steps, advance: Callable[[float], Any]) -> cloning.Match:
        """Store its steps, clone it, and let the critics learn what the clone is worth."""
        engine, estimates = self._engine, self._estimates
        engine.context.settings["learning_starts"] = math.inf
        engine.context.multipliers[:] = 0
        if not cloning.rehearse(
            engine, steps, len(steps.rewards), self.per == EPISODE, lambda share: advance(share / 4)
        ):
            raise self._diverged()
        engine.clear_tally()
        counts = engine.parts.normalizer.counts
        counts[OBSERVATIONS] = max(counts[OBSERVATIONS].item(), SETTLED_COUNT)
        pupil = cloning.Pupil(engine.parts, steps)
        places = cloning.mean_places(engine.parts.actor, engine.components)
        match = cloning.clone(pupil, places, self._streams["rows"], lambda share: advance(share / 2))
        engine.tensors["actor_anchor"].copy_(engine.actor_vector)
        n_updates = int(np.clip(len(steps.rewards), *LESSON_UPDATES))
        estimates["n_clues"] = self._tuning.n_clues
        estimates["taught_age"] = self._n_updates + n_updates
        self.policy.sees_departures.fill_(rules.sees_departures(engine.context))
        estimates["taught_entropy"] = pupil.entropy
        estimates["amount_log_temperature"] = self._tuning.taught_log_temperature
        self._state.reviews.n_averaged = 0.0
        # A teacher's steps do not show what other amounts do, so the critics start with no opinion.
        columns = [
            critic.layers[0].weight.data[:, critic.features_extractor.features_dim :] for critic in engine.parts.critic
        ]
        for _ in range(n_updates):
            if not engine.update_once():
                raise self._diverged()
            for weights in columns:
                weights.zero_()
        advance(1 / 4)
        return match

    def _after_rollout(self) -> None:
        """A plant whose trip costs less than running on looks just like a maze whose exit has a toll."""
        if self.per != AUTO or not self._has_terminated or self._n_updates < self._tuning.rate_age:
            return
        outcomes = self.replay_buffer.latest(int(self._tuning.least_window))
        rewards, endings = outcomes["reward"], outcomes["ending"]
        last, others = rewards[endings == TERMINATED], rewards[endings == CONTINUED]
        is_usual = len(last) >= max(USUAL_ENDINGS, np.sum(endings == TRUNCATED)) and len(others) > 0
        if is_usual and last.mean() < others.mean() < 0 and last.max() < others.max():
            self._warn_once(
                "objective",
                f"Steps cost {-others.mean():.3g}, and the policy mostly ends its episodes at a cost of "
                f"{-last.mean():.3g}, since only their return counts. That is right for an exit with a toll. If such "
                "an ending is a failure, after which the task starts again, pass per='step'.",
            )

    def _present_rate(self) -> float:
        return super()._present_rate() * rules.pace(self._engine.context)

    def _diverged(self) -> DivergenceError:
        self._bind()  # It drops the gradients.
        self._engine.interrupt()
        return DivergenceError(
            f"TDAC diverged at step {self.num_timesteps}, and stopped before its weights overflowed. Lower "
            "learning_rate, or turn on the normalisation."
        )


def _width(*networks: nn.Module) -> int:
    """That of the widest hidden layer."""
    layers = [module for network in networks for module in network.modules() if isinstance(module, nn.Linear)]
    return max(min(layer.in_features, layer.out_features) for layer in layers)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _unless_auto(check: Callable[..., float], name: str, value: Any, **bounds: float) -> float:
    return math.nan if _is_auto(value) else check(f"{name} (if not 'auto')", value, **bounds)


def _frequency_and_unit(train_freq: Any) -> tuple[int, str]:
    frequency, unit = train_freq, "step"
    if isinstance(train_freq, TrainFreq):
        frequency, unit = train_freq.frequency, train_freq.unit.value
    elif isinstance(train_freq, tuple | list) and len(train_freq) == 2:
        frequency, unit = train_freq
    check_choice("The unit of train_freq", unit, ("step", "episode"))
    return check_count("train_freq", frequency), unit
