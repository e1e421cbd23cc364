"""
The four update rules. In each, ``phi`` and ``phi'`` are the gradients of V(s) and V(s'), ``delta`` is the TD error
and ``rho`` the importance ratio. The arguments are those of :class:`PolicyEvaluation`.

The docstrings give each rule without traces, where a trace of ``x`` is just ``rho x``. With them, the rules are those
of Maei (2011) and Elelimy et al. (arXiv:2507.09087).
"""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor, nn

from sb3_tdac.core.errors import check_range
from sb3_tdac.core.step_rules import Rate
from sb3_tdac.tdc.evaluation import PolicyEvaluation
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Step


def _correction(step: Step) -> Tensor:
    """``gamma rho guess phi'``, for the movement of V(s'), and the like for that of the level. TD ignores both."""
    for_next_value = step.discount * (1 - step.trace_decay) * step.guess_trace * step.next_phi
    for_level = step.rho * step.baseline * (step.phi - step.discount * step.next_phi)
    return for_next_value + for_level


def _curvature(step: Step) -> Tensor:
    """``h = (rho delta - phi . omega) Hessian omega``."""
    return step.td_error * step.aux_trace - step.aux_value * step.hessian_omega


class TDC(PolicyEvaluation):
    """
    TD with gradient correction, for any smooth network::

        G = rho delta phi - gamma rho (phi . omega) phi' - (rho delta - phi . omega) Hessian omega
        U = (rho delta - phi . omega) phi
    """

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        td_direction = step.td_error * step.trace
        return td_direction - _correction(step) - _curvature(step), td_direction - step.aux_value * step.phi


class GTD2(PolicyEvaluation):
    """
    A baseline with TDC's objective and auxiliary weights::

        G = (phi . omega) (phi - gamma rho phi') - (rho delta - phi . omega) Hessian omega
    """

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        guessed_direction = step.aux_value * step.phi
        return guessed_direction - _correction(step) - _curvature(step), step.td_error * step.trace - guessed_direction


class TD(PolicyEvaluation):
    """
    Plain TD, ``G = rho delta phi``, which can diverge. It has no auxiliary weights: ``aux_learning_rate`` and
    ``projection_radius`` do nothing, and are accepted so that one sweep serves all four rules.
    """

    _divergence_advice = (
        "Off-policy, or with a non-linear network, TD can diverge at any step size. Use TDC, which corrects for that. "
        "If this problem is on-policy and linear, lower learning_rate."
    )

    def directions(self, step: Step) -> tuple[Tensor, None]:
        return step.td_error * step.trace, None


class TDRC(PolicyEvaluation):
    """
    TD with regularised corrections (Ghiassian et al., 2020), the rule to use on wide networks. A second network ``H``,
    with weights ``psi``, learns the expected TD error::

        G = rho (delta phi - gamma H(s) phi')
        U = (rho delta - H(s)) grad H(s) - kappa psi

    It gives up TDC's guarantee: as kappa grows it tends to TD, and where TD diverges it is stable only for a small
    enough kappa.

    :param aux_regularization: Kappa.
    """

    _settings = (*PolicyEvaluation._settings, "aux_regularization")
    _divergence_advice = (
        "Lower learning_rate. TDRC also lacks TDC's guarantee: where TD diverges, lower aux_regularization (kappa)."
    )

    def __init__(
        self,
        policy: str | type[ValuePolicy],
        env: GymEnv | str | None,
        learning_rate: Rate | None = None,
        *,
        aux_regularization: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.aux_regularization = aux_regularization
        super().__init__(policy, env, learning_rate, **kwargs)

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        fitting = step.td_error * step.aux_trace - step.aux_value * step.aux_gradient
        return step.td_error * step.trace - _correction(step), fitting - self.aux_regularization * step.omega

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_range("aux_regularization", self.aux_regularization)

    def _build_aux(self, policy: ValuePolicy) -> nn.Module:
        return policy._build_aux()
