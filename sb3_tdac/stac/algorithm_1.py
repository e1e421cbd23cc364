"""
Algorithm 1 of *Provable Convergence of Single-Timescale Neural Actor-Critic in Continuous Spaces*, as it is printed.

``STAC(..., **presets.stac_algorithm_1())`` computes just this, and ``tests/test_stac_update.py`` holds both backends to
it. ``reference.py`` is the same update with the traces, normalised steps and other additions of the defaults.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import grad


@dataclass
class Algorithm1:
    """
    :param value: The critic, ``V(omega; s)``.
    :param log_policy: The actor, ``log pi(theta; a | s)``.
    :param alpha: The step size of the actor's weights ``theta``.
    :param beta: That of the critic's weights ``omega``.
    :param gamma: That of ``eta``, the estimate of the reward per step. It is not a discount.
    :param radius: Of the ball round the first ``omega`` that holds all later ones.
    """

    value: Callable[[Tensor, Tensor], Tensor]
    log_policy: Callable[[Tensor, Tensor, Tensor], Tensor]
    theta: Tensor
    omega: Tensor
    alpha: float
    beta: float
    gamma: float
    radius: float
    eta: float = 0.0

    def __post_init__(self) -> None:
        self.first_omega = self.omega

    def update(self, s: Tensor, a: Tensor, r: float, next_s: Tensor) -> None:
        """One turn of the loop, after ``a`` was drawn from ``pi(theta; . | s)`` and led to ``r`` and ``next_s``."""
        delta = r - self.eta + self.value(self.omega, next_s) - self.value(self.omega, s)
        self.eta = self.eta + self.gamma * (r - self.eta)
        self.omega = self.project(self.omega + self.beta * delta * grad(self.value)(self.omega, s))
        self.theta = self.theta + self.alpha * delta * grad(self.log_policy)(self.theta, a, s)

    def project(self, omega: Tensor) -> Tensor:
        offset = omega - self.first_omega
        return self.first_omega + offset * torch.clamp(self.radius / offset.norm(), max=1)
