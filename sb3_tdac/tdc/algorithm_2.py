"""
Algorithm 2 of Wang, Zou and Zhou, *Non-Asymptotic Analysis for Two Time-scale TDC with General Smooth Function
Approximation* (2021, arXiv:2104.02836), as it is printed.

``TDC(..., **presets.tdc_algorithm_2())`` computes just this, and ``tests/test_tdc_update.py`` holds both backends to
it. ``algorithms.py`` has the same directions with the traces and the centring of the defaults.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import grad


@dataclass
class Algorithm2:
    """
    :param value: The network, ``V(theta; s)``.
    :param alpha: The step size of the value weights ``theta``.
    :param beta: That of the auxiliary weights ``omega``.
    :param radius: Of the ball round 0 that holds ``omega``.
    """

    value: Callable[[Tensor, Tensor], Tensor]
    theta: Tensor
    omega: Tensor
    alpha: float
    beta: float
    gamma: float
    radius: float

    def update(self, s: Tensor, r: float, next_s: Tensor, rho: float) -> None:
        """One turn of the loop. ``rho`` is ``pi(a | s) / pi_b(a | s)`` for the action that led to ``next_s``."""
        theta, omega, gradient = self.theta, self.omega, grad(self.value)
        phi = gradient(theta, s)
        next_phi = gradient(theta, next_s)
        delta = r + self.gamma * self.value(theta, next_s) - self.value(theta, s)
        h = (rho * delta - phi @ omega) * grad(lambda weights: gradient(weights, s) @ omega)(theta)
        self.omega = self.project(omega + self.beta * (rho * delta - phi @ omega) * phi)
        self.theta = theta + self.alpha * (rho * delta * phi - self.gamma * rho * (phi @ omega) * next_phi - h)

    def project(self, omega: Tensor) -> Tensor:
        return omega * torch.clamp(self.radius / omega.norm(), max=1)
