"""Finding the finite MDP behind an environment, and whether its tables still describe what a model sees."""

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_tdac.sb3.vec_env import has_attribute
from tdac_envs import FiniteMDP

_TRANSPARENT = (
    *(Monitor, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.RecordEpisodeStatistics, vec_env.VecMonitor, vec_env.VecNormalize, vec_env.VecCheckNan),
)
_CHANGING = (gym.ObservationWrapper, gym.RewardWrapper, gym.ActionWrapper, wrappers.FrameStackObservation)


def find_mdp(env: vec_env.VecEnv | None) -> FiniteMDP | None:
    """The tables of the first environment, if it is a finite MDP."""
    mdp = env.get_attr("mdp", 0)[0] if env is not None and has_attribute(env, "mdp") else None
    return mdp if isinstance(mdp, FiniteMDP) else None


def obstacle(env: vec_env.VecEnv) -> str | None:
    """What keeps the MDP's tables from describing ``env``, if anything does."""
    outer = env
    while isinstance(outer, vec_env.VecEnvWrapper):
        if not isinstance(outer, _TRANSPARENT):
            return f"the wrapper {type(outer).__name__} may change observations or rewards"
        outer = outer.venv
    for kind in (*_CHANGING, wrappers.NormalizeReward):
        if any(env.env_is_wrapped(kind)):
            return f"a wrapper ({kind.__name__}) changes observations, actions or rewards"
    first, *others = env.get_attr("mdp")
    for name in ("transitions", "rewards", "features", "start", "terminal"):
        if not all(np.array_equal(getattr(first, name), getattr(other, name)) for other in others):
            return f"the environments of the vector differ in their {name}"
    if env.observation_space.shape != first.features.shape[1:]:
        return "a wrapper changes the shape of the observations"
    return None
