"""The one way to run a policy outside learning: on one environment, compiled if it can be, or on a vector of them."""

import ctypes
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_tdac.core.actions.heads import make_head
from sb3_tdac.core.checks import LARGEST_SINGLE, MaskCheck, Misfit, ObservationCheck, check_reward
from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import TERMINATED
from sb3_tdac.evaluation import choosers
from sb3_tdac.evaluation.scores import MOST_ROWS, Score
from sb3_tdac.kernels import scenarios as kernel
from sb3_tdac.kernels.scenarios import AGE, EPISODE, FAILURES, NUMBERS, SCENARIO, STEP, TAKEN, Scenarios, Stage
from sb3_tdac.policies.players import Constant, Player, RulePlayer, as_player
from sb3_tdac.policies.rules import GENERATORS, BadAction
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.compiled_loop import NO_LIMIT, Wrapping, loop_obstacle
from sb3_tdac.sb3.vec_env import LeanVecEnv, _checked_result, frozen_statistics
from tdac_envs.compiler.jit import CompileError
from tdac_envs.compiler.pointers import pin
from tdac_envs.compiler.refusals import NotCompilable
from tdac_envs.vectors import as_element

STRETCH = 20_000  # steps; machine code does not see Ctrl-C
MOST_SHOWN = 6  # numbers of a Python environment's info, besides those that the goal names
REHEARSAL = Scenarios(0, 4, 100, is_endless=True)  # in which a compiled rule must earn what it does in Python
MOST_FAILURES, FAILURE_SPAN = 4, 500  # A simulator that fails more often within so many steps is taken to be broken.
_COMPARED = [kernel.REWARD, kernel.EPISODES, kernel.CHECKSUM]
_STARTS = np.array([False]), np.array([True])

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


class OutOfBudget(Exception):
    """The work was not finished within its budget."""


class Budget:
    """
    What some work may use up: seconds on the wall or steps of the simulator, whichever end first.

    :param failures: If it is a list, rare failures of the simulator are forgiven, and it gets a description of each.
    :param whole: A budget that this one is a part of.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        n_steps: float = math.inf,
        failures: list[str] | None = None,
        whole: "Budget | None" = None,
    ) -> None:
        self.seconds = seconds
        self.n_steps = n_steps
        self.failures = failures
        self.n_spent = 0
        self.end = time.perf_counter() + seconds
        self._whole = whole
        self._failed_at: list[int] = []

    @property
    def is_timed(self) -> bool:
        return self.seconds < math.inf

    @property
    def seconds_left(self) -> float:
        return self.end - time.perf_counter()

    @property
    def steps_left(self) -> float:
        return self.n_steps - self.n_spent

    @property
    def share_left(self) -> float:
        shares = (self.seconds_left, self.seconds), (self.steps_left, self.n_steps)
        return min(max(left, 0) / whole if 0 < whole < math.inf else float(whole > 0) for left, whole in shares)

    def steps_at(self, pace: float) -> float:
        """The steps that it buys, at so many seconds each."""
        return min(self.n_steps, self.seconds / pace) if pace else self.n_steps

    def part(self, share: float, least_seconds: float = 0) -> "Budget":
        """It begins now, and has no more than is left."""
        if share <= 0:
            return Budget(0, 0, self.failures, self)
        seconds = max(min(share * self.seconds, self.seconds_left), least_seconds)
        return Budget(seconds, min(share * self.n_steps, self.steps_left), self.failures, self)

    def spend(self, n_steps: int) -> None:
        self.n_spent += n_steps
        if self._whole:
            self._whole.spend(n_steps)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For compiling, which takes its time only once."""
        left = self.seconds_left
        self.end = math.inf
        yield
        self.end = time.perf_counter() + left

    def forgive(self, error: Exception) -> None:
        """Count a failure as a step, or raise it if the simulator seems to be broken."""
        self.spend(1)
        self._failed_at = [step for step in self._failed_at if step > self.n_spent - FAILURE_SPAN] + [self.n_spent]
        if self.failures is None or len(self._failed_at) > MOST_FAILURES:
            raise error
        self.failures.append(named(error))

    def times(self, factor: float) -> str:
        """The whole budget that would make this one so much larger, in words."""
        if self._whole:
            return self._whole.times(factor)
        amounts = (self.seconds, "seconds"), (self.n_steps, "steps")
        return " and ".join(f"{math.ceil(factor * size):,} {unit}" for size, unit in amounts if size < math.inf)


