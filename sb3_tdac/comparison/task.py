"""The environment of a comparison, and the one way in which every policy is scored on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_tdac.comparison.user_code import environment_digests
from sb3_tdac.core.actions.rows import COMPOSITE
from sb3_tdac.core.endings import Idling
from sb3_tdac.core.errors import check_choice, check_count, warn
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.evaluation.players import Uniform
from sb3_tdac.evaluation.vectors import Tally
from sb3_tdac.evaluation.world import World
from sb3_tdac.evaluation.world import make as make_one
from sb3_tdac.kernels.futures import CUT, Futures
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.sb3.scoring import evaluate_average_reward, score, takes_masks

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

    def score(self, model: Any, env: VecEnv, seed: int, normalizer: VecNormalize | None = None) -> Measured:
        """Deterministic, allowed actions and raw rewards, on starts that depend only on the run's seed."""
        masking = env if self.masked and takes_masks(model) else None
        actor = _AsTrained(model, normalizer, masking) if normalizer or masking else model
        seed = EVALUATION_SEED + SEED_SPACING * seed
        if self.goal is not None and self.goal.names:
            tally = Tally(self.goal, -(-self.eval_episodes // env.num_envs))
            score(actor, env, 1 if self.metric == "return" else self.eval_steps, True, Idling(), seed, tally)
            return Measured(tally.score().reward.value, tally.score().numbers())
        if self.metric == "reward_per_step":
            return Measured(evaluate_average_reward(actor, env, self.eval_steps, seed=seed).mean, {})
        env.seed(seed)
        return Measured(float(evaluate_policy(actor, env, self.eval_episodes, warn=False)[0]), {})  # type: ignore[arg-type]


@dataclass
class _AsTrained:
    """Gives a model what it had in training: normalised observations, and the masks of ``masking``."""

    model: Any
    normalizer: VecNormalize | None
    masking: VecEnv | None

    def predict(self, observation: Any, action_masks: np.ndarray | None = None, **options: Any) -> Any:
        if self.masking is not None:
            options["action_masks"] = get_action_masks(self.masking) if action_masks is None else action_masks
        seen = self.normalizer.normalize_obs(observation) if self.normalizer else observation
        return self.model.predict(seen, **options)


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
        code, masked, solver = environment_digests(probe), is_masking_supported(probe), _solver(probe.unwrapped)
        if goal is not None:
            metric = _metric(goal.per)
            _check_goal(probe, goal)
        elif metric == "auto":
            metric = "return" if solver is None and _ends(probe) else "reward_per_step"
        is_solved = solver is not None and metric == "reward_per_step" and not limits
        optimum = _optimum(solver) if is_solved else None
        # The spec travels to the workers, where the id may not be registered.
        spec: EnvSpec | None = probe.spec if isinstance(env, str) else None
        has_limit = probe.spec is not None and probe.spec.max_episode_steps is not None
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
    if per is None and limits is None:
        return None
    goal = Goal.checked(per if per is not None else EPISODE if metric == "return" else STEP, limits)
    if metric not in ("auto", _metric(goal.per)):
        raise ValueError(f"metric is {metric!r} and per is {per!r}, which are different scores. Leave out metric.")
    return goal


def _check_goal(env: gym.Env, goal: Goal) -> None:
    """One step shows a name that ``info`` lacks, before any run has started."""
    world = World(env, goal)
    world.run(Uniform(world), Futures(0, 1, 1, False))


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


def _ends(env: gym.Env) -> bool:
    if env.spec is not None and env.spec.max_episode_steps is not None:
        return True
    if isinstance(env.action_space, COMPOSITE):
        world = World(env, Goal())
        return not world.run(Uniform(world), Futures(0, 1, LONGEST_EPISODE, False))[0, CUT]
    env.reset(seed=0)
    env.action_space.seed(0)
    draw = _allowed_actions(env) if is_masking_supported(env) else env.action_space.sample
    return any(any(env.step(draw())[2:4]) for _ in range(LONGEST_EPISODE))


def _allowed_actions(env: gym.Env) -> Callable[[], Any]:
    uniform, generator = BoundPolicy(None, env.observation_space, env.action_space, None), np.random.default_rng(0)
    return lambda: uniform.act(np.zeros(1), generator, np.reshape(get_action_masks(env), (1, -1)))[0]
