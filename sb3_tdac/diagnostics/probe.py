"""Chooses, for a model and its environment, which diagnostics apply."""

from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.errors import warn
from sb3_tdac.diagnostics.actor_critic import Networks, obeys_masks
from sb3_tdac.diagnostics.estimated import EstimatedControl, EstimatedEvaluation, Sampling, check_size
from sb3_tdac.diagnostics.exact_control import ExactControl
from sb3_tdac.diagnostics.exact_evaluation import OwnRule, ProjectedError, default_ridge, outcomes, transitions
from sb3_tdac.logs.transitions import provenance_of
from sb3_tdac.sb3.finite import UnknownMasks, check_present_masks, find_mdp, obstacle, state_masks
from sb3_tdac.sb3.vec_env import wrap_env
from sb3_tdac.tdc import PolicyEvaluation
from sb3_tdac.tdc.evaluation import Snapshot
from sb3_tdac.tdc.sources import View
from tdac_envs import FiniteMDP


class Probe:
    """
    Made at the start of a ``learn``. Calling it gives the diagnostics of the model as it is then.

    :param eval_env: Makes the diagnostics estimates, from ``n_steps`` fresh transitions each.
    """

    def __init__(self, model: Any, eval_env: GymEnv | str | None, n_steps: int, ridge: float | None) -> None:
        self.model, self.n_steps = model, n_steps
        self.evaluates = isinstance(model, PolicyEvaluation)
        if ridge is not None and not self.evaluates:
            raise ValueError(f"ridge belongs to TDC's objective, so {type(model).__name__} would ignore it. Remove it.")
        self.ridge = default_ridge(model.policy.network) if ridge is None and self.evaluates else ridge or 0.0
        self.prefix = "exact" if eval_env is None else "estimated"
        self.env: VecEnv | None = None if eval_env is None else wrap_env(eval_env, monitor_wrapper=False)
        self.log = self.snapshot().log if self.evaluates else None
        if self.env is not None:
            check_size(n_steps, self.env.observation_space)
            return
        self._find_problem()
        if self.log is None:
            table = self._tables(self.snapshot())[1] if self.evaluates else self().table
            warn_if_far_from_stationary(self.mdp, table, time_limit(model.env))

    def snapshot(self) -> Snapshot:
        return self.model.snapshot()

    def __call__(self) -> Any:
        model, seen = self.model, View.of(self.model).as_seen
        if self.env is not None:
            generator = np.random.default_rng([model.seed or 0, model.num_timesteps, 1])
            sampling = Sampling(self.env, seen, self.n_steps, generator)
            if self.evaluates:
                return EstimatedEvaluation(self.snapshot(), self.ridge, sampling)
            return EstimatedControl(Networks(model), model.policy, sampling)
        if model.env is not self._training_env:
            self._find_problem()
        if self.masks is not None:
            self._listing(check_present_masks, model.env, self.masks)
        if not self.evaluates:
            return ExactControl(Networks(model), self.mdp, seen(self.mdp.features), self.masks)
        now = self.snapshot()
        tables = self._tables(now)
        return ProjectedError(now, self.mdp, seen(self.mdp.features), *tables, self.ridge)

    @cached_property
    def has_aux(self) -> bool:
        """Whether the evaluation rule has auxiliary weights."""
        snapshot = self.snapshot()
        if snapshot.rule_name is not None:
            return snapshot.rule_name != "TD"
        found = self()
        if self.env is not None:
            return OwnRule(snapshot).has_aux(found.block, found.steps)
        first = (column[:1] for column in outcomes(found)[1:])
        return OwnRule(snapshot).has_aux(*transitions(found, *first))

    def _find_problem(self) -> None:
        model, self._training_env, self.masks = self.model, self.model.env, None
        logged = None if self.log is None else provenance_of(self.log).mdp
        mdp = logged or find_mdp(model.env)
        if mdp is None:
            raise _not_exact("the data do not come from a FiniteMDP")
        self.mdp: FiniteMDP = mdp
        if logged is None and (reason := obstacle(model.env)):
            raise _not_exact(reason)
        if self.log is None:
            wrapper = model.get_vec_normalize_env()
            check_observed(mdp, wrapper.get_original_obs() if wrapper else model._last_obs)
            if self.evaluates or obeys_masks(model):
                self.masks = self._listing(state_masks, model.env)

    @staticmethod
    def _listing(function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except UnknownMasks as reason:
            raise _not_exact(str(reason)) from None

    def _tables(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        """The target's and the behaviour's. A log from an MDP remembers the table that made it."""
        features, behavior = self.mdp.features, snapshot.estimand.behavior
        target = snapshot.estimand.target(features, self.masks).table()
        if behavior is not None or self.log is None:
            return target, behavior(features, self.masks).table() if behavior else target
        if (logged := self.log._behavior_table) is None:
            raise ValueError(
                "Exact diagnostics weigh states by the policy that made the log, which this log does not hold. "
                "Pass behavior_policy to the model."
            )
        return target, logged


def _not_exact(reason: str) -> ValueError:
    return ValueError(
        f"Exact diagnostics are not possible, because {reason}. Train on a plain FiniteMDPEnv, or pass eval_env, a "
        "second copy of the environment, to GradientNormCallback or TrackingErrorCallback."
    )


LARGEST_VISIT_GAP = 0.05  # in total variation


def check_observed(mdp: FiniteMDP, observations: np.ndarray) -> None:
    """A plain ``gym.Wrapper`` can change observations too, which shows only in the observations themselves."""
    features = mdp.features.reshape(mdp.n_states, -1)
    for observation in observations.reshape(len(observations), -1):
        if not np.isclose(features, observation, atol=1e-6).all(axis=1).any():
            raise ValueError(
                f"The observation {observation} is no state's features, so a wrapper changes them; nothing exact can "
                "be said. Put the change in the MDP's features, or pass eval_env for estimates."
            )


def time_limit(env: vec_env.VecEnv) -> int | None:
    return env.get_attr("_max_episode_steps", 0)[0] if env.has_attr("_max_episode_steps") else None


def warn_if_far_from_stationary(mdp: FiniteMDP, table: np.ndarray, limit: int | None) -> None:
    if limit is None or limit * mdp.n_states**2 > 1e10:
        return
    moves = np.einsum("sa,sat->st", table, mdp.transitions) * np.outer(~mdp.terminal, ~mdp.terminal)
    present, visits = mdp.start, np.zeros(mdp.n_states)
    for _ in range(min(limit, 100_000)):
        visits, present = visits + present, present @ moves
    gap = np.abs(visits / visits.sum() - mdp.stationary_distribution(table)).sum() / 2
    if gap > LARGEST_VISIT_GAP:
        warn(
            f"With a time limit of {limit} steps, {gap:.0%} of the visits differ from the stationary distribution that "
            "exact diagnostics use, so they need not fall to 0. Make the environment with max_episode_steps=-1.",
            "time_limit",
        )