def named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


class Runner(ABC):
    """
    :ivar names: Of the numbers in ``info`` that the totals hold.
    :ivar time_limit: The most steps in an episode, as far as the wrappers show.
    """

    goal: Goal
    vector: VecEnv
    names: tuple[str, ...]
    time_limit = NO_LIMIT
    budget: Budget

    @property
    def has_time_limit(self) -> bool:
        return self.time_limit < NO_LIMIT

    @contextmanager
    def within(self, budget: Budget) -> Iterator[None]:
        """Runs on one environment spend it, and raise ``OutOfBudget`` when it has run out."""
        usual, self.budget = self.budget, budget
        try:
            yield
        finally:
            self.budget = usual

    def player(self, policy: Any, deterministic: bool = True, holds_to_masks: bool = True) -> Player:
        return as_player(policy, self.vector, deterministic, holds_to_masks)

    def run(self, player: Player, scenarios: Scenarios) -> Score:
        """Its totals have a row for each scenario or, if there are many, for each group of them."""
        totals = np.zeros((min(scenarios.number, MOST_ROWS), NUMBERS + len(self.names)))
        n_scenarios = self._fill(totals, player, scenarios)
        return Score(totals[:n_scenarios], self.names, self.goal)

    @abstractmethod
    def _fill(self, totals: np.ndarray, player: Player, scenarios: Scenarios) -> int:
        """Add the scenarios to the rows in turn, and return how many were run."""

    def _numbers(self, info: Any) -> list[float]:
        """A number that is missing at some step has no mean, and is then not shown."""
        needed = dict(zip(self.goal.names, self.goal.read(info), strict=True))
        values = (needed.get(name, info.get(name)) for name in self.names)
        return [float(value) if isinstance(value, float | int | np.number | np.bool_) else math.nan for value in values]


def runner_for(vector: VecEnv, goal: Goal) -> Runner:
    if isinstance(vector, DummyVecEnv) and type(vector) in (DummyVecEnv, LeanVecEnv) and vector.num_envs == 1:
        return EnvRunner(vector.envs[0], goal, shown=())
    return VectorRunner(vector, goal)


