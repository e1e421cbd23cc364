"""Fresh logs from a finite MDP or an environment, as the arguments of ``Transitions``."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_tdac.core.errors import check_count
from sb3_tdac.core.spaces import check_spaces, concatenate, map_batch, take
from sb3_tdac.sb3.vec_env import as_vec_env, last_observations, terminations
from sb3_tdac.kernels.walk import walk
from sb3_tdac.sb3.finite import find_mdp, obstacle
from sb3_tdac.fixed.policy import BoundPolicy, as_rows
from tdac_envs import FiniteMDP, FiniteMDPEnv
from tdac_envs.finite_env import cumulative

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
    n, venv = check_count("n", n), _raw_vector(as_vec_env(env))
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
    observations, episodes, steps = venv.reset(), np.arange(venv.num_envs), []
    for _ in range(-(-n // venv.num_envs)):
        law = actor(observations)
        actions = actor.as_actions(law.sample(actor.uniform(venv.num_envs, generator)))
        new_obs, rewards, dones, infos = venv.step(actions.copy())
        ended = terminations(dones, infos)
        step = {"observations": observations, "actions": actions, "rewards": rewards, "episode_ids": episodes.copy()}
        step |= {"terminations": ended, "truncations": dones & ~ended}
        step["next_observations"] = last_observations(new_obs, infos, dones)
        if law.has_density:
            step["behavior_log_probs"] = law.log_prob(as_rows(actions))
        steps.append(step)
        episodes[dones] = episodes.max() + 1 + np.arange(dones.sum())
        observations = map_batch(np.array, new_obs)
    table = actor(mdp.features).table() if mdp else None
    by_env = np.argsort(np.arange(n) % venv.num_envs, kind="stable")
    columns = {name: take(concatenate([step[name] for step in steps]), by_env) for name in steps[0]}
    return {**columns, "observation_space": venv.observation_space, "action_space": venv.action_space}, mdp, table


def _raw_vector(env: VecEnv) -> VecEnv:
    venv = env.venv if isinstance(env, VecNormalize) else env
    if unwrap_vec_normalize(venv) is not None:
        raise ValueError("A log holds raw data, but a wrapper hides VecNormalize. Make that the outermost wrapper.")
    return venv
