"""The mathematics written out from its definitions in NumPy. Nothing here imports the product."""

import itertools

import numpy as np


def tanh_net(theta, inputs, sizes):
    """Layers in torch's order of parameters. It takes complex weights, for exact derivatives."""
    for index, (n_in, n_out) in enumerate(itertools.pairwise(sizes)):
        matrix, bias, theta = np.split(theta, [n_in * n_out, n_in * n_out + n_out])
        inputs = inputs @ matrix.reshape(n_out, n_in).T + bias
        inputs = np.tanh(inputs) if index < len(sizes) - 2 else inputs
    return inputs


def jacobian(function, theta):
    """By complex steps, which is exact to rounding."""
    return np.stack([function(theta + 1e-30j * move).imag / 1e-30 for move in np.eye(len(theta))], axis=-1)


def visits(mdp, policy):
    """The stationary distribution of the chain that restarts, by iteration."""
    mu = mdp.start.copy()
    for _ in range(500):
        arrived = np.einsum("s,sa,sat->t", mu, policy, mdp.transitions)
        mu = (mu + arrived * ~mdp.terminal + (arrived @ mdp.terminal) * mdp.start) / 2
    return mu


def outcomes(mdp, policy):
    """Every (s, a, s') with its stationary probability and its reward."""
    mu = visits(mdp, policy)
    for s, a, t in np.ndindex(mdp.transitions.shape):
        if (chance := mu[s] * policy[s, a] * mdp.transitions[s, a, t]) > 0:
            yield s, a, t, chance, mdp.rewards[(s, a, t)[: mdp.rewards.ndim]]


def projected_error(value, theta, mdp, target, behavior, gamma, ridge):
    """J and omega(theta). `value(theta)` has an entry for each state, or a row of action values."""
    values, phi = value(theta), jacobian(value, theta)
    a_matrix, b = ridge * np.eye(len(theta)), np.zeros(len(theta))
    for s, a, t, chance, reward in outcomes(mdp, behavior):
        if values.ndim == 2:
            own, error = phi[s, a], reward + gamma * ~mdp.terminal[t] * target[t] @ values[t] - values[s, a]
        else:
            own = phi[s]
            error = target[s, a] / behavior[s, a] * (reward + gamma * ~mdp.terminal[t] * values[t] - values[s])
        a_matrix, b = a_matrix + chance * np.outer(own, own), b + chance * error * own
    omega = np.linalg.pinv(a_matrix, 1e-13) @ b
    return b @ omega, omega


def reward_per_step(mdp, policy, delay):
    steps = list(outcomes(mdp, policy))
    return sum(c * r for *_, c, r in steps) / sum(c * (1 + delay * mdp.terminal[t]) for _, _, t, c, _ in steps)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
