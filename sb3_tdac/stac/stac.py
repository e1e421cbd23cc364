"""The single-timescale actor-critic as an SB3 algorithm."""

import math
import os
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.endings import Idling, ending_bounds
from sb3_tdac.core.errors import DivergenceError, check_choice, check_count, check_flag, check_range
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.record import Steps
from sb3_tdac.core.schedules import Rate, rate_at
from sb3_tdac.core.spaces import Batch
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.stac.engine import Engine, new_decisions, new_state
from sb3_tdac.stac.export import describe_inputs, export_policy
from sb3_tdac.stac.kernel import CompiledEngine
from sb3_tdac.stac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_tdac.stac.reference import TorchEngine
from sb3_tdac.stac.settings import ESTIMATES, Arguments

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
    :param reset_delay: Idle steps charged for a termination.
    :param idle_reward: What each idle step pays. ``"auto"`` is 0, except where that would reward a fined failure or
        punish a paid goal: such an ending counts by its own reward alone.
    :param action_repeat: Steps for which each action is held, with one update for them all.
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
    _settings = (*Learner._settings, *Arguments._fields)
    _fixed_settings = (*Learner._fixed_settings, "action_repeat")
    _added_in: ClassVar[dict[int, dict[str, Any]]] = {2: {"idle_reward": 0.0, "action_repeat": 1}}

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
        idle_reward: float | Literal["auto"] = "auto",
        action_repeat: int = 1,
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
        self._clock = np.zeros(1, np.int64)
        self._decisions: dict[str, np.ndarray] = {}
        self._inputs: dict[str, Any] = {}  # what `export` needs to know of the task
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
        self.idle_reward = idle_reward
        self.action_repeat = action_repeat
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
        return float(self._estimates.average_reward)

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

        :param action_masks: Which actions are allowed, by sb3-contrib's convention: one mask, or one for each row.
        """
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def export(self, path: str | os.PathLike) -> None:
        """
        Write the policy as an ONNX file, which needs the extra ``onnx``.

        The file takes a batch of raw observations, and their masks if the task has them. It returns the deterministic
        actions in the environment's units. Its metadata holds ``action_repeat``, the steps for which to hold each.
        """
        export_policy(self.policy, path, self._inputs, self.get_vec_normalize_env(), self.action_repeat)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._inputs = describe_inputs(self.env)  # type: ignore[arg-type]

    @property  # type: ignore[override]
    def _n_updates(self) -> int:
        return self._clock.item()

    @_n_updates.setter
    def _n_updates(self, count: int) -> None:
        self._clock[0] = count

    @property
    def _estimates(self) -> Any:
        return self._state.estimates.numpy().view(ESTIMATES)[0]

    def _idling(self) -> Idling:
        """The idle steps of this model's objective, as they are now."""
        if self.idle_reward != "auto":
            return Idling(self.reset_delay, self.idle_reward)
        seen = self._estimates
        return Idling(self.reset_delay, 0, *ending_bounds(seen.n_ordinary, seen.ordinary_mean, seen.ordinary_variance))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("average_reward_from", self.average_reward_from, ("td_error", "reward"))
        check_range("trace_decay", self.trace_decay, 0, 1)
        check_range("ent_coef", self.ent_coef)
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
        self.policy = policy = self._build_policy(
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
        self._schedules, self._configured_backend = [entry for entry in rates if callable(entry[2])], self.backend

    def _read_settings(self) -> None:
        if self.backend != self._configured_backend:
            return self._bind()
        self._check_arguments()
        self._configure(self._engine)

    def _data_to_save(self) -> dict[str, Any]:
        return {**super()._data_to_save(), "_n_updates": self._n_updates}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clock", "_schedules", "_configured_backend"]

    def _restore(self, data: dict[str, Any], parameters: dict[str, Any]) -> None:
        self._n_updates = data.pop("_n_updates", 0)
        data["_decisions"] = {name: array.copy() for name, array in data.get("_decisions", {}).items()}  # writable
        super()._restore(data, parameters)
        self._bound_engine = None

    def _begin_episodes(self) -> None:
        self._engine.interrupt()
        self._start_statistics(self._last_obs)

    def _start_statistics(self, observations: Batch) -> None:
        normalizer = self.policy.normalizer
        if normalizer.counts[OBSERVATIONS] == 0:
            normalizer.observe(torch.as_tensor(self.policy.encoder(observations), device=self.policy.device))

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        if masks is not None:
            self._inputs["masks"] = True
        actions = self._bound_engine.act(observations, masks)
        if actions is None:
            raise self._diverged()
        return actions

    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        engine = self._bound_engine
        for index, name, rate in self._schedules:
            engine.exchange.rates[index] = rate_at(name, rate, self._current_progress_remaining, self._n_updates)
        if not engine.update(steps, new_obs, self._raw_rewards(steps.rewards)):
            raise self._diverged()

    def _agent_obstacle(self) -> str | None:
        return None if self.active_backend == "compiled" else "the model runs on the torch backend"

    def _agent(self) -> Agent:
        return self._engine.agent

    def _longest_stretch(self) -> int:
        """With held actions, nobody knows ahead how many updates there will have been."""
        return 1 if self.action_repeat > 1 and self._counts_updates else super()._longest_stretch()

    def _diverged(self) -> DivergenceError:
        self._engine.interrupt()
        return DivergenceError(
            f"STAC diverged at step {self.num_timesteps}, and stopped before its weights overflowed. Lower "
            "learning_rate, critic_learning_rate or average_reward_learning_rate, or turn on the normalisation."
        )
