"""What exact diagnostics ask of a finite MDP and of a network."""

import numpy as np
from stable_baselines3.common import vec_env
from torch import nn

from sb3_tdac.core.errors import warn
from tdac_envs import FiniteMDP

MAX_JACOBIAN_ENTRIES = 100_000_000
LARGEST_VISIT_GAP = 0.05  # in total variation


def check_jacobian_size(n_rows: int, network: nn.Module) -> None:
    n_parameters = sum(weights.numel() for weights in network.parameters())
    if n_rows * n_parameters > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"An exact diagnostic of {n_parameters:,} parameters on {n_rows:,} states is too large: the limit for "
            f"their product is {MAX_JACOBIAN_ENTRIES:,}. Use a smaller network, or pass eval_env for estimates."
        )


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
