"""Vector environments: the lean one that we choose for a single environment, and how to read any."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_tdac.core.checks import Misfit, ObservationCheck, check_flags, check_reward
from sb3_tdac.core.spaces import Batch, check_spaces, take


def _checked_result(result: Any) -> tuple[Any, float, bool, bool, dict]:
    """All but the observation of what one environment's ``step`` returned."""
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise Misfit(f"{result!r:.80}", "Return observation, reward, terminated, truncated and info.") from None
    if terminated is not False or truncated is not False:
        terminated = bool(check_flags("a terminated flag", terminated, 1)[0])
        truncated = bool(check_flags("a truncated flag", truncated, 1)[0])
    if not hasattr(info, "keys"):
        raise Misfit(f"the info {info!r:.80}", "Return a dict, which may be empty.")
    return observation, check_reward(reward), terminated, truncated, info


class LeanMonitor(Monitor):
    """A ``Monitor`` that keeps a running sum instead of every reward, so an endless episode takes no memory."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_return, self.episode_length = 0.0, 0
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.needs_reset:
            raise RuntimeError("Tried to step environment that needs reset")
        result = _checked_result(self.env.step(action))
        self.episode_return += result[1]
        self.episode_length += 1
        self.total_steps += 1
        if result[2] or result[3]:
            self.needs_reset = True
            episode = record_episode(self, self.episode_return, self.episode_length)
            return *result[:4], {**result[4], "episode": episode}
        return result


def record_episode(monitor: Monitor, total: float, length: int) -> dict[str, float]:
    """Enter a finished episode in a monitor's books, and return what ``info["episode"]`` holds."""
    seconds = time.time() - monitor.t_start
    monitor.episode_returns.append(total)
    monitor.episode_lengths.append(length)
    monitor.episode_times.append(seconds)
    episode = {"r": round(total, 6), "l": length, "t": round(seconds, 6)}
    if monitor.results_writer:
        monitor.results_writer.write_row(episode)
    return episode


class LeanVecEnv(DummyVecEnv):
    """
    A ``DummyVecEnv`` of one environment that builds fresh arrays instead of deep-copying its buffers. It checks what
    the environment returns first, since writing to a buffer would broadcast or round it.
    """

    def __init__(self, env: gym.Env) -> None:
        check_spaces(env.observation_space, env.action_space, composite=True)
        super().__init__([lambda: env])
        self._check = ObservationCheck(env.observation_space)

    def reset(self) -> Batch:
        observations = self._restart(seed=self._seeds[0], **({"options": self._options[0]} if self._options[0] else {}))
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        return self.step(self.actions)

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        env = self.envs[0]
        result = env.step(actions[0])
        observation, reward, terminated, truncated, info = (
            result if type(env) is LeanMonitor else _checked_result(result)
        )
        observations = self._check.one(observation)
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        rewards, dones = self.buf_rews.copy(), self.buf_dones.copy()
        rewards[0] = reward
        if terminated or truncated:
            dones[0] = True
            info["terminal_observation"] = take(observations, 0)
            observations = self._restart()
        return observations, rewards, dones, [info]

    def _restart(self, **arguments: Any) -> Batch:
        result = self.envs[0].reset(**arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Misfit(f"{result!r:.80} from reset", "Return the observation and an info dict.")
        self.reset_infos[0] = result[1]
        return self._check.one(result[0])


def wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """As SB3 does, except that one environment gets the lean vector."""
    env = maybe_make_env(env, verbose)
    check_not_gymnasium_vector(env)
    if isinstance(env, gym.Env):
        env = LeanVecEnv(LeanMonitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env)
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)


def check_not_gymnasium_vector(env: Any) -> None:
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(
            "This is a Gymnasium VectorEnv, which resets in another way than SB3's vector environments, so it cannot "
            "be used. Make the vector with stable_baselines3.common.env_util.make_vec_env."
        )


def has_attribute(env: VecEnv, name: str) -> bool:
    """A hand-written ``VecEnv`` need not implement ``get_attr``."""
    layers = [env]
    while isinstance(layers[-1], VecEnvWrapper):
        layers.append(layers[-1].venv)
    try:
        # SB3's own `has_attr` takes a stub's None for an attribute, and looks past a wrapper's `get_attr`.
        if all(
            getattr(layer.has_attr, "__func__", None) in (VecEnv.has_attr, VecEnvWrapper.has_attr) for layer in layers
        ):
            return any(value is not None for value in env.get_attr(name) or ())
        return env.has_attr(name)
    except (AttributeError, NotImplementedError):
        return False


def as_vec_env(env: gym.Env | VecEnv | str) -> VecEnv:
    """For evaluation and logging, which need no ``Monitor``."""
    check_not_gymnasium_vector(env)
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
