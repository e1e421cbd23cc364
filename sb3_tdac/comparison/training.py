"""One run of a comparison, on a worker."""

import copy
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_tdac.comparison.entries import Entry
from sb3_tdac.comparison.task import SEED_SPACING, Task
from sb3_tdac.core.errors import DivergenceError, RunWarning, check_count, check_flag
from sb3_tdac.sb3.algorithm import Learner
from sb3_tdac.sb3.scoring import Heuristic
from tdac_envs.stdlib import ignoring_warnings, signature


class Recorder(BaseCallback):
    """Keeps ``[steps, seconds, score]`` of training episodes and of evaluations. The clock stops for the latter."""

    sees_episode_ends = True  # With next_due, this lets STAC run without stopping at the other steps.

    def __init__(self, score: Callable[[], float], steps: int, n_evaluations: int) -> None:
        super().__init__()
        self.score = score
        self.episodes: list[list[float]] = []
        self.evaluations: list[list[float]] = []
        self._due = [np.inf, *(steps * point / n_evaluations for point in range(n_evaluations - 1, 0, -1))]
        self._started = time.perf_counter()
        self._n_read = Counter[int]()

    def next_due(self) -> float:
        """The ``num_timesteps`` of the next evaluation."""
        return self._due[-1]

    def _on_training_start(self) -> None:
        self._started = time.perf_counter()
        self.evaluate()

    def _on_step(self) -> bool:
        for score in self._new_returns():
            self.episodes.append([self.num_timesteps, self.seconds(), float(score)])
        if self.num_timesteps >= self.next_due():
            self._due = [due for due in self._due if due > self.num_timesteps]
            self.evaluate()
        return True

    def _new_returns(self) -> list[float]:
        """An algorithm that shows no ``infos``, such as ARS, leaves them in the environments' monitors."""
        if "infos" in self.locals:
            return [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        new: list[float] = []
        for index, returns in enumerate(self.training_env.env_method("get_episode_rewards")):
            new += returns[self._n_read[index] :]
            self._n_read[index] = len(returns)
        return new

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def evaluate(self) -> None:
        seconds = self.seconds()
        score = self.score()
        self.evaluations.append([self.model.num_timesteps, seconds, score])
        self.logger.record("eval/score", score)
        self.logger.dump(self.model.num_timesteps)
        self._started = time.perf_counter() - seconds


def _takes_a_goal(algo: type) -> bool:
    """A user's subclass may only pass its arguments on."""
    return any("limits" in signature(base).parameters for base in algo.__mro__ if issubclass(base, Learner))


@dataclass(frozen=True)
class Training:
    entry: Entry
    task: Task
    steps: int
    n_evaluations: int
    callbacks: Callable[[], list[BaseCallback]] | None

    def __call__(self, seed: int, folder: Path) -> dict[str, Any]:
        with closing(self.task.evaluation_env()) as env:
            if isinstance(self.entry.algo, type):
                data = self._train(env, seed, folder)
            else:
                measured = self.task.score(Heuristic(self.entry.algo, env.action_space), env, seed)
                data = {"evaluations": [[0, 0, measured.value]], "numbers": measured.numbers}
        steps, seconds, score = data["evaluations"][-1]
        if not np.isfinite(score):
            raise DivergenceError(f"The final score is {score}. Lower the learning rate, or check the rewards.")
        return {"episodes": [], "history": {}, **data, "score": score, "steps": steps, "seconds": seconds}

    def _train(self, evaluation_env: VecEnv, seed: int, folder: Path) -> dict[str, Any]:
        if issubclass(self.entry.algo, Learner):  # Loading the kernels is start-up, like importing torch.
            with ignoring_warnings(RunWarning):
                self._build(seed).learn(1).env.close()  # type: ignore[union-attr]
        model = self._build(seed)
        model.set_logger(configure(str(folder / "tensorboard"), ["tensorboard"]))
        normalizer = model.get_vec_normalize_env()
        numbers: dict[str, float] = {}

        def score() -> float:
            measured = self.task.score(model, evaluation_env, seed, normalizer)
            for name, mean in measured.numbers.items():
                numbers[name] = mean
                model.logger.record(f"eval/{name}", mean)
            return measured.value

        recorder = Recorder(score, self.steps, self.n_evaluations)
        callbacks = self.callbacks() if self.callbacks else []
        with closing(model.logger), closing(model.env):  # type: ignore[type-var]
            try:
                model.learn(self.steps, callback=[recorder, *callbacks] if callbacks else recorder)
            except ValueError as error:
                if all(weights.isfinite().all() for weights in model.policy.parameters()):
                    raise
                raise DivergenceError(f"The weights became NaN by step {model.num_timesteps}.") from error
            recorder.evaluate()
            model.save(folder / "model.zip")
            if normalizer is not None:
                normalizer.save(str(folder / "vecnormalize.pkl"))
        history: dict[str, list] = {}
        for callback in callbacks:
            kept = getattr(callback, "history", {})
            history |= {key: [kept["timesteps"], values] for key, values in kept.items() if key != "timesteps"}
        return {
            "evaluations": recorder.evaluations,
            "episodes": recorder.episodes,
            "history": history,
            "numbers": numbers,
        }

    def _build(self, seed: int) -> BaseAlgorithm:
        algo = self.entry.algo
        settings = dict(self.entry.settings)
        if (goal := self.task.goal) is not None and _takes_a_goal(algo):
            settings = {"per": goal.per, "limits": goal.limits or None, **settings}
        n_envs = check_count("n_envs", settings.pop("n_envs", 1))
        normalize = check_flag("normalize", settings.pop("normalize", False))
        if "policy_kwargs" in settings:  # SB3 writes into it.
            settings["policy_kwargs"] = copy.copy(settings["policy_kwargs"])
        env: Any = self.task.make() if n_envs == 1 and not normalize else DummyVecEnv([self._monitored] * n_envs)
        if normalize:
            env = VecNormalize(env, gamma=min(settings.get("gamma", 0.99), 0.999))
        prefix = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
        policy = settings.pop("policy", None) or next(name for name in algo.policy_aliases if name.startswith(prefix))
        return algo(policy, env, seed=SEED_SPACING * seed, **{"device": "cpu", **settings})

    def _monitored(self) -> Monitor:
        return Monitor(self.task.make())
