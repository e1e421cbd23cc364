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
from sb3_tdac.diagnostics.exact_evaluation import OwnRule, update_variance
from sb3_tdac.diagnostics.probe import Probe
from sb3_tdac.evaluation.callback import AverageRewardEvalCallback
from sb3_tdac.sb3.periodic import PeriodicCallback, check_separate
from sb3_tdac.stac import STAC
from sb3_tdac.tdc.reference import AuxVector

__all__ = ["AverageRewardEvalCallback", "GradientNormCallback", "TrackingErrorCallback", "UpdateVarianceCallback"]


class _Diagnostic(PeriodicCallback):
    def __init__(
        self,
        eval_freq: int | Iterable[int] = 1000,
        *,
        eval_env: GymEnv | str | None = None,
        n_steps: int = 4000,
        ridge: float | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(eval_freq, verbose)
        self.eval_env, self.n_steps = eval_env, check_count("n_steps", n_steps)
        self.ridge = None if ridge is None else check_range("ridge", ridge)

    def _on_training_start(self) -> None:
        self._probe = Probe(self.model, self.eval_env, self.n_steps, self.ridge)
        check_separate(self._probe.env, self.model.env)
        super()._on_training_start()

    @torch.enable_grad()
    def _measure(self) -> dict[str, float]:
        return {f"{self._probe.prefix}/{key}": value for key, value in self._read(self._probe(), self.model).items()}

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        raise NotImplementedError


class GradientNormCallback(_Diagnostic):
    """
    Logs ``objective`` and ``grad_norm_sq``, for STAC, PPO, A2C, MaskablePPO and the TDC family.

    :param eval_freq: Steps between measurements, or a list of steps.
    :param eval_env: With it the keys are ``estimated/...``; without, ``exact/...``, which needs a finite MDP.
    :param n_steps: Transitions in each estimate.
    :param ridge: Added to the diagonal of TDC's ``A``; 0 takes the pseudo-inverse. By default 0 for linear and spiral
        networks, else 0.001.
    """

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        return {"objective": found.objective, "grad_norm_sq": found.grad_norm_sq}


class TrackingErrorCallback(_Diagnostic):
    """
    Logs how far the faster weights lag behind what they aim at, as ``tracking_error_sq``; a rule with no auxiliary
    weights has none. It also logs ``exact/value_error_sq``, for TDC and GTD2 ``exact/tracking_error_mu_sq``, and for
    STAC ``average_reward_error_sq``. The arguments are those of :class:`GradientNormCallback`.
    """

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        logged = {"value_error_sq": found.value_error_sq} if self.eval_env is None else {}
        if isinstance(model, STAC):
            logged["average_reward_error_sq"] = found.average_reward_error_sq
        if not self._probe.evaluates:
            logged["tracking_error_sq"] = found.tracking_error_sq
        elif self._probe.has_aux and isinstance(aux := self._probe.snapshot().aux, AuxVector):
            logged["tracking_error_sq"] = found.tracking_error_sq(aux.omega.detach())
            if self.eval_env is None:
                logged["tracking_error_mu_sq"] = found.tracking_error_mu_sq(aux.omega.detach())
        elif self._probe.has_aux:
            logged["tracking_error_sq"] = found.aux_error_sq(aux)
        return logged


class UpdateVarianceCallback(_Diagnostic):
    """Logs ``exact/update_variance``, for STAC and for any evaluation rule, on a finite MDP."""

    def __init__(self, eval_freq: int | Iterable[int] = 1000, *, ridge: float | None = None, verbose: int = 0) -> None:
        """:param ridge: Accepted like the other callbacks' so that one setting serves all; no update has a ridge."""
        super().__init__(eval_freq, ridge=ridge, verbose=verbose)

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        if isinstance(model, STAC):
            return {"update_variance": found.update_variance()}
        if not self._probe.evaluates:
            raise ValueError(
                f"The update of {type(model).__name__} is not known here, so its variance cannot be computed. "
                "Use this callback with STAC or the TDC family."
            )
        snapshot = self._probe.snapshot()
        if snapshot.rule_name is None:
            return {"update_variance": OwnRule(snapshot).update_variance(found)}
        return {"update_variance": update_variance(found, snapshot.rule_name, snapshot.aux)}
