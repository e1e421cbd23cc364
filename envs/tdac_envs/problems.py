"""The finite problems that are registered with Gymnasium."""

from numbers import Integral

import numpy as np
from scipy.stats import binom

from tdac_envs.finite_env import FiniteMDPEnv
from tdac_envs.mdp import FiniteMDP
from tdac_envs.tables import MAX_STATES, check_size


class GarnetEnv(FiniteMDPEnv):
    """
    A random MDP. Each state and action leads to ``branching`` random states, with weights drawn uniformly, and pays
    a fixed reward drawn uniformly from [0, 1].

    :param branching: ``None`` for all states.
    :param n_features: Length of each state's observation, drawn uniformly from [0, 1]; ``None`` for one-hot.
    :param mdp_seed: Chooses the tables. The seed of ``reset`` chooses only the trajectory.
    """

    def __init__(
        self,
        n_states: int = 5,
        n_actions: int = 2,
        branching: int | None = None,
        n_features: int | None = 1,
        mdp_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        _check_count("n_states", n_states)
        _check_count("n_actions", n_actions)
        check_size(n_states, n_actions)
        branching = n_states if branching is None else branching
        _check_count("branching", branching, most=n_states)
        if n_features is not None:
            _check_count("n_features", n_features, most=MAX_STATES)
        rng = np.random.default_rng(mdp_seed)
        transitions = np.zeros((n_states, n_actions, n_states))
        for row in transitions.reshape(-1, n_states):
            weights = 1 - rng.random(branching)
            row[rng.choice(n_states, branching, replace=False)] = weights / weights.sum()
        rewards = rng.random((n_states, n_actions))
        features = None if n_features is None else rng.random((n_states, n_features))
        super().__init__(FiniteMDP(transitions, rewards, features), render_mode)


class SpiralEnv(FiniteMDPEnv):
    """
    Three one-hot states on a ring, one action and no reward. The state stays or moves, each with probability 1/2.

    :param direction: +1 moves from s to s + 1, and -1 from s to s - 1.
    """

    def __init__(self, direction: int = 1, render_mode: str | None = None) -> None:
        if direction not in (1, -1):
            raise ValueError(f"direction is {direction!r}, which is no way round the ring. Use 1 or -1.")
        chain = (np.eye(3) + np.roll(np.eye(3), direction, axis=1)) / 2
        super().__init__(FiniteMDP(chain[:, None], np.zeros((3, 1))), render_mode)


class BairdEnv(FiniteMDPEnv):
    """
    Baird's counterexample, with no reward. Action 0 leads to one of the upper states 0 to 5, uniformly, and action 1
    to the lower state 6. With eight linear weights, upper state s is worth ``2 w[s] + w[7]`` and the lower state
    ``w[6] + 2 w[7]``.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        transitions = np.zeros((7, 2, 7))
        transitions[:, 0, :6] = 1 / 6
        transitions[:, 1, 6] = 1
        features = np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]])
        super().__init__(FiniteMDP(transitions, np.zeros((7, 2)), features), render_mode)


class RandomWalkEnv(FiniteMDPEnv):
    """
    States 1 to 5 on a line, from state 3. Action 0 moves left and action 1 right. Entering state 0 pays -1 and
    entering state 6 pays +1; both are terminal and have zero features.

    :param features: ``"tabular"`` (one-hot), ``"inverted"`` (one minus that) or ``"dependent"``
        (100, 110, 111, 011, 001), each scaled to unit length.
    """

    def __init__(self, features: str = "tabular", render_mode: str | None = None) -> None:
        codes = {"tabular": np.eye(5), "inverted": 1 - np.eye(5), "dependent": np.tri(5, 3) - np.tri(5, 3, -3)}
        if features not in codes:
            raise ValueError(f"features is {features!r}, which is unknown. Use one of {', '.join(map(repr, codes))}.")
        rows = codes[features] / np.linalg.norm(codes[features], axis=1, keepdims=True)
        states = np.arange(7)
        transitions = np.eye(7)[np.clip(states[:, None] + [-1, 1], 0, 6)]
        rewards = np.zeros((7, 2))
        rewards[1, 0], rewards[5, 1] = -1, 1
        mdp = FiniteMDP(transitions, rewards, np.pad(rows, [(1, 1), (0, 0)]), states == 3, states % 6 == 0)
        super().__init__(mdp, render_mode)


class AccessControlEnv(FiniteMDPEnv):
    """
    A queue for 10 servers. Each customer has priority 1, 2, 4 or 8, uniformly. Accepting (action 1) while a server
    is free pays the priority; then each busy server, the new one included, frees with probability 0.06.
    The state is ``4 * free_servers + log2(priority)``, observed one-hot. All servers start free.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        free, level = np.divmod(np.arange(44), 4)
        accepted = (free > 0)[:, None] * np.array([0, 1])
        left = (free[:, None] - accepted)[:, :, None]
        transitions = binom.pmf(free - left, 10 - left, 0.06) / 4
        super().__init__(FiniteMDP(transitions, accepted * 2 ** level[:, None], start=(free == 10) / 4), render_mode)


def _check_count(name: str, value: object, most: float = np.inf) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        limit = "" if most == np.inf else f" up to {most:,}"
        raise ValueError(f"{name} is {value!r}, so no Garnet MDP can be drawn. Use a positive integer{limit}.")