class EnvRunner(Runner):
    """
    Each episode has its own seed, and in a ``CompiledEnv`` each step, so all policies meet the same random numbers.

    :param shown: The numbers of a Python environment's ``info`` to add up; by default the first that a step shows.
    :ivar draws: Whether the environment has been seen to draw a random number in a reset, and in a step.
    :ivar head: ``ActionHead.components`` of the action space.
    :ivar stage: What the compiled loop works on, if it can run this environment.
    :ivar trace: If it is a list, it gets the observations, actions, reward and episode of each step in Python.
    """

    trace: list[tuple] | None = None

    def __init__(self, env: gym.Env, goal: Goal, shown: Sequence[str] | None = None) -> None:
        self.env = env
        self.goal = goal
        self.budget = Budget()
        self.vector = LeanVecEnv(env)
        self.head = make_head(env.action_space, 1.0, False, math.inf).components(env.action_space)
        self._check = ObservationCheck(env.observation_space)
        self._check_masks = MaskCheck(env.action_space)
        self.has_masks = self._check_masks.size > 0 and env.has_wrapper_attr("action_masks")
        self._read_masks: Any = env.get_wrapper_attr("action_masks") if self.has_masks else None
        wrapping = Wrapping(env)
        self.time_limit = wrapping.clock()[1]
        self._core = wrapping.core
        self.stage: Any = None
        self.draws = np.zeros(2, bool)
        with own_global_generators():
            if not loop_obstacle(self.vector):
                self._reset(seed=0)
                shown = ()
            elif shown is None and not getattr(self._core, "_info_names", ()):
                shown = self._names_in_one_step()
        self.names = tuple(dict.fromkeys((*getattr(self._core, "_info_names", ()), *(shown or ()), *goal.names)))
        if not loop_obstacle(self.vector, goal.names):
            with suppress(CompileError):
                self.stage = self._build_stage()

    def player(self, policy: Any, deterministic: bool = True, holds_to_masks: bool = True) -> Player:
        """It also serves other runners on the same kind of environment."""
        if isinstance(policy, Player):
            return policy
        player = super().player(policy, deterministic, holds_to_masks)
        if self.stage is None:
            return player
        with suppress(NotCompilable, CompileError):
            chooser = choosers.of_player(player, self.stage, self.env)
            if not isinstance(player, RulePlayer) or self._agrees(player, chooser):
                player.chooser = chooser
        return player

    def _agrees(self, player: Player, chooser: kernel.Chooser) -> bool:
        """Compiled code computes in float64, where a comparison with a float32 observation can turn out otherwise."""
        in_python = self.run(player, REHEARSAL).totals[:, _COMPARED]
        player.chooser = chooser
        try:
            return np.allclose(self.run(player, REHEARSAL).totals[:, _COMPARED], in_python, rtol=1e-4)
        except ValueError:
            return False
        finally:
            player.chooser = None

    def _names_in_one_step(self) -> list[str]:
        try:
            self._reset(seed=0)
            self.budget.spend(1)
            middle = self.player(Constant((self.head["low"] + self.head["high"]) // 2))
            info = _checked_result(self.env.step(middle.act(None, self._masks(), _STARTS[True])[0]))[4]
        except Misfit:  # The first run will say so.
            return []
        return [name for name in info if isinstance(name, str) and isinstance(info[name], Real | np.bool_)][:MOST_SHOWN]

    def _build_stage(self) -> Any:
        bits = np.random.SFC64(0)
        state = np.ctypeslib.as_array((ctypes.c_uint64 * 5).from_address(bits.ctypes.state_address))
        assert state[:4].tolist() == bits.state["state"]["state"].tolist()
        self._generator = self._core.np_random = np.random.Generator(bits)
        state[3] = 1  # The counter, by which draws are noticed.
        encoder = Encoder(self.env.observation_space, False)
        floors = [0 if name == self.goal.duration else -LARGEST_SINGLE for name in self.names]
        sizes = self._check_masks.sizes if self.has_masks else np.zeros(0, np.int64)
        with self._core._simulation() as simulator:
            stage = Stage(
                simulator=simulator,
                generator_state=state,
                draws=self.draws,
                columns=encoder.columns(),
                mask_sizes=sizes,
                head=self.head,
                floors=np.where([name in self.goal.names for name in self.names], floors, np.nan),
                encoded=np.zeros(encoder.size),
                mask=np.zeros(sizes.sum(), bool),
                action=np.zeros(len(self.head)),
                position=np.zeros(5, np.int64),
            )
            pinned = pin(stage)
        self._reseed = kernel.reseed.entry_point(pinned, 0, 0, 0, 0)
        idle = choosers.of_constant(self.head["low"], pinned)
        self._run = kernel.run.entry_point(pinned, idle, REHEARSAL, 0, np.zeros((1, 1)), 0)
        return pinned

    def _fill(self, totals: np.ndarray, player: Player, scenarios: Scenarios) -> int:
        is_compiled = player.chooser is not None and self.stage is not None
        at = self.stage.group.position if is_compiled else []
        at[:] = [0] * 5
        player.envs = self.vector.envs  # type: ignore[attr-defined]
        go_on = self._run_stretch if is_compiled else self._run_episode
        try:
            with nullcontext() if is_compiled else own_global_generators():
                while at[STEP] > 0 or not kernel.is_finished(scenarios, at):
                    self._forgiving(go_on, totals, player, scenarios, at)
        except BadAction:
            raise
        except Misfit as misfit:
            raise ValueError(
                f"At step {at[AGE] + 1} of an episode the environment returned {misfit.fact}, so nothing was scored. "
                f"{misfit.fix}"
            ) from None
        return at[SCENARIO]

    def _forgiving(self, go_on: Callable, totals: np.ndarray, player: Player, scenarios: Scenarios, at: Any) -> None:
        """A failure that the budget forgives ends its episode, as a time limit would."""
        n_taken = at[TAKEN]
        try:
            try:
                go_on(totals, player, scenarios, at)
            finally:
                self.budget.spend(int(at[TAKEN] - n_taken))
        except (BadAction, OutOfBudget):
            raise
        except Exception as error:  # The user's code may raise anything.
            self.budget.forgive(error)
            row = totals[at[SCENARIO] % len(totals)]
            row[FAILURES] += 1
            kernel.enter(scenarios, at, row, 0.0, (), 0, False, True)

    def _run_stretch(self, totals: np.ndarray, player: Player, scenarios: Scenarios, at: Any) -> None:
        n_steps = int(min(STRETCH, self.budget.steps_left))
        if n_steps < 1 or self.budget.seconds_left < 0:
            raise OutOfBudget
        with self._core._simulation():
            outcome = self._run(self.stage, player.chooser, scenarios, self.time_limit, totals, n_steps)
            if outcome not in (kernel.PAUSED, kernel.FINISHED):
                self._explain(player, outcome)

    def _explain(self, player: Player, outcome: int) -> None:
        """Put the faulty value through the checks of the loop in Python, so that both give one message."""
        stage = self.stage.group
        simulator = stage.simulator.group
        with np.errstate(over="ignore"):
            observations = self._check.one(as_element(simulator.observation, self.env.observation_space))
        if outcome == kernel.BAD_RESULT:
            check_reward(stage.encoded[0])
            self.goal.read(dict(zip(self.names, simulator.info.tolist(), strict=True)))
            raise Misfit(f"the observation {simulator.observation}", "Keep it inside observation_space.")
        player.act(observations, self._check_masks(simulator.mask, 1) if self.has_masks else None, _STARTS[True])
        raise BadAction(f"{stage.action}, which cannot be taken", "Keep it in range.", observations)

    def _run_episode(self, totals: np.ndarray, player: Player, scenarios: Scenarios, at: list[int]) -> None:
        """It ends with its scenario at the latest."""
        place = at[SCENARIO] % len(totals)
        row = totals[place].tolist()
        end = self.budget.end
        last_step = at[TAKEN] + self.budget.steps_left - 1
        observation = self._restart(player, scenarios.key, at)
        is_watched = self.stage is None and not self.draws[1]
        before = self._generator_states() if is_watched else None
        try:
            while at[TAKEN] <= last_step and time.perf_counter() < end:
                seen = self._check.one(observation)
                actions = player.act(seen, self._masks(), _STARTS[at[AGE] == 0])
                if self.stage:
                    self._reseed(self.stage, scenarios.key, at[SCENARIO], at[EPISODE], at[AGE] + 1)
                observation, reward, terminated, truncated, info = _checked_result(self.env.step(actions[0]))
                numbers = self._numbers(info) if self.names else ()
                if self.trace is not None:
                    self.trace.append((seen, actions, reward, at[EPISODE]))
                kernel.enter(scenarios, at, row, reward, numbers, player.n_clipped, terminated, terminated or truncated)
                if at[AGE] == 0:
                    self.draws[1] |= is_watched and self._generator_states() != before
                    return
        finally:
            totals[place] = row
        raise OutOfBudget

    def _restart(self, player: Player, key: int, at: list[int]) -> Any:
        """Some environments and rules draw from the global generators, so those are seeded too."""
        seeds = np.random.SeedSequence([key, at[SCENARIO], at[EPISODE]]).generate_state(4).tolist()
        if at[STEP] == 0:
            np.random.seed(seeds[1])
            random.seed(seeds[2])
            player.seed(seeds[3])
        if self.stage:
            self._reseed(self.stage, key, at[SCENARIO], at[EPISODE], 0)
            return self._reset(None)
        if self.draws.any():
            return self._reset(seeds[0])
        undrawn = [_state_of(np.random), _state_of(random), _state_of(np.random.default_rng(seeds[0]))]
        observation = self._reset(seeds[0])
        if self._core.np_random_seed != seeds[0]:  # It ignores the seed, so only the global generators can tell.
            undrawn.pop()
        self.draws[0] = self._generator_states()[: len(undrawn)] != undrawn
        return observation

    def _generator_states(self) -> list[Any]:
        """Of the global generators, Gymnasium's, and any other that the environment holds."""
        own = [value for value in vars(self._core).values() if isinstance(value, GENERATORS)]
        return list(map(_state_of, [np.random, random, self._core.np_random, *own]))

    def _reset(self, seed: int | None) -> Any:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Misfit(f"{result!r:.80} from reset", "Return the observation and an info dict.")
        return result[0]

    def _masks(self) -> np.ndarray | None:
        return self._check_masks([self._read_masks()], 1) if self.has_masks else None


class VectorRunner(Runner):
    """Each environment runs one scenario from a seeded reset, and all wait for the last. Rewards are raw."""

    def __init__(self, vector: VecEnv, goal: Goal) -> None:
        self.vector = vector
        self.goal = goal
        self.budget = Budget()
        self._boundary = Boundary(vector, goal=goal)
        self._normalizer = unwrap_vec_normalize(vector)
        self.names = tuple(dict.fromkeys((*self._boundary.own_names, *goal.names)))

    def run_on(self, player: Player, n_steps: int, n_parts: int, seed: int | None) -> Score:
        """One run of ``n_steps`` in all, across the ends of episodes, with a row of totals for each stretch of time."""
        length = -(-n_steps // self.vector.num_envs)
        totals = np.zeros((min(n_parts, length), NUMBERS + len(self.names)))
        with frozen_statistics(self.vector):
            self._reset(player, seed)
            for row, part_length in zip(
                totals, np.diff(np.arange(len(totals) + 1) * length // len(totals)), strict=True
            ):
                row += self._play(player, Scenarios(0, 1, part_length, True), self.vector.num_envs).sum(0)
        return Score(totals, self.names, self.goal)

    def _fill(self, totals: np.ndarray, player: Player, scenarios: Scenarios) -> int:
        n_done = 0
        with frozen_statistics(self.vector):
            while not kernel.is_finished(scenarios, [n_done, 0, 0, 0, totals[:, kernel.STEPS].sum()]):
                self._reset(player, (scenarios.key + n_done) % 2**32)
                for row in self._play(player, scenarios, min(self.vector.num_envs, scenarios.number - n_done)):
                    totals[n_done % len(totals)] += row
                    n_done += 1
        return n_done

    def _reset(self, player: Player, seed: int | None) -> None:
        if seed is not None:
            self.vector.seed(seed)
            player.seed([seed, 1])  # With the environment's own seed, it would repeat that one's draws.
        self._boundary.reset()

    def _play(self, player: Player, scenarios: Scenarios, n_counted: int) -> np.ndarray:
        """The totals of one scenario in each of the first environments."""
        boundary = self._boundary
        positions = [[0] * 5 for _ in range(n_counted)]
        rows = [[0.0] * (NUMBERS + len(self.names)) for _ in positions]
        while live := [index for index, at in enumerate(positions) if at[SCENARIO] == 0]:
            steps = boundary.step(player.act(boundary.observations, boundary.masks(), boundary.starts))
            rewards = (self._normalizer.get_original_reward() if self._normalizer else steps.rewards).tolist()
            endings = steps.endings.tolist()
            for i in live:
                numbers = self._numbers(boundary.infos[i]) if self.names else ()
                terminated = endings[i] == TERMINATED
                kernel.enter(scenarios, positions[i], rows[i], rewards[i], numbers, 0, terminated, endings[i] > 0)
        return np.array(rows)


def _state_of(generator: Any) -> Any:
    """Something that a draw changes. The modules ``random`` and ``numpy.random`` stand for their global generators."""
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    _, key, *position = generator.get_state()
    return key.tobytes(), position


@contextmanager
def own_global_generators() -> Iterator[None]:
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
