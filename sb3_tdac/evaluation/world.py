"""An environment that policies are scored on, in the compiled loop or in Python."""

import ctypes
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from sb3_tdac.core.actions.heads import make_head
from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import LARGEST_SINGLE, MaskCheck, Misfit, ObservationCheck, check_reward
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.spaces import check_spaces, take
from sb3_tdac.evaluation.choosers import of_constant
from sb3_tdac.kernels import futures as kernel
from sb3_tdac.kernels.futures import AGE, EPISODE, FUTURE, NUMBERS, STEP, TAKEN, Futures, Stage
from sb3_tdac.sb3.compiled_loop import loop_obstacle
from sb3_tdac.sb3.vec_env import LeanVecEnv, _checked_result
from sb3_tdac.sb3.wrapping import NO_LIMIT, Wrapping
from tdac_envs.compiler.jit import CompileError
from tdac_envs.compiler.pointers import pin
from tdac_envs.vectors import as_element

if TYPE_CHECKING:
    from sb3_tdac.evaluation.players import Player

MOST_ROWS = 1024  # of totals; further futures share them
STRETCH = 20_000  # steps; machine code does not see Ctrl-C
MOST_SHOWN = 6  # numbers of a Python environment's info, besides those that the goal names

Maker = str | Callable[[], gym.Env]


def make(make_env: Maker) -> gym.Env:
    if not (isinstance(make_env, str) or callable(make_env)):
        raise TypeError(
            f"make_env is a {type(make_env).__name__}, but every run needs an environment of its own. Pass an id, or a "
            "function that makes one, such as lambda: MyEnv()."
        )
    try:
        env = gym.make(make_env) if isinstance(make_env, str) else make_env()
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"The environment {make_env!r} cannot be made: {error}") from error
    if not isinstance(env, gym.Env):
        raise TypeError(f"The environment factory returned a {type(env).__name__}. Make it return one gym.Env.")
    return env


