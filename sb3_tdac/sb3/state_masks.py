"""The action mask of every state of a finite MDP, read from a copy of its environment."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_tdac.core.checks import MaskCheck
from sb3_tdac.sb3.boundary import mask_reader
from sb3_tdac.sb3.vec_env import has_attribute
from sb3_tdac.sb3.wrapping import Wrapping
from tdac_envs import FiniteMDPEnv

N_TRIAL_STEPS = 500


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
