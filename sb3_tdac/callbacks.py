"""
Callbacks that log what the theorems bound, and the reward per step. None of them changes the run.

Each fires at the start and the end of every ``learn``, and every ``eval_freq`` steps of the vector environment
(updates, in ``learn_from``), or at the steps in a list. Each keeps ``history``, a dict from key to list, which also
has ``"timesteps"``.
"""

from collections.abc import Iterable
from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import check_count, check_range
from sb3_tdac.diagnostics.estimated import Square
from sb3_tdac.diagnostics.exact_evaluation import update_variance
from sb3_tdac.diagnostics.probe import Probe
from sb3_tdac.evaluation.callback import AverageRewardEvalCallback
from sb3_tdac.sb3.periodic import PeriodicCallback, check_separate
from sb3_tdac.tdc.reference import AuxVector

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
