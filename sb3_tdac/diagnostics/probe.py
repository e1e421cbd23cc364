"""Chooses, for a model and its environment, which diagnostics apply."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.spaces import Batch
from sb3_tdac.diagnostics import finite
from sb3_tdac.diagnostics.actor_critic import ActorCritic
from sb3_tdac.diagnostics.control import ExactControl
from sb3_tdac.diagnostics.estimated_control import EstimatedControl
from sb3_tdac.diagnostics.estimated_evaluation import EstimatedEvaluation
from sb3_tdac.diagnostics.projected_error import ProjectedError, default_ridge
from sb3_tdac.sb3.configuration import wrap_env
from sb3_tdac.sb3.finite import find_mdp, obstacle
from sb3_tdac.tdc import PolicyEvaluation
from sb3_tdac.tdc.sources import LogSource, as_seen
from tdac_envs import FiniteMDP


class Probe:
    """
    Made at the start of a ``learn``. Calling it gives the diagnostics at the model's present weights.

    :param eval_env: Makes the diagnostics estimates, from ``n_steps`` fresh transitions each.
    """

    def __init__(self, model: Any, eval_env: GymEnv | str | None, n_steps: int, ridge: float | None) -> None:
        self.model, self.n_steps = model, n_steps
        self.evaluates = isinstance(model, PolicyEvaluation)
        if ridge is not None and not self.evaluates:
            raise ValueError(f"ridge belongs to TDC's objective, so {type(model).__name__} would ignore it. Remove it.")
        self.ridge = default_ridge(model.policy.network) if ridge is None and self.evaluates else ridge or 0.0
        self.prefix = "exact" if eval_env is None else "estimated"
        self.env: VecEnv | None = None if eval_env is None else wrap_env(eval_env, monitor=False)
        if self.env is None:
            self.mdp = self._find_mdp()
            self.tables = self._tables() if self.evaluates else None
            if self.log is None:
                table = self.tables[1] if self.tables else self().table
                finite.warn_if_far_from_stationary(self.mdp, table, finite.time_limit(model.env))

    @property
    def log(self) -> Any:
        source = getattr(self.model, "_source", None)
        return source.log if isinstance(source, LogSource) else None

    def __call__(self) -> Any:
        model = self.model
        if self.env is not None:
            generator = np.random.default_rng([model.seed or 0, model.num_timesteps, 1])
            if self.evaluates:
                return EstimatedEvaluation(model, self.env, self.ridge, self.n_steps, generator)
            return EstimatedControl(
                ActorCritic(model), self.env, self._seen, self._reward_scale(), self.n_steps, generator
            )
        observations = self._seen(self.mdp.features)
        if self.tables:
            return ProjectedError(model.policy, self.mdp, observations, *self.tables, model.gamma, self.ridge)
        return ExactControl(ActorCritic(model), self.mdp, observations, self._reward_scale())

    def _seen(self, observations: Batch) -> Batch:
        return as_seen(self.model, observations)

    def _reward_scale(self) -> float:
        wrapper = self.model.get_vec_normalize_env()
        return float(np.sqrt(wrapper.ret_rms.var + wrapper.epsilon)) if wrapper and wrapper.norm_reward else 1.0

    def _find_mdp(self) -> FiniteMDP:
        model = self.model
        if self.log is not None and self.log._mdp is not None:
            return self.log._mdp
        mdp = find_mdp(model.env)
        reason = "the data do not come from a FiniteMDP" if mdp is None else obstacle(model.env)
        if mdp is None or reason:
            raise ValueError(
                f"Exact diagnostics are not possible, because {reason}. Train on a plain FiniteMDPEnv, or pass "
                "eval_env, a second copy of the environment, to GradientNormCallback or TrackingErrorCallback."
            )
        if self.log is None:
            wrapper = model.get_vec_normalize_env()
            finite.check_observed(mdp, wrapper.get_original_obs() if wrapper else model._last_obs)
        return mdp

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The target's and the behaviour's. A log from an MDP remembers the table that made it."""
        model, features = self.model, self.mdp.features
        target = model._target(features).table()
        if self.log is None or model.behavior_policy is not None:
            return target, model._behavior(features).table()
        if self.log._behavior_table is None:
            raise ValueError(
                "Exact diagnostics weigh states by the policy that made the log, which this log does not hold. "
                "Pass behavior_policy to the model."
            )
        return target, self.log._behavior_table
