"""Fresh logs from a finite MDP or an environment, as the arguments of ``Transitions``."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import check_count
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import check_spaces, take
from sb3_tdac.fixed.policy import BoundPolicy, as_rows
from sb3_tdac.kernels.walk import walk
from sb3_tdac.logs.raw_env import without_normalization
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.finite import find_mdp, obstacle
from sb3_tdac.sb3.vec_env import as_vec_env
from tdac_envs import FiniteMDP, FiniteMDPEnv
from tdac_envs.finite_env import cumulative

_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
# The columns, then the finite MDP and the policy's table, if there are such.
Sample = tuple[dict[str, Any], FiniteMDP | None, np.ndarray | None]


def from_mdp(mdp: FiniteMDP, policy: Any, n: int, iid: bool, seed: int | None) -> Sample:
    n, env = check_count("n", n), FiniteMDPEnv(mdp)
    if isinstance(policy, np.ndarray | list | tuple):
        table = mdp._policy_table(policy)  # States are known here, so equal features are no obstacle.
    else:
        actor = BoundPolicy(policy, env.observation_space, env.action_space, (mdp.features, mdp.terminal))
        table = actor(mdp.features).table()
    starts = cumulative(mdp.stationary_distribution(table) if iid else mdp.start)
    path = np.zeros((n, 3), dtype=np.int64)
    restarts = mdp.terminal | iid
    walk(starts, cumulative(table), env._successors, restarts, np.random.default_rng(seed).random((n, 3)), path)
    states, actions, successors = path.T.copy()
    columns = {
        "observations": mdp.features[states],
        "actions": actions,
        "rewards": mdp.rewards[(states, actions, successors)[: mdp.rewards.ndim]],
        "next_observations": mdp.features[successors],
        "terminations": mdp.terminal[successors],
        "truncations": np.zeros(n, bool),
        "behavior_log_probs": np.log(table[states, actions]),
        "episode_ids": restarts[successors].cumsum() - restarts[successors],
        "observation_space": env.observation_space,
        "action_space": env.action_space,
    }
    return columns, mdp, table


def collect(env: GymEnv | str, policy: Any, n: int, seed: int | None) -> Sample:
    n, venv = check_count("n", n), without_normalization(as_vec_env(env))
    check_spaces(venv.observation_space, venv.action_space)
    mdp = find_mdp(venv)
    mdp = None if mdp is None or obstacle(venv) else mdp
    actor = BoundPolicy(
        policy, venv.observation_space, venv.action_space, (mdp.features, mdp.terminal) if mdp else None
    )
    # The environment's generator would repeat the policy's draws if both had the same seed.
    (generator,) = np.random.default_rng(seed).spawn(1)
    if seed is not None:
        venv.seed(seed)
    boundary, parts, log_probs = Boundary(venv), [], []
    boundary.reset()
    for _ in range(-(-n // venv.num_envs)):
        law = actor(boundary.observations, boundary.masks())
        parts.append(boundary.step(actor.as_actions(law.sample(actor.uniform(venv.num_envs, generator)))))
        if law.has_density:
            log_probs.append(law.log_prob(as_rows(parts[-1].actions)))
    table = actor(mdp.features).table() if mdp else None
    steps = Steps.join(parts)
    by_env = np.argsort(steps.streams[:n], kind="stable")
    columns = {name: take(getattr(steps, name), by_env) for name in _COLUMNS}
    # Episodes are numbered in the order in which they start.
    numbers = np.where(steps.starts, steps.starts.cumsum() - 1, 0).reshape(-1, venv.num_envs)
    columns["episode_ids"] = np.maximum.accumulate(numbers).ravel()[by_env]
    if log_probs:
        columns["behavior_log_probs"] = np.concatenate(log_probs)[by_env]
    return {**columns, "observation_space": venv.observation_space, "action_space": venv.action_space}, mdp, table
