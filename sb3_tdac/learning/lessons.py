"""What a teacher did, as transitions in the order in which they happened."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import GivenAction, Misfit
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, batch_size, bounds, choices, map_batch, take
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.forgotten import check_needs_no_statistics
from sb3_tdac.policies.policy import BoundPolicy, FixedPolicy
from sb3_tdac.policies.remembering import memory_of
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.scoring import takes_masks

Chooser = Callable[[Batch, np.ndarray | None, np.ndarray], np.ndarray]  # of observations, masks and episodes' starts
CHUNK = 256  # steps that are joined at a time, and counted on the progress bar


def watch(
    teacher: Any, env: VecEnv, goal: Goal, n_steps: int, rng: np.random.Generator, advance: Callable[[int], Any]
) -> Steps:
    """Reset ``env``, and let the teacher run it."""
    choose, boundary = _as_chooser(teacher, env, rng), Boundary(env, goal=goal)
    boundary.reset()
    chunks = []
    while boundary.n_steps < n_steps:
        parts = []
        for _ in range(min(CHUNK, -((boundary.n_steps - n_steps) // env.num_envs))):
            try:
                actions = choose(boundary.observations, boundary.masks(), boundary.starts)
            except Misfit as misfit:
                raise ValueError(
                    f"At step {boundary.n_steps + 1} the teacher returned {misfit.fact}, so nothing was learnt. "
                    f"{misfit.fix}"
                ) from None
            parts.append(boundary.step(actions))
        chunks.append(Steps.join(parts))
        advance(len(parts) * env.num_envs)
    steps = Steps.join(chunks)
    return _cut_at_starts(steps.take(np.argsort(steps.streams, kind="stable")))


def read(log: Transitions, observation_space: spaces.Space, action_space: spaces.Space, goal: Goal) -> Steps:
    steps = history_of(log, observation_space, action_space).steps
    columns = steps.infos or {}
    if missing := [name for name in goal.names if name not in columns]:
        raise ValueError(
            f"The log has no number called {missing[0]!r}, which per or limits names, so nothing was learnt. Give it "
            f"that column, with Transitions(..., infos={{{missing[0]!r}: ...}})."
        )
    for row in range(len(steps.rewards) * bool(goal.names)):
        try:
            goal.read({name: columns[name][row] for name in goal.names})
        except Misfit as misfit:
            raise ValueError(
                f"Step {row + 1} of the log has {misfit.fact}, so nothing was learnt. {misfit.fix}"
            ) from None
    return steps._replace(actions=steps.actions.astype(action_space.dtype))


def check_remembered(steps: Steps, history: int) -> None:
    if history and (share := np.mean(steps.endings == CONTINUED)) < 0.5:
        raise ValueError(
            f"Only {share:.0%} of the log's rows are followed by their next step, so it shows no history, and nothing "
            "was learnt. Give it whole episodes, in the order in which they happened, or use history=0."
        )


def _cut_at_starts(steps: Steps) -> Steps:
    """A row that the next one does not follow on from ends as a time limit does."""
    is_last = np.append(steps.starts[1:] | (np.diff(steps.streams) != 0), True)
    return steps._replace(endings=np.where(is_last & (steps.endings == CONTINUED), TRUNCATED, steps.endings))


def _as_chooser(teacher: Any, env: VecEnv, rng: np.random.Generator) -> Chooser:
    space, layout = env.action_space, ActionRows(env.action_space)
    if memory_of(teacher):
        return _with_state(teacher, env)
    if isinstance(teacher, BaseAlgorithm | FixedPolicy) and not layout.is_composite:
        fixed = teacher if isinstance(teacher, FixedPolicy) else FixedPolicy(teacher, deterministic=True)
        policy = BoundPolicy(fixed, env.observation_space, space, None)
        return lambda observations, masks, _: policy.act(observations, rng, masks)
    if not (callable(teacher) or hasattr(teacher, "predict")):
        raise TypeError(
            f"The teacher is a {type(teacher).__name__}, which chooses no actions. Pass a function from one "
            "observation to one action, a trained model, or Transitions."
        )
    check, (low, high), wants_masks = (
        GivenAction(space),
        bounds(space),
        hasattr(teacher, "predict") and takes_masks(teacher),
    )

    def ask(observation: Any, mask: np.ndarray | None) -> Any:
        if not hasattr(teacher, "predict"):
            return teacher(observation)
        return teacher.predict(observation, deterministic=True, **({"action_masks": mask} if wants_masks else {}))[0]

    def choose(observations: Batch, masks: np.ndarray | None, _: np.ndarray) -> np.ndarray:
        own = map_batch(np.array, observations)  # A controller may change its argument.
        answers = [ask(take(own, row), None if masks is None else masks[row]) for row in range(batch_size(own))]
        rows = layout.rows(list(map(check, answers))).clip(low, high)
        if masks is not None:
            _check_allowed(rows, masks, layout)
        return layout.actions(rows)

    return choose


def _with_state(teacher: Any, env: VecEnv) -> Chooser:
    check_for_correct_spaces(env, teacher.observation_space, teacher.action_space)
    wrapper, state = teacher.get_vec_normalize_env(), None
    if wrapper is None:
        check_needs_no_statistics(teacher)

    def choose(observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        nonlocal state
        seen = wrapper.normalize_obs(observations) if wrapper else observations
        actions, state = teacher.predict(seen, state, starts, deterministic=True, action_masks=masks)
        return actions

    return choose


def _check_allowed(rows: np.ndarray, masks: np.ndarray, layout: ActionRows) -> None:
    pairs = [
        pair for pair in zip(layout.parts, layout.columns(rows), strict=True) if not isinstance(pair[0], spaces.Box)
    ]
    indices = np.hstack([values.reshape(len(rows), -1) - choices(part)[1] for part, values in pairs])
    sizes = np.concatenate([choices(part)[0] for part, _ in pairs])
    if not (allowed := np.take_along_axis(masks, indices + np.cumsum(sizes) - sizes, 1).all(1)).all():
        action = layout.actions(rows[~allowed])[0]
        raise Misfit(f"the action {action}, which the mask forbids", "Make it choose an allowed one.")
