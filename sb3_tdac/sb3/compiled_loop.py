"""Runs stretches of ``learn`` in machine code, and leaves the environments as the Python loop would have."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_tdac.core.checks import LARGEST_SINGLE, MaskCheck, Misfit, ObservationCheck, check_reward
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.spaces import concatenate
from sb3_tdac.kernels import loop as kernel
from sb3_tdac.kernels.loop import Agent, Loop
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.vec_env import LeanMonitor, LeanVecEnv, record_episode
from tdac_envs.compiler.pointers import Pointer, pin
from tdac_envs.compiler.simulator import Simulated
from tdac_envs.vectors import as_element, parts_of

NO_LIMIT = 2**62
_MONITORS = (Monitor, LeanMonitor)
_TRANSPARENT = (*_MONITORS, TimeLimit, OrderEnforcing, PassiveEnvChecker)

LONGEST_STRETCH = 4096  # steps
STRETCH_SECONDS = 0.05  # Machine code does not see Ctrl-C, so it returns about this often.
_STEPPING = ("step", "step_async", "step_wait", "reset", "env_method", "action_masks", "_save_obs", "_obs_from_buf")


class Wrapping:
    """One environment's wrappers, outermost first. Their types must match exactly: a subclass may do anything."""

    def __init__(self, env: gym.Env) -> None:
        self.layers: list[Any] = []
        while isinstance(env, gym.Wrapper):
            self.layers.append(env)
            env = env.env
        self.core: Any = env
        self.limits: list[Any] = [layer for layer in self.layers if type(layer) is TimeLimit]
        self.monitors = [layer for layer in self.layers if type(layer) in _MONITORS]

    def obstacle(self) -> str | None:
        own = self.core.observation_space, self.core.action_space
        if not isinstance(self.core, Simulated):
            return f"{type(self.core).__name__} is not a CompiledEnv"
        for layer in self.layers:
            patched = vars(layer).keys() & {"step", "reset", "action_masks"}
            spaces = layer.observation_space, layer.action_space
            if type(layer) not in _TRANSPARENT or patched or spaces != own:
                return f"the wrapper {type(layer).__name__} runs in Python"
        if any(monitor.info_keywords or monitor.reset_keywords for monitor in self.monitors):
            return "the Monitor has keywords, which only Python can read"
        if self.monitors and self.limits and self.layers.index(self.monitors[-1]) > self.layers.index(self.limits[0]):
            return "a Monitor lies inside a TimeLimit"
        return self.core._obstacle()

    def clock(self) -> tuple[int, int]:
        """The steps left in this episode, and those in a whole one."""
        lengths = [min(limit._max_episode_steps, NO_LIMIT) for limit in self.limits]
        left = [length - (limit._elapsed_steps or 0) for length, limit in zip(lengths, self.limits, strict=True)]
        return min(left, default=NO_LIMIT), min(lengths, default=NO_LIMIT)

    def needs_reset(self) -> bool:
        guards = [layer for layer in self.layers if type(layer) is OrderEnforcing]
        return any(monitor.needs_reset for monitor in self.monitors) or not all(guard.has_reset for guard in guards)

    def enter(self, rewards: np.ndarray, endings: np.ndarray) -> list[tuple[int, dict]]:
        """Bring the wrappers up to date with these steps. Returns the last step and the summary of each episode."""
        ends = np.flatnonzero(endings).tolist()
        for limit in self.limits:
            limit._elapsed_steps = len(rewards) - ends[-1] - 1 if ends else limit._elapsed_steps + len(rewards)
        episodes = [list(_episodes(monitor, rewards, ends)) for monitor in self.monitors]
        return episodes[0] if episodes else []


def _episodes(monitor: Any, rewards: np.ndarray, ends: list[int]) -> Iterator[tuple[int, dict]]:
    is_lean, start = type(monitor) is LeanMonitor, 0
    monitor.total_steps += len(rewards)
    for end in [*ends, None]:
        part = rewards[start : None if end is None else end + 1]
        if is_lean:
            monitor.episode_return += float(part.sum())
            monitor.episode_length += len(part)
        else:
            monitor.rewards += part.tolist()
        if end is not None:
            totals = (
                (monitor.episode_return, monitor.episode_length)
                if is_lean
                else (sum(monitor.rewards), len(monitor.rewards))
            )
            yield end, record_episode(monitor, *totals)
            monitor.rewards, start = [], end + 1
            if is_lean:
                monitor.episode_return, monitor.episode_length = 0.0, 0


class Stretch(NamedTuple):
    """
    :param rewards: ``[step, stream]``, as is ``endings``. Both are overwritten by the next stretch.
    :param episodes: The last step of each finished episode, and its ``info["episode"]``.
    :param numbers: The sum of each of the environments' named numbers.
    """

    rewards: np.ndarray
    endings: np.ndarray
    episodes: list[tuple[int, dict]]
    numbers: dict[str, float]


def loop_obstacle(env: VecEnv, info_names: tuple[str, ...] = ()) -> str | None:
    """What keeps the compiled loop from stepping ``env`` and reading these numbers, if anything does."""
    if not isinstance(env, DummyVecEnv) or type(env) not in (DummyVecEnv, LeanVecEnv):
        return f"{type(env).__name__} runs in Python"
    if patched := [name for name, value in vars(env).items() if callable(value) and name in _STEPPING]:
        return f"the vector has its own {patched[0]} method"
    wrappings = list(map(Wrapping, env.envs))
    if obstacle := next(filter(None, (wrapping.obstacle() for wrapping in wrappings)), None):
        return obstacle
    reported = {wrapping.core._info_names for wrapping in wrappings}
    if len(reported) > 1 or not set(info_names) <= set(*reported):
        return "not every environment's compiled step reports the numbers that are needed"
    own = env.observation_space, env.action_space
    if any((one.observation_space, one.action_space) != own for one in env.envs):
        return "the environments' spaces differ"
    if len({hasattr(wrapping.core, "action_masks") for wrapping in wrappings}) > 1:
        return "only some of the environments have masks"
    parts = [*parts_of(own[0]), *parts_of(own[1])]
    return "a space is of type float16" if any(part.dtype == np.float16 for part in parts) else None


