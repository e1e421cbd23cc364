"""What is compared: algorithms and heuristics with their settings, and one run of each on a worker."""

import copy
import os
import pkgutil
import re
import time
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_tdac import stac, tdac, tdc
from sb3_tdac.comparison.task import SEED_SPACING, Task
from sb3_tdac.core.errors import DivergenceError, RunWarning, check_count, check_flag, warn
from sb3_tdac.policies.players import is_fixed, is_model
from sb3_tdac.sb3.algorithm import Learner
from tdac_envs.stdlib import ignoring_warnings, signature

ALGORITHMS = {
    name.lower(): value
    for package in (stable_baselines3, sb3_contrib, stac, tdac, tdc)
    for name, value in vars(package).items()
    if isinstance(value, type) and issubclass(value, BaseAlgorithm) and value is not tdc.PolicyEvaluation
}
_TORCH_NAMES = {
    "activation_fn": torch.nn,
    "output_activation_fn": torch.nn,
    "optimizer_class": torch.optim,
    "dtype": torch,
}
_NUMBER = r"[+-]?(\d[\d_]*\.?\d*|\.\d+|inf)([eE][+-]?\d+)?"
_TUPLES = ("train_freq", "betas", "etas", "step_sizes")  # SB3's, and those of torch's optimisers


@dataclass(frozen=True)
class Entry:
    """:param algo: An algorithm's class, or a policy in any form, which is scored and not trained."""

    name: str
    algo: Any
    settings: dict[str, Any]


def read_settings(path: str | os.PathLike) -> dict[str, Any]:
    try:
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, so it cannot be read as TOML. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}. Write lines like n_steps = 64 under [ppo].") from error
    if not settings:
        raise ValueError(f"{path} holds no settings, so it would change nothing. Fill it in, or leave it out.")
    return settings


def make_entries(algos: Sequence[Any] | Mapping[str, Any] | None, settings: Mapping[str, Any]) -> list[Entry]:
    for name, table in settings.items():
        if not isinstance(table, Mapping):
            raise ValueError(f"The setting {name!r} belongs to no algorithm. Put it under a heading such as [ppo].")
    if algos is None:
        algos = list(settings) or ["stac", "ppo", "a2c"]
    if isinstance(algos, str):
        algos = [algos]
    if isinstance(algos, Mapping):
        named = list(algos.items())
    else:
        named = [(algo if isinstance(algo, str) else getattr(algo, "__name__", "heuristic"), algo) for algo in algos]
    names = [name.casefold() for name, _ in named]
    tables = {name.casefold(): table for name, table in settings.items()}
    if not names or len(set(names)) < len(names) or len(tables) < len(settings):
        raise ValueError(f"The algorithms {[name for name, _ in named]} need names that differ in more than case.")
    for name in settings:
        if name.casefold() not in names:
            warn(f"The settings for {name!r} are not used, since it is not among the algorithms.", "unused_settings")
    return [_entry(name, algo, tables.get(name.casefold(), {})) for name, algo in named]


def _entry(name: str, algo: Any, table: Mapping[str, Any]) -> Entry:
    settings = dict(table)
    if isinstance(algo, Mapping):
        settings |= algo
        algo = name
    algo = settings.pop("algo", algo)
    if isinstance(algo, str):
        algo = _find(algo)
    if not (callable(algo) or is_model(algo) or is_fixed(algo)):
        raise ValueError(f"{name!r} is a {type(algo).__name__}. Give an algorithm's name or class, or a policy.")
    if settings and not isinstance(algo, type):
        raise ValueError(f"{name!r} is a heuristic, so the settings {list(settings)} would be ignored. Remove them.")
    for key in settings.keys() & {"env", "seed", "tensorboard_log"}:
        raise ValueError(f"{name!r} sets {key}, which the comparison chooses for every run. Remove it.")
    return Entry(name, algo, {key: _interpret(key, value) for key, value in settings.items()})


def _find(name: str) -> Any:
    if (known := ALGORITHMS.get(name.lower().replace("-", "").replace("_", ""))) is not None:
        return known
    try:
        if ":" in name:
            return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name!r} cannot be imported ({error}). Write it as module:name.") from error
    raise ValueError(
        f"{name!r} is not a known algorithm. Use one of {', '.join(ALGORITHMS)}, or module:name; "
        'a variant names its algorithm in its settings, as in algo = "ppo".'
    )


def _interpret(key: str, value: Any) -> Any:
    """TOML has lists for tuples, and text for classes and functions: ``"Tanh"``, or ``"lin_0.001"`` for a decay."""
    if key in ("policy_kwargs", "optimizer_kwargs") and isinstance(value, Mapping):
        return {name: _interpret(name, part) for name, part in value.items()}
    if key in _TUPLES and isinstance(value, list):
        return tuple(value)
    if not isinstance(value, str):
        return value
    if module := _TORCH_NAMES.get(key):
        if found := getattr(module, value.rpartition(".")[2], None):
            return found
        raise ValueError(f"{key} is {value!r}, which is not in {module.__name__}. Check its spelling.")
    if re.fullmatch(f"lin_{_NUMBER}", value):
        return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if re.fullmatch(f"true|false|{_NUMBER}", value.strip().lower()):  # "false" would count as true.
        raise ValueError(f"{key} is the text {value!r}, not a number or a switch. Write {key} = {value.lower()}.")
    return value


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
                measured = self.task.score(self.entry.algo, env, seed)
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
        numbers: dict[str, float] = {}

        def score() -> float:
            measured = self.task.score(model, evaluation_env, seed)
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
            if normalizer := model.get_vec_normalize_env():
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
