"""One run: a learner is trained on a task and scored. It uses only public names, so it runs on older releases too."""

import contextlib
import copy
import io
import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_tdac
from scripts.scoreboard.anchors import evaluate
from scripts.scoreboard.results import Row
from scripts.tasks.catalog import TASKS, Task
from scripts.tasks.scoring import mask_source

OURS, PEERS = ("stac", "tdac"), ("ppo", "sac", "dqn")
LEARNERS = (*OURS, *PEERS, "search")
WINDOW = 2000  # steps over which a pupil's cost is set beside its teacher's


def objection(task: Task, learner: str) -> str | None:
    """Why this learner cannot run this task."""
    if learner in OURS and not hasattr(sb3_tdac, learner.upper()):
        return "this release does not have it"
    if learner not in OURS and task.lesson:
        return "it cannot imitate"
    try:
        env = task.make()
    except ImportError as error:
        return f"a package is missing ({error}). docs/benchmarks.md says what to install"
    if learner in PEERS and (task.limit[0] or task.per not in ("step", "episode")):
        return "it has no such objective"
    kind = {"sac": spaces.Box, "dqn": spaces.Discrete}.get(learner)
    if kind and (not isinstance(env.action_space, kind) or mask_source(env)):
        return "it does not take these actions"
    return None


class Peer:
    """SB3's learner at its defaults. PPO gets ``VecNormalize``, and whole numbers are rounded from floats."""

    def __init__(self, learner: str, task: Task, n_envs: int, seed: int, **arguments: Any) -> None:
        self.space = task.make().action_space
        self.rounds = isinstance(self.space, spaces.Box) and np.issubdtype(self.space.dtype, np.integer)
        env = make_vec_env(lambda: self._with_float_actions(task.make()), n_envs, seed)
        kind = getattr(stable_baselines3, learner.upper())
        if learner == "ppo":
            env = VecNormalize(env, norm_obs=isinstance(env.observation_space, spaces.Box))
            if env.has_attr("action_masks"):
                kind = MaskablePPO
        self.model = kind("MlpPolicy", env, seed=seed, device="cpu", **arguments)
        self.learn = self.model.learn

    def predict(self, observations: np.ndarray, **options: Any) -> tuple:
        if statistics := self.model.get_vec_normalize_env():
            observations = statistics.normalize_obs(observations)
        actions, state = self.model.predict(observations, **options)
        return self._rounded(actions) if self.rounds else actions, state

    def _with_float_actions(self, env: gym.Env) -> gym.Env:
        if not self.rounds:
            return env
        return gym.wrappers.TransformAction(env, self._rounded, spaces.Box(-1, 1, self.space.shape))

    def _rounded(self, units: np.ndarray) -> np.ndarray:
        low, high = self.space.low, self.space.high
        return np.rint(low + (high - low) * (units + 1) / 2).astype(self.space.dtype)


class Live(gym.Wrapper):
    """Records what learning costs once the lesson is over. With ``has_twin`` it keeps a copy for the teacher to run."""

    def __init__(self, env: gym.Env, has_twin: bool) -> None:
        super().__init__(env)
        self.has_twin = has_twin
        self.is_recording = False
        self.rewards: list[float] = []
        self.n_terminations = 0

    def reset(self, **arguments: Any) -> tuple:
        self.seen, info = self.env.reset(**arguments)
        return self.seen, info

    def step(self, action: Any) -> tuple:
        if self.is_recording and self.has_twin and not self.rewards:
            self.twin = copy.deepcopy((self.env, self.seen))
        self.seen, reward, terminated, truncated, info = self.env.step(action)
        if self.is_recording:
            self.rewards.append(reward)
            self.n_terminations += bool(terminated)
        return self.seen, reward, terminated, truncated, info

    def summary(self, teacher: Callable) -> dict[str, float]:
        """``worst_window`` is the highest ratio of the pupil's cost to the teacher's, on the same disturbances."""
        found: dict[str, float] = {"terminations_while_learning": self.n_terminations}
        n_steps = len(self.rewards) // WINDOW * WINDOW
        if self.has_twin and n_steps:
            (env, seen), theirs = self.twin, np.zeros(n_steps)
            for step in range(n_steps):
                seen, theirs[step], terminated, truncated, _ = env.step(teacher(seen))
                if terminated or truncated:
                    seen = env.reset()[0]
            pupil, taught = np.reshape([self.rewards[:n_steps], theirs], (2, -1, WINDOW)).sum(2)
            found["worst_window"] = float((pupil / taught).max())
        return found


