"""The single-timescale actor-critic as an SB3 algorithm."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.errors import DivergenceError, check_choice, check_flag, check_range
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.schedules import Rate, rate_at
from sb3_tdac.core.spaces import Batch
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.saving import LearnerState
from sb3_tdac.sb3.vec_env import last_observations, terminations
from sb3_tdac.stac import settings as at
from sb3_tdac.stac.kernel import CompiledLearner
from sb3_tdac.stac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.search import hold_noise
from sb3_tdac.stac.stepper import Stepper
from sb3_tdac.stac.update import TorchLearner

REWARD_UNIT = 10.0  # one unit of the critic's output, in typical rewards


class STAC(Learner):
    """
    Single-timescale actor-critic: maximises the long-run reward per step, with one update per transition.

    Rates are numbers, SB3 schedules or :class:`~sb3_tdac.ByUpdate`.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``.
    :param env: An environment, a vector of them, or an id.
    :param learning_rate: The actor's step size (the paper's alpha).
    :param critic_learning_rate: The critic's (beta).
    :param average_reward_learning_rate: That of the estimate eta of the reward per step (the paper's gamma).
    :param average_reward_from: ``"td_error"``, or ``"reward"`` for the paper's moving average.
    :param projection_radius: Radius of the critic's ball round its initial weights; ``None`` for none.
    :param gamma: 1 is the average-reward objective; less gives the discounted, reward-centred variant.
    :param reset_delay: Idle steps, which pay nothing, charged for a termination.
    :param trace_decay: Lambda of the eligibility traces. Any reset clears them.
    :param ent_coef: Weight of the entropy's gradient, relative to the size of the TD error.
    :param search_flat_rewards: Whether to hold the actions' noise over several steps, until the rewards have varied.
    :param step_rule: ``"rms"``, ``"adagrad"`` or ``"sgd"``. An ``optimizer_class`` in ``policy_kwargs`` replaces it.
    :param normalize_observations: Whether the policy standardises observations.
    :param normalize_rewards: Whether the critic works in units of the rewards' own size.
    :param backend: ``"auto"``, ``"compiled"`` or ``"torch"``.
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
    policy: MlpPolicy
    _algorithm = "STAC"
    _rate_names = ("learning_rate", "critic_learning_rate", "average_reward_learning_rate")
    _train_keys = ("td_error_sq", "critic_grad_norm", "actor_grad_norm", "average_reward")

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: Rate = 2e-5,
        *,
        critic_learning_rate: Rate = 2.5e-4,
        average_reward_learning_rate: Rate = 1e-3,
        average_reward_from: str = "td_error",
        projection_radius: float | None = None,
        gamma: float = 1.0,
        reset_delay: float = 100,
        trace_decay: float = 0.8,
        ent_coef: float = 0.06,
        search_flat_rewards: bool = True,
        step_rule: str = "rms",
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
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
        self.critic_learning_rate = critic_learning_rate
        self.average_reward_learning_rate = average_reward_learning_rate
        self.average_reward_from = average_reward_from
        self.projection_radius = projection_radius
        self.gamma = gamma
        self.reset_delay = reset_delay
        self.trace_decay = trace_decay
        self.ent_coef = ent_coef
        self.search_flat_rewards = search_flat_rewards
        self.step_rule = step_rule
        self.normalize_observations = normalize_observations
        self.normalize_rewards = normalize_rewards
        self.backend = backend
        if _init_setup_model:
            if env is None:
                raise ValueError("STAC builds its networks from an environment's spaces. Pass env, or use STAC.load.")
            self._setup_model()

    @property
    def average_reward(self) -> float:
        """The estimate eta of the reward per step, in the environment's units, with idle steps counted."""
        return float(self._state.estimates[at.AVERAGE_REWARD])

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
        return self._learn_live(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if hasattr(self, "policy"):
            self.policy._generator = self._streams["predict"]
        if hasattr(self, "_stepper"):
            self._stepper.draws.put_back()
            self._stepper.draws.generator = self._streams["acting"]

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("average_reward_from", self.average_reward_from, ("td_error", "reward"))
        check_range("trace_decay", self.trace_decay, 0, 1)
        check_range("ent_coef", self.ent_coef)
        check_flag("search_flat_rewards", self.search_flat_rewards)
        longest = 1 + check_range("reset_delay", self.reset_delay)
        rate = rate_at("average_reward_learning_rate", self.average_reward_learning_rate, 1.0, self._n_updates)
        if self.average_reward_from == "reward" and longest > 1 and rate * longest > 1:
            raise ValueError(
                f"average_reward_learning_rate * (1 + reset_delay) is {rate * longest:g}, so the moving average would "
                "overshoot on a termination. Lower one of them until the product is at most 1."
            )

    def _setup_model(self) -> None:
        self._check_arguments()
        self.policy = policy = self._build_policy(
            normalize_observations=check_flag("normalize_observations", self.normalize_observations),
            reward_unit=REWARD_UNIT * check_flag("normalize_rewards", self.normalize_rewards),
        )
        policy._generator = self._streams["predict"]
        self._build_optimizer(policy, policy.actor, policy.critic)
        actor, critic = (parameters_to_vector(net.parameters()).detach() for net in (policy.actor, policy.critic))
        self._state = LearnerState(
            estimates=torch.zeros(at.N_ESTIMATES, dtype=torch.float64),
            critic_centre=critic,
            actor_squares=torch.zeros_like(actor),
            critic_squares=torch.zeros_like(critic),
            actor_traces=actor.new_zeros(self.n_envs, len(actor)),
            critic_traces=critic.new_zeros(self.n_envs, len(critic)),
        )
        self._bind()

    def _make_learner(self, compiled: bool) -> CompiledLearner | TorchLearner:
        if self._n_updates == 0:
            self._state.critic_centre.copy_(parameters_to_vector(self.policy.critic.parameters()).detach())
        if hasattr(self, "_stepper"):
            self._stepper.draws.put_back()
        self._stepper: Stepper = Stepper(self)
        backend = CompiledLearner if compiled else TorchLearner
        return backend(self.policy, self._state, self._stepper.settings, self._train_sums)

    def _data_to_save(self) -> dict[str, Any]:
        self._stepper.draws.put_back()
        return super()._data_to_save()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_stepper"]

    def _begin_episodes(self) -> None:
        self._clear_traces()
        if self.policy.normalizer.counts[OBSERVATIONS] == 0:
            self.policy.normalizer.observe(self.policy._encode(self._last_obs))

    def _clear_traces(self) -> None:
        self._state.actor_traces.zero_()
        self._state.critic_traces.zero_()

    def _refresh(self) -> None:
        super()._refresh()
        self._stepper.read_settings(self)

    def _act(self) -> np.ndarray:
        step = self._stepper
        if self._last_obs is not step.raw_observations:
            step.observations = self._encode_checked(self._last_obs)
        uniform = step.draws.take()
        if self.search_flat_rewards and not step.search.is_over():
            hold_noise(uniform, self._weight_seed, self._n_updates)
        if not self._learner.act(step.observations, uniform, step.actions):
            raise self._diverged()
        # The score is taken at the action that the environment gets, after rounding to its dtype.
        actions = step.shaped_actions.astype(step.action_dtype)
        step.shaped_actions[...] = actions
        return actions

    def _observe(self, new_obs: Batch, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]) -> None:
        step = self._stepper
        encoded = successors = self._encoder(new_obs)  # The update checks its successors, which is faster.
        endings = step.no_endings
        if True in dones.tolist():
            self._encode_checked(new_obs)
            # A termination leads on to the next episode's first state; a time limit does not.
            terminated = terminations(dones, infos)
            endings = np.where(terminated, at.TERMINATED, np.where(dones, at.TRUNCATED, at.CONTINUED))
            successors = self._encode_checked(last_observations(new_obs, infos, dones & ~terminated))
        for index, name, rate in step.schedules:
            step.settings[index] = rate_at(name, rate, self._current_progress_remaining, self._n_updates)
        step.rewards[...] = rewards
        if not self._learner.update(
            step.observations, step.actions, step.rewards, successors, endings, self._n_updates
        ):
            self._encode_checked(new_obs)  # Blame the environment, if it is at fault.
            raise self._diverged()
        if not step.search.is_over():
            step.search.observe(self._raw_rewards(rewards), endings, self._n_updates)
        self._n_updates += 1
        step.raw_observations, step.observations = new_obs, encoded

    def _diverged(self) -> DivergenceError:
        self._clear_traces()
        return DivergenceError(
            f"STAC diverged at step {self.num_timesteps}, and stopped before its weights overflowed. Lower "
            "learning_rate, critic_learning_rate or average_reward_learning_rate, or turn on the normalisation."
        )
