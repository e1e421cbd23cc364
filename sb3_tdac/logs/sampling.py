"""Fresh logs from a finite MDP or an environment, as the arguments of ``Transitions``."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_tdac.core.errors import check_count
from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import by_key, check_spaces
from sb3_tdac.core.state import torch_seed
from sb3_tdac.policies.frozen_model import memory_of
from sb3_tdac.policies.players import FixedPlayer, ModelPlayer, Player, as_player
from sb3_tdac.policies.policy import BoundPolicy, as_fixed, as_rows
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.finite import UnknownMasks, find_mdp, obstacle, state_masks
from sb3_tdac.sb3.policy import ActingPolicy
from sb3_tdac.sb3.vec_env import as_vec_env
from tdac_envs import FiniteMDP, FiniteMDPEnv
from tdac_envs.compiler.jit import Portable
from tdac_envs.mdp import probability_table
from tdac_envs.problems import cumulative

MOST_BYTES = 32 * 10**9
CHUNK_STEPS = 4096  # are joined at a time, since a step by itself takes far more memory than its numbers
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
# The columns, then the finite MDP and the policy's table, if there are such.
Sample = tuple[dict[str, Any], FiniteMDP | None, np.ndarray | None]


def from_mdp(mdp: FiniteMDP, policy: Any, n: int, iid: bool, seed: int | None) -> Sample:
    n = check_count("n", n)
    env = FiniteMDPEnv(mdp)
    _check_size(n, env.observation_space, env.action_space)
    if isinstance(policy, np.ndarray | list | tuple):  # States are known here, so equal features are no obstacle.
        table = probability_table("policy", policy, (mdp.n_states, mdp.n_actions), unused=mdp.terminal)
    else:
        actor = BoundPolicy(policy, env.observation_space, env.action_space, (mdp.features, mdp.terminal))
        table = actor(mdp.features).table()
    starts = cumulative(mdp.stationary_distribution(table) if iid else mdp.start)
    path = np.zeros((n, 3), dtype=np.int64)
    restarts = mdp.terminal | iid
    _walk(starts, cumulative(table), env._successors, restarts, np.random.default_rng(seed).random((n, 3)), path)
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
        "episode_starts": np.append(True, restarts[successors[:-1]]),
        "observation_space": env.observation_space,
        "action_space": env.action_space,
    }
    return columns, mdp, table


@Portable
def _walk(starts: ndarray, policy: ndarray, moves: ndarray, restarts: ndarray, uniform: ndarray, path: ndarray) -> None:
    """Fill ``path`` with rows ``(s, a, s')``. The first three tables are cumulative probabilities."""
    state = 0
    for t in range(len(path)):
        if t == 0 or restarts[state]:
            state = np.searchsorted(starts, uniform[t, 0], side="right")
        path[t, 0] = state
        path[t, 1] = action = np.searchsorted(policy[state], uniform[t, 1], side="right")
        path[t, 2] = state = np.searchsorted(moves[state, action], uniform[t, 2], side="right")


def collect(env: GymEnv | str, policy: Any, n: int, seed: int | None) -> Sample:
    n = check_count("n", n)
    venv = without_normalization(as_vec_env(env))
    both_spaces = venv.observation_space, venv.action_space
    check_spaces(*both_spaces)
    _check_size(n, *both_spaces)
    mdp = find_mdp(venv)
    if mdp and obstacle(venv):
        mdp = None
    if policy is None or (isinstance(policy, BaseAlgorithm) and not memory_of(policy)):
        policy = as_fixed(policy)  # It has probabilities to log.
    player = as_player(policy, venv, deterministic=False)
    # The environment's generator would repeat the policy's draws if both had the same seed.
    (generator,) = np.random.default_rng(seed).spawn(1)
    if seed is not None:
        venv.seed(seed)
    with _drawing_from(generator, player):
        steps, log_probs = _run(Boundary(venv), player, -(-n // venv.num_envs))
    table = None
    if mdp and isinstance(player, FixedPlayer):
        with suppress(UnknownMasks):  # The rows are right without a table, and exact diagnostics will ask for one.
            table = player.bound(mdp.features, state_masks(venv)).table()
    by_env = np.argsort(steps.streams[:n], kind="stable")
    kept = steps.take(by_env)
    columns = {name: getattr(kept, name) for name in _COLUMNS}
    columns |= {"episode_starts": kept.starts, "action_masks": kept.masks}
    columns["infos"] = {name: column for name, column in (kept.infos or {}).items() if np.isfinite(column).all()}
    # Episodes are numbered in the order in which they start.
    numbers = np.where(steps.starts, steps.starts.cumsum() - 1, 0).reshape(-1, venv.num_envs)
    columns["episode_ids"] = np.maximum.accumulate(numbers).ravel()[by_env]
    if log_probs is not None:
        columns["behavior_log_probs"] = log_probs[by_env]
    return {**columns, "observation_space": venv.observation_space, "action_space": venv.action_space}, mdp, table


def _run(boundary: Boundary, player: Player, length: int) -> tuple[Steps, np.ndarray | None]:
    chunks = []
    log_probs = []
    numbers = []
    boundary.reset()
    for first in range(0, length, CHUNK_STEPS):
        steps = []
        logged = []
        infos: list[dict[str, float]] = []
        for _ in range(min(CHUNK_STEPS, length - first)):
            actions = player.act(boundary.observations, boundary.masks(), boundary.starts)
            steps.append(boundary.step(actions))
            if isinstance(player, FixedPlayer) and player.distribution.has_density:
                logged.append(player.distribution.log_prob(as_rows(actions)))
            infos += map(_numbers, boundary.infos)
        chunks.append(Steps.join(steps))
        if logged:
            log_probs.append(np.concatenate(logged))
        numbers.append(_shared(infos, np.array))
    joined = Steps.join(chunks)._replace(infos=_shared(numbers, np.concatenate))
    return joined, np.concatenate(log_probs) if log_probs else None


def _numbers(info: dict) -> dict[str, float]:
    """SB3 adds the time limit's flag, which the log has already."""
    named = ((name, value) for name, value in info.items() if isinstance(name, str) and name != "TimeLimit.truncated")
    scalars = ((name, value[()] if isinstance(value, np.ndarray) else value) for name, value in named)
    return {name: float(value) for name, value in scalars if isinstance(value, Real | np.bool_)}


def _shared(parts: list[dict[str, Any]], join: Callable[[list], np.ndarray]) -> dict[str, np.ndarray]:
    """The names that all parts have."""
    return {name: join([part[name] for part in parts]) for name in parts[0] if all(name in part for part in parts)}


@contextmanager
def _drawing_from(generator: np.random.Generator, player: Player) -> Iterator[None]:
    """A model with a memory draws in its own ``predict``, whose generator is lent out and given back."""
    player.seed(generator)
    if not isinstance(player, ModelPlayer):
        yield
    elif isinstance(policy := getattr(player.model, "policy", None), ActingPolicy):
        own = policy.generator
        policy.generator = generator
        try:
            yield
        finally:
            policy.generator = own
    else:
        with torch_seed(int(generator.integers(2**63))):
            yield


def _check_size(n: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    parts = by_key(observation_space).values()
    sizes = [math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in (*parts, *parts, action_space)]
    if (size := n * (sum(sizes) + 26)) > MOST_BYTES:  # The other columns take 26 bytes.
        raise ValueError(
            f"A log of {n:,} transitions would take {size / 1e9:,.0f} GB, and the limit is {MOST_BYTES / 1e9:.0f} GB. "
            "Lower n, or learn from the environment itself, with learn."
        )


def without_normalization(env: VecEnv) -> VecEnv:
    """The same environments. Frames that were stacked after normalising are stacked raw."""
    if unwrap_vec_normalize(env) is None:
        return env
    if isinstance(env, VecNormalize):
        return without_normalization(env.venv)
    if type(env) is not VecFrameStack:
        raise ValueError(
            f"A log holds raw data, but {type(env).__name__} hides VecNormalize. Make that the outermost wrapper, or "
            "leave it out: a trained model brings its own statistics."
        )
    stack = env.stacked_obs
    parts = getattr(stack, "sub_stacked_observations", {None: stack})
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return VecFrameStack(without_normalization(env.venv), stack.n_stack, orders.get(None, orders))  # type: ignore[arg-type]
