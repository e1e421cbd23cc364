"""
The four update rules. In each, ``phi`` and ``phi'`` are the gradients of V(s) and V(s'), ``delta`` is the TD error
and ``rho`` the importance ratio. The arguments are those of :class:`PolicyEvaluation`.
"""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import LinearSchedule
from torch import Tensor, nn

from sb3_tdac.core.errors import check_range
from sb3_tdac.core.schedules import Rate
from sb3_tdac.tdc.evaluation import PolicyEvaluation
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Step


class TDC(PolicyEvaluation):
    """
    TD with gradient correction, for any smooth network::

        G = rho delta phi - gamma rho (phi . omega) phi' - (rho delta - phi . omega) Hessian omega
        U = (rho delta - phi . omega) phi
    """

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        expected = step.phi @ step.omega
        surprise = step.rho * step.td_error - expected
        direction = step.rho * (step.td_error * step.phi - step.discount * expected * step.next_phi)
        return direction - surprise * step.hessian_product(step.omega), surprise * step.phi


class GTD2(PolicyEvaluation):
    """
    A baseline with TDC's objective and auxiliary weights::

        G = (phi . omega) (phi - gamma rho phi') - (rho delta - phi . omega) Hessian omega
    """

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        expected = step.phi @ step.omega
        surprise = step.rho * step.td_error - expected
        direction = expected * (step.phi - step.discount * step.rho * step.next_phi)
        return direction - surprise * step.hessian_product(step.omega), surprise * step.phi


class TD(PolicyEvaluation):
    """
    Plain TD, ``G = rho delta phi``, which can diverge. It has no auxiliary weights: ``aux_learning_rate`` and
    ``projection_radius`` do nothing, and are accepted so that one sweep serves all four rules.
    """

    def directions(self, step: Step) -> tuple[Tensor, None]:
        return step.rho * step.td_error * step.phi, None


class TDRC(PolicyEvaluation):
    """
    TD with regularised corrections, the rule to use on wide networks. A second network ``H``, with weights ``psi``,
    learns the expected TD error::

        G = rho (delta phi - gamma H(s) phi')
        U = (rho delta - H(s)) grad H(s) - kappa psi

    It gives up TDC's guarantee: as kappa grows it tends to TD, and where TD diverges it is stable only for a small
    enough kappa. By default its one step size falls linearly to 0 over each call of ``learn`` or ``learn_from``.

    :param aux_regularization: Kappa.
    """

    _mlp_defaults = (("activation_fn", nn.LeakyReLU), ("layer_norm", True))
    _mlp_radius = None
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
        step_rule: str = "adagrad",
        normalize_observations: bool | None = None,
        normalize_rewards: bool = True,
        **kwargs: Any,
    ) -> None:
        self.aux_regularization = aux_regularization
        super().__init__(
            policy,
            env,
            learning_rate,
            step_rule=step_rule,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            **kwargs,
        )

    def directions(self, step: Step) -> tuple[Tensor, Tensor]:
        expected, aux_gradient = step.aux_value, step.aux_gradient
        direction = step.rho * (step.td_error * step.phi - step.discount * expected * step.next_phi)
        return direction, (step.rho * step.td_error - expected) * aux_gradient - self.aux_regularization * step.omega

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_range("aux_regularization", self.aux_regularization)

    def _default_rates(self) -> tuple[Rate, None]:
        return LinearSchedule(0.05 if self._has_builtin_mlp else 0.5, 0.0, 1.0), None

    def _build_aux(self, policy: ValuePolicy) -> nn.Module:
        return policy._build_aux()