class CompiledLoop:
    """
    Call :meth:`begin` and :meth:`run`, and then :meth:`settle` whatever happened.

    :ivar longest: The most steps that the next run may take.
    """

    def __init__(self, boundary: Boundary, agent: Agent) -> None:
        env: Any = boundary.env
        self.boundary, self.agent, self.longest, self.has_diverged = boundary, agent, 16, False
        self._wrappings = list(map(Wrapping, env.envs))
        self._check, self._check_masks = ObservationCheck(env.observation_space), MaskCheck(env.action_space)
        with self._wrappings[0].core._simulation() as simulator:
            template = Pointer.to(0, simulator.numba_type.target)
        shape, goal = (LONGEST_STRETCH, env.num_envs), boundary.goal
        self._arrays = Loop(
            *agent[:4],
            template,
            simulators=np.zeros(env.num_envs, np.int64),
            columns=agent.encoder.columns(),
            mask_sizes=self._check_masks.sizes if boundary.has_masks else np.zeros(0, np.int64),
            clocks=np.zeros((env.num_envs, 2), np.int64),
            info_places=np.array([boundary.own_names.index(name) for name in goal.names], np.int64),
            info_floors=np.array([0 if name == goal.duration else -LARGEST_SINGLE for name in goal.names], np.float64),
            info_totals=np.zeros(len(boundary.own_names)),
            rewards=np.zeros(shape),
            endings=np.zeros(shape, np.int64),
            position=np.zeros(3, np.int64),
        )
        self._loop = pin(self._arrays)
        self._run = kernel.run.entry_point(self._loop, np.zeros((1, 1)))
        self._simulators: list[Any] = []

    @property
    def n_taken(self) -> int:
        """The steps of the vector since :meth:`begin`."""
        return self._arrays.position.item(kernel.TAKEN)

    def begin(self) -> None:
        self._arrays.position[:] = self._arrays.info_totals[:] = 0

    def run(self, rates: np.ndarray) -> None:
        """Take a step of the vector for each row of step sizes."""
        arrays, began = self._arrays, time.perf_counter()
        if any(wrapping.needs_reset() for wrapping in self._wrappings):
            raise RuntimeError("The environment needs a reset. Call learn with reset_num_timesteps=True.")
        self.agent.exchange.group.observations[...] = self.agent.encoder(self.boundary.observations)
        with ExitStack() as stack:
            pinned = [stack.enter_context(wrapping.core._simulation()) for wrapping in self._wrappings]
            self._simulators = [pointer.group for pointer in pinned]
            arrays.simulators[:], arrays.clocks[:] = pinned, [wrapping.clock() for wrapping in self._wrappings]
            outcome = self._run(self._loop, rates)
        self.has_diverged = outcome == kernel.DIVERGED
        if outcome not in (kernel.FINISHED, kernel.DIVERGED):
            self._explain(outcome)
        pace = len(rates) / max(time.perf_counter() - began, 1e-9)
        self.longest = max(min(int(pace * STRETCH_SECONDS), 8 * self.longest, LONGEST_STRETCH), 1)

    def settle(self) -> Stretch:
        """Enter the steps that were taken in the books of the wrappers and of the boundary."""
        arrays, boundary = self._arrays, self.boundary
        n_complete, n_taken, _ = arrays.position.tolist()
        boundary.n_steps += n_taken * boundary.n_envs
        rewards, endings = arrays.rewards[:n_complete], arrays.endings[:n_complete]
        episodes = []
        if n_complete:
            for stream, wrapping in enumerate(self._wrappings):
                episodes += wrapping.enter(rewards[:, stream], endings[:, stream])
        if n_complete and n_complete == n_taken:
            boundary.observations = concatenate([self._observation(simulator) for simulator in self._simulators])
            boundary.starts = endings[-1] != CONTINUED
        numbers = dict(zip(boundary.own_names, arrays.info_totals.tolist(), strict=True))
        return Stretch(rewards, endings, sorted(episodes, key=lambda episode: episode[0]), numbers)

    def _observation(self, simulator: Any) -> Any:
        with np.errstate(over="ignore"):
            return self._check.one(as_element(simulator.observation, self._check.space))

    def _explain(self, outcome: int) -> None:
        """Put the faulty value through the boundary's checks, so that both loops give one message."""
        n_complete, _, stream = self._arrays.position.tolist()
        simulator = self._simulators[stream]
        try:
            if outcome == kernel.BAD_MASK:
                self._check_masks(simulator.mask, 1)
            check_reward(self._arrays.rewards[n_complete, stream])
            self.boundary.goal.read(dict(zip(self.boundary.own_names, simulator.info.tolist(), strict=True)))
            self._observation(simulator)
            raise Misfit(f"the observation {simulator.observation}", "Keep it inside observation_space.")
        except Misfit as misfit:
            raise Boundary.error(misfit, self.boundary.n_steps + (n_complete + 1) * self.boundary.n_envs) from None
