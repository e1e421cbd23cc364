"""Vector environments: the lean one that we choose for a single environment, and how to read any."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_tdac.core.spaces import Batch, concatenate, map_batch


class LeanMonitor(Monitor):
    """A ``Monitor`` that keeps a running sum instead of every reward, so an endless episode takes no memory."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._return, self._first_step = 0.0, self.total_steps
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.needs_reset:
            raise RuntimeError("Tried to step environment that needs reset")
        result = _, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        self.total_steps += 1
        if terminated or truncated:
            self.needs_reset = True
            length, seconds = self.total_steps - self._first_step, time.time() - self.t_start
            self.episode_returns.append(self._return)
            self.episode_lengths.append(length)
            self.episode_times.append(seconds)
            return *result[:4], {**info, "episode": {"r": round(self._return, 6), "l": length, "t": round(seconds, 6)}}
        return result


class LeanVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` of one environment that builds fresh arrays instead of deep-copying its buffers."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__([lambda: env])
        self._is_dict = isinstance(self.observation_space, gym.spaces.Dict)

    def step_wait(self) -> VecEnvStepReturn:
        return self.step(self.actions)

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        env = self.envs[0]
        observation, reward, terminated, truncated, info = env.step(actions[0])
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        rewards, dones = self.buf_rews.copy(), self.buf_dones.copy()
        rewards[0] = reward
        if terminated or truncated:
            dones[0] = True
            info["terminal_observation"] = copy.deepcopy(observation)
            observation, self.reset_infos[0] = env.reset()
        if self._is_dict:
            self._save_obs(0, observation)
            return {key: value.copy() for key, value in self.buf_obs.items()}, rewards, dones, [info]
        observations = self.buf_obs[None].copy()  # type: ignore[index]
        observations[0] = observation
        return observations, rewards, dones, [info]


def lean_vec_env(env: gym.Env, monitor: bool = True) -> LeanVecEnv:
    return LeanVecEnv(LeanMonitor(env) if monitor and not is_wrapped(env, Monitor) else env)


def last_observations(new_obs: Batch, infos: list[dict], ended: np.ndarray) -> Batch:
    """``new_obs``, with the episode's own last observation for each environment marked in ``ended``."""
    rows = []
    for index, info in enumerate(infos):
        row = map_batch(lambda part, index=index: part[index : index + 1], new_obs)
        if ended[index]:
            last = info["terminal_observation"]
            row = map_batch(lambda like, part: np.asarray(part, like.dtype).reshape(like.shape), row, last)
        rows.append(row)
    return concatenate(rows)


def terminations(dones: np.ndarray, infos: list[dict]) -> np.ndarray:
    return dones & ~np.array([bool(info.get("TimeLimit.truncated")) for info in infos])


def as_vec_env(env: gym.Env | VecEnv | str) -> VecEnv:
    """For evaluation and logging, which need no ``Monitor``."""
    return env if isinstance(env, VecEnv) else LeanVecEnv(gym.make(env) if isinstance(env, str) else env)


@contextmanager
def frozen_statistics(env: VecEnv) -> Iterator[None]:
    """Keep any ``VecNormalize`` from learning inside the block."""
    wrapper = unwrap_vec_normalize(env)
    training = wrapper is not None and wrapper.training
    if wrapper is not None:
        wrapper.training = False
    try:
        yield
    finally:
        if wrapper is not None:
            wrapper.training = training