def _build(row: Row, make: Callable[[], gym.Env], seed: int) -> Any:
    task = TASKS[row.task]
    if row.learner in PEERS:
        return Peer(row.learner, task, row.n_envs, seed, **row.arguments)
    env = make() if row.n_envs == 1 else make_vec_env(make, row.n_envs)
    # The environments of a vector take the seeds that follow the learner's.
    arguments = task.arguments | row.arguments | {"seed": seed * row.n_envs}
    return getattr(sb3_tdac, row.learner.upper())("MlpPolicy", env, **arguments)


@cache
def _compile(row: Row) -> None:
    with warnings.catch_warnings(action="ignore"):
        _build(row, TASKS[row.task].make, 0).learn(2)


def _checkpoints(n_steps: int) -> Iterator[int]:
    """From 512 steps, eight to each doubling."""
    step = 512
    while step < n_steps:
        yield step
        step += 2 ** (step.bit_length() - 4)
    yield n_steps


def _train(row: Row, seed: int) -> dict[str, Any]:
    task, lives = TASKS[row.task], []

    def make_live() -> gym.Env:
        lives.append(Live(task.make(), has_twin=task.per == "step"))
        return lives[-1]

    if row.learner in OURS:
        _compile(row)
    model = _build(row, make_live if task.lesson else task.make, seed)
    if task.lesson:
        model.imitate(task.rules[0], task.lesson)
        lives[0].is_recording = True
    seconds, n_steps = 0.0, 0
    for checkpoint in _checkpoints(row.budget) if row.to_target else [row.budget]:
        began = time.process_time()
        model.learn(checkpoint - n_steps, reset_num_timesteps=False)
        seconds += time.process_time() - began
        n_steps = checkpoint
        outcome = evaluate(task, model)
        if row.to_target and outcome.value >= task.target:
            break
    found = outcome._asdict() | {"seconds": seconds}
    if row.to_target:
        found["steps"] = n_steps
    if task.lesson:
        found |= lives[0].summary(task.rules[0])
    return found


def _search(row: Row, seed: int) -> dict[str, Any]:
    task = TASKS[row.task]
    goal = {"per": task.per, "limits": task.arguments.get("limits")}
    find = partial(sb3_tdac.find_policy, baseline=task.rules[0] if task.rules else None, progress_bar=False, **goal)
    began = time.perf_counter()
    found = find(task.make, seconds=row.budget, seed=seed, **row.arguments)
    facts = {"seconds": time.perf_counter() - began, "steps": found.n_steps, "verdict": found.result.verdict}
    return evaluate(task, found.model)._asdict() | facts


def run(row: Row, seed: int) -> dict[str, Any]:
    """What the results file keeps of one run. ``value`` is ``None`` if the learner diverged or the state ran away."""
    with warnings.catch_warnings(record=True, action="always") as caught, contextlib.redirect_stdout(io.StringIO()):
        try:
            found = _search(row, seed) if row.learner == "search" else _train(row, seed)
        except sb3_tdac.DivergenceError:
            found = {"value": -math.inf, "diverged": True}
    found["warnings"] = sorted({one.message.kind for one in caught if hasattr(one.message, "kind")})
    if TASKS[row.task].family != "glucose":
        found.pop("terminations", None)  # Elsewhere an ending is no disaster.
    value = found.pop("value")
    kept = {key: float(f"{item:.4g}") if isinstance(item, float) else item for key, item in found.items() if item}
    return {"value": float(f"{value:.9g}") if math.isfinite(value) else None, **kept}
