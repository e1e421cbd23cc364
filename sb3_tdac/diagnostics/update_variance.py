"""The exact variance of an evaluation rule's direction ``G`` over one transition from the stationary distribution."""

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.diagnostics.projected_error import ProjectedError


def update_variance(problem: ProjectedError, rule: str, aux: torch.nn.Module) -> float:
    """
    ``E|G - E G|^2``, in the environment's units.

    Every rule has ``G = p phi + q phi' + r Hessian omega``, with numbers p, q and r that depend on (s, a, s'). So the
    variance needs only inner products of those three families of vectors, and no ``G`` is ever formed.
    """
    mdp, phi, values = problem.mdp, problem.phi, problem.values.detach()
    next_phi, next_values = problem.over_actions(phi), problem.over_actions(values)
    expected, curved = torch.zeros_like(values), torch.zeros_like(phi)
    if rule == "TDRC":
        expected = problem.aux_values(aux)
    elif rule != "TD":
        omega = problem.scale * aux.get_parameter("omega").detach().to("cpu", torch.float64)
        expected, curved = phi @ omega, _hessian_products(problem, omega / problem.scale)
    ratios = np.divide(problem.target, problem.behavior, out=np.zeros_like(problem.target), where=problem.behavior > 0)

    second_moment, mean = torch.zeros((), dtype=torch.float64), torch.zeros_like(phi[0])
    for action in range(mdp.n_actions):
        rows = slice(action, None, mdp.n_actions) if problem.parts.action_values else slice(None)
        chance = torch.tensor((problem.mu * problem.behavior[:, action])[:, None] * mdp.transitions[:, action])
        rewards = torch.tensor(mdp.rewards[:, action].reshape(mdp.n_states, -1))
        rho = 1.0 if problem.parts.action_values else torch.tensor(ratios[:, [action]])
        weighted_error = rho * (rewards + problem.continuing * next_values - values[rows, None])
        own, bent, guess = phi[rows], curved[rows], expected[rows, None]
        p = guess.expand_as(chance) if rule == "GTD2" else weighted_error
        q, r = -problem.continuing * rho * guess, guess - weighted_error
        squares = p**2 * _dots(own, own) + q**2 * _dots(next_phi, next_phi).T + r**2 * _dots(bent, bent)
        crosses = p * q * (own @ next_phi.T) + p * r * _dots(own, bent) + q * r * (bent @ next_phi.T)
        second_moment += (chance * (squares + 2 * crosses)).sum()
        mean += (chance * p).sum(1) @ own + (chance * q).sum(0) @ next_phi + (chance * r).sum(1) @ bent
    return max(float(second_moment - mean @ mean), 0.0)


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _hessian_products(problem: ProjectedError, vector: Tensor) -> Tensor:
    parts, theta, products = problem.parts, problem.theta, []
    for row in zip(*problem.inputs, strict=True):
        value = parts.values(parts.network, *(part[None] for part in row)).sum()
        products.append(theta.gradient(theta.gradient(value, create_graph=True) @ vector))
    return torch.stack(products)
