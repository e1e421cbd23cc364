"""The finite MDP behind an environment: whether its tables still describe what a model sees, and its masks."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_tdac.core.checks import MaskCheck
from sb3_tdac.sb3.boundary import mask_reader
from sb3_tdac.sb3.compiled_loop import Wrapping
from sb3_tdac.sb3.vec_env import has_attribute
from tdac_envs import FiniteMDP, FiniteMDPEnv

_TRANSPARENT = (
    *(Monitor, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.RecordEpisodeStatistics, vec_env.VecMonitor, vec_env.VecNormalize, vec_env.VecCheckNan),
)
_CHANGING = (gym.ObservationWrapper, gym.RewardWrapper, gym.ActionWrapper, wrappers.FrameStackObservation)

N_TRIAL_STEPS = 500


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


class UnknownMasks(ValueError):
    """Its text says why the masks cannot be listed."""


def state_masks(env: VecEnv) -> np.ndarray | None:
    """``[state, action]`` flags, or ``None`` if the environment has no masks. A terminal state allows everything."""
    if mask_reader(env) is None:
        return None
    if not has_attribute(env.unwrapped, "action_masks"):
        raise UnknownMasks("the action masks of a vector's wrapper cannot be listed")
    if not isinstance(env.unwrapped, DummyVecEnv):
        raise UnknownMasks("the action masks of environments in other processes cannot be listed")
    first, *others = map(_read, env.unwrapped.envs)
    if any((first != other).any() for other in others):
        raise UnknownMasks("the environments of the vector differ in their action masks")
    return first


def check_present_masks(env: VecEnv, masks: np.ndarray) -> None:
    present = MaskCheck(env.action_space)(env.env_method("action_masks"), env.num_envs)
    if (present != masks[env.get_attr("_state")]).any():
        raise UnknownMasks("the action masks depend on more than the state")


def _read(original: gym.Env) -> np.ndarray:
    wrapping = Wrapping(original)
    if not isinstance(wrapping.core, FiniteMDPEnv):
        raise UnknownMasks("action masks can be listed only for a FiniteMDPEnv")
    mdp, check = wrapping.core.mdp, MaskCheck(original.action_space)
    # The copy shares the tables, and writes to no monitor's file.
    memo = {id(mdp): mdp} | {id(monitor.results_writer): None for monitor in wrapping.monitors}
    try:
        env: Any = copy.deepcopy(original, memo)
    except TypeError as error:
        raise UnknownMasks(f"the environment cannot be copied to list its action masks ({error})") from error
    core, masks = env.unwrapped, np.ones((mdp.n_states, mdp.n_actions), bool)

    def allowed() -> np.ndarray:
        return check([env.get_wrapper_attr("action_masks")()], 1)[0]

    def start_in(state: int) -> None:
        core._starts = np.arange(mdp.n_states) >= state  # the running sums of a certain start
        env.reset()

    live = np.flatnonzero(~mdp.terminal)
    for state in live.tolist():
        start_in(state)
        masks[state] = allowed()
    generator, is_over = np.random.default_rng(0), True
    for _ in range(N_TRIAL_STEPS):
        if is_over:
            start_in(generator.choice(live))
        if (allowed() != masks[state := core._state]).any():
            raise UnknownMasks("the action masks depend on more than the state")
        is_over = any(env.step(generator.choice(np.flatnonzero(masks[state])))[2:4])
    return masks
