"""The environment of a comparison, and the one way in which every policy is scored on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_tdac.comparison.fingerprint import environment_digests
from sb3_tdac.core.errors import check_choice, check_count, warn
from sb3_tdac.core.goal import AUTO, EPISODE, STEP, Goal
from sb3_tdac.evaluation.runners import EnvRunner, VectorRunner
from sb3_tdac.evaluation.runners import make as make_one
from sb3_tdac.kernels.scenarios import CUT, Scenarios
from sb3_tdac.policies.players import RandomPlayer
from sb3_tdac.sb3.compiled_loop import NO_LIMIT

METRICS = ("auto", "return", "reward_per_step")
LONGEST_EPISODE = 10_000  # steps, where the environment has no time limit of its own
EVALUATION_ENVS = 10
SEED_SPACING = 1000  # a vector of environments takes the seeds that follow its own
EVALUATION_SEED = 2**31


class Measured(NamedTuple):
    """:param numbers: The means of the named numbers, if the goal names any."""

    value: float
    numbers: dict[str, float]


@dataclass(frozen=True)
class Task:
    """
    :param optimum: The best reward per step, if that is the metric and the environment knows it.
    :param masked: Whether the environment has ``action_masks()``.
    :param code: Digests of the user's code behind the environment.
    :param goal: If the user gave one.
    """

    make: Callable[[], gym.Env]
    make_for_evaluation: Callable[[], gym.Env]
    metric: str
    optimum: float | None
    eval_episodes: int
    eval_steps: int
    masked: bool = False
    code: dict[str, str] = field(default_factory=dict)
    goal: Goal | None = None

    def evaluation_env(self) -> VecEnv:
        return DummyVecEnv([self.make_for_evaluation] * min(EVALUATION_ENVS, self.eval_episodes))

    def score(self, model: Any, env: VecEnv, seed: int) -> Measured:
        """Deterministic, allowed actions and raw rewards, on starts that depend only on the run's seed."""
        runner = VectorRunner(env, self.goal or Goal())
        player = runner.player(model, holds_to_masks=False)
        key = EVALUATION_SEED + SEED_SPACING * seed
        if self.metric == "return":
            score = runner.run(player, Scenarios(key, self.eval_episodes, NO_LIMIT, False))
            value = score._replace(goal=Goal(EPISODE)).reward.value
        else:
            score = runner.run_on(player, self.eval_steps, 1, key)
            value = score.reward.value
        return Measured(value, score.numbers() if runner.goal.names else {})


def make_task(
    env: str | Callable[[], gym.Env],
    metric: str,
    eval_episodes: int,
    eval_steps: int,
    per: str | None = None,
    limits: Any = None,
) -> Task:
    check_choice("metric", metric, METRICS)
    goal = _goal(metric, per, limits)
    with make_one(env) as probe:
        code = environment_digests(probe)
        masked = is_masking_supported(probe)
        solver = _solver(probe.unwrapped)
        has_limit = probe.spec is not None and probe.spec.max_episode_steps is not None
        if goal is not None:
            _try_out(probe, goal, 1)  # One step shows a name that ``info`` lacks, before any run has started.
        if goal is not None and per != AUTO:
            metric = _metric(goal.per)
        elif metric == "auto":
            metric = (
                "return"
                if solver is None and (has_limit or _try_out(probe, Goal(), LONGEST_EPISODE))
                else "reward_per_step"
            )
        is_solved = solver is not None and metric == "reward_per_step" and not limits
        optimum = _optimum(solver) if is_solved else None
        # The spec travels to the workers, where the id may not be registered.
        spec: EnvSpec | None = gym.spec(probe.spec.id) if isinstance(env, str) and probe.spec else None
    make: Any = partial(gym.make, spec) if spec else env
    scored = make
    if metric == "return" and not has_limit:
        scored = partial(_limited, make)
    elif metric == "reward_per_step" and spec and solver is not None:
        scored = partial(make, max_episode_steps=-1)
    sizes = check_count("eval_episodes", eval_episodes), check_count("eval_steps", eval_steps)
    return Task(make, scored, metric, optimum, *sizes, masked, code, goal)


def _metric(per: str) -> str:
    return "return" if per == EPISODE else f"reward_per_{per}"


def _goal(metric: str, per: str | None, limits: Any) -> Goal | None:
    if per in (None, AUTO) and limits is None:
        return None
    if per == AUTO:  # The metric then follows the task, and the limits stay per step.
        return Goal.checked(STEP, limits)
    goal = Goal.checked(per if per is not None else EPISODE if metric == "return" else STEP, limits)
    if metric not in ("auto", _metric(goal.per)):
        raise ValueError(f"metric is {metric!r} and per is {per!r}, which are different scores. Leave out metric.")
    return goal


def _try_out(env: gym.Env, goal: Goal, n_steps: int) -> bool:
    """Whether an episode of random actions ends within these steps."""
    runner = EnvRunner(env, goal, shown=())
    return not runner.run(RandomPlayer(env.action_space), Scenarios(0, 1, n_steps, False)).count(CUT)


def _limited(make: Callable[[], gym.Env]) -> gym.Env:
    return gym.wrappers.TimeLimit(make(), LONGEST_EPISODE)


def _solver(env: Any) -> Any:
    """What knows the optimum of a continuing task: its finite MDP, or the environment itself."""
    solver = getattr(env, "mdp", env)
    return solver if hasattr(solver, "optimal_average_reward") and not any(getattr(solver, "terminal", ())) else None


def _optimum(solver: Any) -> float | None:
    try:
        return float(solver.optimal_average_reward())
    except ValueError as error:
        warn(f"The gap to the optimum is left out. {error}", "optimum")
        return None
