"""
Callbacks that log what the theorems bound, and the reward per step. None of them changes the run.

Each fires at the start and the end of every ``learn``, and every ``eval_freq`` steps of the vector environment
(updates, in ``learn_from``), or at the steps in a list. Each keeps ``history``, a dict from key to list, which also
has ``"timesteps"``.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.errors import check_count, check_range, warn
from sb3_tdac.diagnostics.actor_critic import Networks, obeys_masks
from sb3_tdac.diagnostics.estimated import EstimatedControl, EstimatedEvaluation, Sampling, Square, check_size
from sb3_tdac.diagnostics.exact_control import ExactControl
from sb3_tdac.diagnostics.exact_evaluation import (
    OwnRule,
    ProjectedError,
    default_ridge,
    outcomes,
    transitions,
    update_variance,
)
from sb3_tdac.evaluation.callback import AverageRewardEvalCallback
from sb3_tdac.logs.transitions import provenance_of
from sb3_tdac.sb3.finite import UnknownMasks, check_present_masks, find_mdp, obstacle, state_masks
from sb3_tdac.sb3.periodic import PeriodicCallback, check_separate
from sb3_tdac.sb3.vec_env import wrap_env
from sb3_tdac.tdc import PolicyEvaluation
from sb3_tdac.tdc.reference import AuxVector
from sb3_tdac.tdc.sources import View
from sb3_tdac.tdc.values import Snapshot
from tdac_envs import FiniteMDP

__all__ = ["AverageRewardEvalCallback", "GradientNormCallback", "TrackingErrorCallback", "UpdateVarianceCallback"]

EXACT_FREQ = 1000
STEPS_PER_ESTIMATED_STEP = 10


class _Diagnostic(PeriodicCallback):
    def __init__(
        self,
        eval_freq: int | Iterable[int] | None = None,
        *,
        eval_env: GymEnv | str | None = None,
        n_steps: int = 2000,
        ridge: float | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(EXACT_FREQ if eval_freq is None else eval_freq, verbose)
        self.eval_env = eval_env
        self.n_steps = check_count("n_steps", n_steps)
        self.ridge = None if ridge is None else check_range("ridge", ridge)
        self._follows_cost = eval_freq is None and eval_env is not None

    def _on_training_start(self) -> None:
        self._probe = Probe(self.model, self.eval_env, self.n_steps, self.ridge)
        check_separate(self._probe.env, self.model.env)
        if self._follows_cost:
            stride = self.locals.get("timesteps_per_step", self.model.n_envs)
            self.eval_freq = max(STEPS_PER_ESTIMATED_STEP * self.n_steps // stride, 1)
        super()._on_training_start()

    @torch.enable_grad()
    def _measure(self) -> dict[str, float]:
        logged = {}
        for name, found in self._read(self._probe()).items():
            key = f"{self._probe.prefix}/{name}"
            if isinstance(found, Square):
                logged[key], logged[f"{key}_stderr"] = found
            else:
                logged[key] = found
        return logged

    def _read(self, found: Any) -> dict[str, Any]:
        raise NotImplementedError


class GradientNormCallback(_Diagnostic):
    """
    Logs ``objective`` and ``grad_norm_sq``, for STAC, TDAC, PPO, A2C, MaskablePPO and the TDC family. An estimated
    square is never negative, and its standard error is logged beside it, under its key with ``_stderr``.

    :param eval_freq: Steps between measurements, or a list of steps. By default 1,000, and for estimates ten times
        ``n_steps`` transitions, so that they cost a fraction of the run.
    :param eval_env: With it the keys are ``estimated/...``; without, ``exact/...``, which needs a finite MDP.
    :param n_steps: Transitions in each estimate.
    :param ridge: Added to the diagonal of TDC's ``A``; 0 takes the pseudo-inverse. By default 0 for linear and spiral
        networks, else 0.001.
    """

    def _read(self, found: Any) -> dict[str, Any]:
        return {"objective": found.objective, "grad_norm_sq": found.grad_norm_sq}


class TrackingErrorCallback(_Diagnostic):
    """
    Logs how far the faster weights lag behind what they aim at: ``tracking_error_sq`` for a critic and for TDC's and
    GTD2's auxiliary weights, and ``tracking_error_mu_sq`` for the guesses of those and of TDRC's second network. It
    also logs ``exact/value_error_sq``, and ``average_reward_error_sq`` for a learner of the reward per step. The
    arguments are those of :class:`GradientNormCallback`.
    """

    def _read(self, found: Any) -> dict[str, Any]:
        is_exact = self.eval_env is None
        logged = {"value_error_sq": found.value_error_sq} if is_exact else {}
        if not self._probe.evaluates:
            if found.agent.eta is not None:
                logged["average_reward_error_sq"] = found.average_reward_error_sq
            return logged | {"tracking_error_sq": found.tracking_error_sq}
        aux = found.snapshot.aux
        if is_exact and found.estimand.per_step:
            logged["average_reward_error_sq"] = found.average_reward_error_sq
        if not self._probe.has_aux:
            return logged
        if not isinstance(aux, AuxVector):
            return logged | {"tracking_error_mu_sq": found.aux_error_sq(aux)}
        logged["tracking_error_sq"] = found.tracking_error_sq(aux.omega.detach())
        if is_exact:
            logged["tracking_error_mu_sq"] = found.tracking_error_mu_sq(aux.omega.detach())
        return logged


class UpdateVarianceCallback(_Diagnostic):
    """Logs ``exact/update_variance``, for STAC and for any evaluation rule, on a finite MDP."""

    def __init__(self, eval_freq: int | Iterable[int] = 1000, *, ridge: float | None = None, verbose: int = 0) -> None:
        """:param ridge: Accepted like the other callbacks' so that one setting serves all; no update has a ridge."""
        super().__init__(eval_freq, ridge=ridge, verbose=verbose)

    def _read(self, found: Any) -> dict[str, Any]:
        if self._probe.evaluates:
            return {"update_variance": update_variance(found)}
        if found.agent.eta is None:
            raise ValueError(
                f"The update of {type(self.model).__name__} is not known here, so its variance cannot be computed. "
                "Use this callback with STAC or the TDC family."
            )
        return {"update_variance": found.update_variance()}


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
