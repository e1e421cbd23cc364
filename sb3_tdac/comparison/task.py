"""The environment of a comparison, and the one way in which every policy is scored on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_tdac.core.errors import check_choice, check_count
from sb3_tdac.sb3.scoring import evaluate_average_reward

METRICS = ("auto", "return", "reward_per_step")
LONGEST_EPISODE = 10_000  # steps, where the environment has no time limit of its own
EVALUATION_ENVS = 10
SEED_SPACING = 1000  # a vector of environments takes the seeds that follow its own
EVALUATION_SEED = 2**31


@dataclass(frozen=True)
class Task:
    """:param optimum: The best reward per step, if that is the metric and the environment knows it."""

    make: Callable[[], gym.Env]
    make_for_evaluation: Callable[[], gym.Env]
    metric: str
    optimum: float | None
    eval_episodes: int
    eval_steps: int

    def evaluation_env(self) -> VecEnv:
        return DummyVecEnv([self.make_for_evaluation] * min(EVALUATION_ENVS, self.eval_episodes))

    def score(self, model: Any, env: VecEnv, seed: int, normalizer: VecNormalize | None = None) -> float:
        """Deterministic actions and raw rewards, on starts that depend only on the run's seed."""
        actor, seed = _Normalizing(model, normalizer) if normalizer else model, EVALUATION_SEED + SEED_SPACING * seed
        if self.metric == "reward_per_step":
            return evaluate_average_reward(actor, env, self.eval_steps, seed=seed).mean
        env.seed(seed)
        return float(evaluate_policy(actor, env, self.eval_episodes, warn=False)[0])  # type: ignore[arg-type]


@dataclass
class _Normalizing:
    model: Any
    normalizer: VecNormalize

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        return self.model.predict(self.normalizer.normalize_obs(observation), *args, **kwargs)


def make_task(env: str | Callable[[], gym.Env], metric: str, eval_episodes: int, eval_steps: int) -> Task:
    check_choice("metric", metric, METRICS)
    if not (isinstance(env, str) or callable(env)):
        raise TypeError("Every run needs an environment of its own. Pass an id, or a function that makes one.")
    try:
        probe = gym.make(env) if isinstance(env, str) else env()
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"The environment {env!r} cannot be made: {error}") from error
    if not isinstance(probe, gym.Env):
        raise TypeError(f"The environment factory returned a {type(probe).__name__}. Make it return one gym.Env.")
    with probe:
        optimum = _optimum(probe.unwrapped)
        if metric == "auto":
            metric = "return" if optimum is None and _ends(probe) else "reward_per_step"
        # The spec travels to the workers, where the id may not be registered.
        spec: EnvSpec | None = probe.spec if isinstance(env, str) else None
        has_limit = probe.spec is not None and probe.spec.max_episode_steps is not None
    make: Any = partial(gym.make, spec) if spec else env
    scored = make
    if metric == "return" and not has_limit:
        scored = partial(_limited, make)
    elif metric == "reward_per_step" and spec and optimum is not None:
        scored = partial(make, max_episode_steps=-1)
    sizes = check_count("eval_episodes", eval_episodes), check_count("eval_steps", eval_steps)
    return Task(make, scored, metric, optimum if metric == "reward_per_step" else None, *sizes)


def _limited(make: Callable[[], gym.Env]) -> gym.Env:
    return gym.wrappers.TimeLimit(make(), LONGEST_EPISODE)


def _optimum(env: Any) -> float | None:
    """Of a continuing task: from its finite MDP, or from its own ``optimal_average_reward``."""
    solver = getattr(env, "mdp", env)
    if not hasattr(solver, "optimal_average_reward") or any(getattr(solver, "terminal", ())):
        return None
    return float(solver.optimal_average_reward())


def _ends(env: gym.Env) -> bool:
    if env.spec is not None and env.spec.max_episode_steps is not None:
        return True
    env.reset(seed=0)
    env.action_space.seed(0)
    return any(any(env.step(env.action_space.sample())[2:4]) for _ in range(LONGEST_EPISODE))
