"""
Exact diagnostics of policy evaluation on a finite MDP, in float64.

With ``phi`` the gradient of a value and ``mu`` the behaviour's stationary distribution, ``A = E[phi phi']``,
``b = E[rho delta phi]``, ``omega(theta) = (A + ridge I)^-1 b`` and ``J = b . omega(theta)``. With action values, each
pair (s, a) plays the part of a state.
"""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.errors import DivergenceError
from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.networks import Network, Spiral
from sb3_tdac.diagnostics.finite import check_jacobian_size
from sb3_tdac.tdc.policies import ValuePolicy
from tdac_envs import FiniteMDP

DEFAULT_RIDGE = 1e-3


def default_ridge(network: torch.nn.Module) -> float:
    """0 for a linear network or a spiral; the ``A`` of any other is singular or nearly so."""
    single = isinstance(network, Network) and len(network.layers) == 1
    fixed_features = single and not list(network.features_extractor.parameters())  # type: ignore[union-attr]
    return 0.0 if fixed_features or any(isinstance(part, Spiral) for part in network.modules()) else DEFAULT_RIDGE


def along(theta: FlatWeights, values: Tensor, vector: Tensor) -> Tensor:
    """``phi . vector`` for each value, as a function of theta."""
    weights = torch.zeros_like(values, requires_grad=True)
    total = theta.gradient(weights @ values, create_graph=True) @ vector
    return torch.autograd.grad(total, weights, create_graph=True)[0] if total.requires_grad else weights.detach()


def thin_svd(rows: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """It costs rows x parameters. Without a ridge, it drops what the pseudo-inverse of ``A`` would."""
    if not rows.isfinite().all():
        raise DivergenceError("The value network's gradient has overflowed. Lower learning_rate.")
    left, singular, right = torch.linalg.svd(rows, full_matrices=False)
    kept = singular**2 > (0 if ridge else 1e-15 * singular[0] ** 2)
    return left[:, kept], singular[kept], right[kept]


class ProjectedError:
    """
    The quantities at one set of weights. Each is computed when first read. ``policy`` is copied and never changed.

    :param observations: What the network sees in each state.
    :param target: The target policy's ``[s, a]`` table.
    :param behavior: The behaviour policy's.
    """

    def __init__(
        self,
        policy: ValuePolicy,
        mdp: FiniteMDP,
        observations: np.ndarray,
        target: np.ndarray,
        behavior: np.ndarray,
        gamma: float,
        ridge: float,
    ) -> None:
        n_actions = mdp.n_actions if policy.action_values else 1
        check_jacobian_size(mdp.n_states * n_actions, policy)
        self.parts = parts = copy.deepcopy(policy).to("cpu", torch.float64).parts()
        self.observations = observations
        self.mdp, self.target, self.behavior, self.gamma, self.ridge = mdp, target, behavior, gamma, ridge
        self.theta, self.scale = FlatWeights(parts.network), float(parts.normalizer.scale)
        self.mu = mdp.stationary_distribution(behavior)
        # Rows are states, or pairs in the order (s, a). `mix[s]` averages a state's rows as the target would.
        self.weights = torch.tensor((self.mu[:, None] * behavior).ravel() if policy.action_values else self.mu)
        self.mix = torch.tensor(target if policy.action_values else np.ones((mdp.n_states, 1)))
        encoded = np.repeat(policy.encoder(observations), n_actions, axis=0)
        actions = np.tile(np.arange(n_actions), mdp.n_states)
        self.inputs = [torch.tensor(array) for array in (encoded, *parts.action_inputs(actions))]
        self.values = self.scale * parts.values(parts.network, *self.inputs)
        self.continuing = torch.tensor(gamma * ~mdp.terminal)

    def over_actions(self, rows: Tensor) -> Tensor:
        """From one entry for each row to one for each state."""
        return torch.einsum("sa,sa...->s...", self.mix, rows.reshape(*self.mix.shape, *rows.shape[1:]))

    @cached_property
    def td_errors(self) -> Tensor:
        """``E[rho delta]`` for each row, as a function of theta."""
        following = torch.tensor(self.mdp.transitions) @ (self.continuing * self.over_actions(self.values))
        rewards = (self.mdp.transitions * np.atleast_3d(self.mdp.rewards)).sum(axis=2)
        backups = torch.tensor(rewards) + following
        backups = backups.ravel() if self.parts.action_values else (torch.tensor(self.target) * backups).sum(1)
        return backups - self.values

    @cached_property
    def phi(self) -> Tensor:
        network = self.parts.network
        names = [name for name, _ in network.named_parameters()]
        return row_gradients(network, names, self.parts.values, *self.inputs) * self.theta.trainable

    @cached_property
    def optimal_omega(self) -> Tensor:
        """In the environment's units."""
        root = self.weights.sqrt()
        left, singular, right = thin_svd(root[:, None] * self.phi, self.ridge)
        return right.T @ (singular / (singular**2 + self.ridge) * (left.T @ (root * self.td_errors.detach())))

    @cached_property
    def objective(self) -> float:
        return float((self.weights * self.td_errors.detach()) @ (self.phi @ self.optimal_omega))

    @cached_property
    def gradient(self) -> Tensor:
        """``J = max over omega of 2 b . omega - omega' (A + ridge I) omega``, so omega can be held at its optimum."""
        projected = along(self.theta, self.values / self.scale, self.optimal_omega)
        return self.theta.gradient(self.weights @ (2 * self.td_errors * projected - projected**2))

    @property
    def grad_norm_sq(self) -> float:
        return float(self.gradient @ self.gradient)

    @property
    def value_error_sq(self) -> float:
        truth = torch.tensor(self.mdp.values(self.target, self.gamma))
        return float(torch.tensor(self.mu) @ (self.over_actions(self.values.detach()) - truth) ** 2)

    def tracking_error_sq(self, omega: Tensor) -> float:
        return float((self._lag(omega) ** 2).sum())

    def tracking_error_mu_sq(self, omega: Tensor) -> float:
        """Only the part of omega's error that changes a prediction ``phi . omega``."""
        return float(self.weights @ (self.phi @ self._lag(omega)) ** 2)

    def _lag(self, omega: Tensor) -> Tensor:
        return self.scale * omega.to("cpu", torch.float64) - self.optimal_omega

    @torch.no_grad()
    def aux_values(self, aux_network: torch.nn.Module) -> Tensor:
        """TDRC's ``H`` for each row."""
        return self.scale * self.parts.values(copy.deepcopy(aux_network).to("cpu", torch.float64), *self.inputs)

    def aux_error_sq(self, aux_network: torch.nn.Module) -> float:
        return float(self.weights @ (self.aux_values(aux_network) - self.td_errors.detach()) ** 2)