class World:
    """
    :ivar names: Of the numbers in ``info`` that the totals hold.
    :ivar stage: What the compiled loop works on, if it can run this environment.
    """

    def __init__(self, env: gym.Env, goal: Goal) -> None:
        check_spaces(env.observation_space, env.action_space, composite=True)
        self.env, self.goal, self.rows = env, goal, ActionRows(env.action_space)
        self.head = make_head(env.action_space, 1.0, False, math.inf).components(env.action_space)
        self._check, self._check_masks = ObservationCheck(env.observation_space), MaskCheck(env.action_space)
        self.has_masks = self._check_masks.size > 0 and env.has_wrapper_attr("action_masks")
        self._read_masks = env.get_wrapper_attr("action_masks") if self.has_masks else lambda: None
        wrapping = Wrapping(env)
        self.time_limit, self._core = wrapping.clock()[1], wrapping.core
        self.stage: Any = None
        with own_global_generators():
            self.names = self._find_names()
        if loop_obstacle(LeanVecEnv(env), goal.names) is None:
            with suppress(CompileError):
                self.stage = self._build_stage()

    @property
    def has_time_limit(self) -> bool:
        return self.time_limit < NO_LIMIT

    def run(self, player: "Player", futures: Futures) -> np.ndarray:
        """Totals, with a row for each future or, if there are many, for each group of them."""
        totals = np.zeros((min(futures.number, MOST_ROWS), NUMBERS + len(self.names)))
        at = [0] * 5 if player.chooser is None else self.stage.group.position
        at[:] = [0] * 5
        try:
            if player.chooser is None:
                with own_global_generators():
                    self._run_python(player, futures, totals, at)
            else:
                self._run_compiled(player, futures, totals)
        except Misfit as misfit:
            raise ValueError(
                f"At step {at[AGE] + 1} of an episode the environment returned {misfit.fact}, so nothing was scored. "
                f"{misfit.fix}"
            ) from None
        return totals[: at[FUTURE]]

    def _find_names(self) -> tuple[str, ...]:
        """From one step. A number that later goes missing has no mean, and is then not shown."""
        self.env.reset(seed=0)
        if own := getattr(self._core, "_info_names", ()):
            return tuple(dict.fromkeys((*own, *self.goal.names)))
        if loop_obstacle(LeanVecEnv(self.env)) is None:
            return self.goal.names
        try:
            middle = (self.head["low"] + self.head["high"]) // 2
            action = self.rows.actions(self.nearest_allowed(middle, self._mask())[None])[0]
            info = _checked_result(self.env.step(action))[4]
        except Misfit:  # The first run will say so.
            return self.goal.names
        found = [name for name in info if isinstance(name, str) and isinstance(info[name], Real | np.bool_)]
        return tuple(dict.fromkeys((*self.goal.names, *found[:MOST_SHOWN])))

    def nearest_allowed(self, row: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        row = row.clip(self.head["low"], self.head["high"])
        for i in np.flatnonzero(self.head["n_values"]) if mask is not None else ():
            part = self.head[i]
            allowed = part["low"] + np.flatnonzero(mask[part["mask_at"] :][: part["n_values"]])  # type: ignore[index]
            row[i] = allowed[np.abs(allowed - row[i]).argmin()]
        return row

    def _mask(self) -> np.ndarray | None:
        return self._check_masks([self._read_masks()], 1)[0] if self.has_masks else None

    def _build_stage(self) -> Any:
        bits, goal, encoder = np.random.SFC64(0), self.goal, Encoder(self.env.observation_space, False)
        dice = np.ctypeslib.as_array((ctypes.c_uint64 * 5).from_address(bits.ctypes.state_address))
        assert dice[:4].tolist() == bits.state["state"]["state"].tolist()
        self._generator = self._core.np_random = np.random.Generator(bits)
        floors = [0 if name == goal.duration else -LARGEST_SINGLE for name in self.names]
        checked = np.where([name in goal.names for name in self.names], floors, np.nan)
        sizes = self._check_masks.sizes if self.has_masks else np.zeros(0, np.int64)
        buffers = np.zeros(encoder.size), np.zeros(sizes.sum(), bool), np.zeros(len(self.head)), np.zeros(5, np.int64)
        self._roll = kernel.roll.entry_point(dice, 0, 0, 0, 0)
        with self._core._simulation() as simulator:
            stage = pin(Stage(simulator, dice, encoder.columns(), sizes, self.head, checked, *buffers))
        self._go = kernel.run.entry_point(
            stage, of_constant(stage, self.head["low"]), Futures(0, 0, 0, True), 0, np.zeros((1, 1)), 0
        )
        return stage

    def _run_compiled(self, player: "Player", futures: Futures, totals: np.ndarray) -> None:
        outcome = kernel.PAUSED
        with self._core._simulation():
            while outcome == kernel.PAUSED:
                outcome = self._go(self.stage, player.chooser, futures, self.time_limit, totals, STRETCH)
            if outcome != kernel.FINISHED:
                self._explain(player, outcome)

    def _explain(self, player: "Player", outcome: int) -> None:
        """Put the faulty value through the checks of the loop in Python, so that both give one message."""
        stage = self.stage.group
        simulator = stage.simulator.group
        mask = self._check_masks(simulator.mask, 1)[0] if self.has_masks and outcome != kernel.BAD_RESULT else None
        with np.errstate(over="ignore"):
            observation = self._seen(as_element(simulator.observation, self.env.observation_space))
        if outcome == kernel.BAD_RESULT:
            check_reward(stage.encoded[0])
            self.goal.read(dict(zip(self.names, simulator.info.tolist(), strict=True)))
            raise Misfit(f"the observation {simulator.observation}", "Keep it inside observation_space.")
        player.act(observation, mask, True)
        raise ValueError(f"The policy chose {stage.action} at {observation}, which cannot be taken. Keep it in range.")

    def _seen(self, observation: Any) -> Any:
        return take(self._check.one(observation), 0)

    def _run_python(self, player: "Player", futures: Futures, totals: np.ndarray, at: Any) -> None:
        env, names, key = self.env, self.names, futures.key
        dice = None if self.stage is None else self.stage.group.dice
        while at[FUTURE] < futures.number and (at[TAKEN] < futures.enough or at[FUTURE] < 2):
            future, row = at[FUTURE], [0.0] * totals.shape[1]
            while at[FUTURE] == future:
                if at[AGE] == 0:
                    observation = self._restart(key, at)
                action, clipped = player.act(self._seen(observation), self._mask(), at[AGE] == 0)
                if dice is not None:
                    self._roll(dice, key, future, at[EPISODE], at[AGE] + 1)
                observation, reward, terminated, truncated, info = _checked_result(env.step(action))
                numbers = self._numbers(info) if names else ()
                kernel.enter(futures, at, row, reward, numbers, clipped, terminated, terminated or truncated)
            totals[future % len(totals)] += row

    def _restart(self, key: int, at: list[int]) -> Any:
        """Some environments and rules draw from the global generators, so those are seeded too."""
        seeds = np.random.SeedSequence([key, at[FUTURE], at[EPISODE]]).generate_state(3).tolist()
        if at[STEP] == 0:
            np.random.seed(seeds[1])
            random.seed(seeds[2])
        if self.stage is not None:
            self._roll(self.stage.group.dice, key, at[FUTURE], at[EPISODE], 0)
        result = self.env.reset(seed=None if self.stage else seeds[0])
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Misfit(f"{result!r:.80} from reset", "Return the observation and an info dict.")
        return result[0]

    def _numbers(self, info: Any) -> list[float]:
        needed = dict(zip(self.goal.names, self.goal.read(info), strict=True))
        values = (needed[name] if name in needed else info.get(name) for name in self.names)
        return [float(value) if isinstance(value, float | int | np.number | np.bool_) else math.nan for value in values]


@contextmanager
def own_global_generators() -> Iterator[None]:
    before = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(before[0])
        random.setstate(before[1])
