"""What a teacher did, as transitions in the order in which they happened."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.checks import GivenAction, Misfit
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, batch_size, bounds, choices, map_batch, take
from sb3_tdac.fixed.policy import BoundPolicy, FixedPolicy
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.sb3.boundary import Boundary

CHUNK = 256  # steps that are joined at a time, and counted on the progress bar


def watch(teacher: Any, env: VecEnv, n_steps: int, rng: np.random.Generator, advance: Callable[[int], Any]) -> Steps:
    """Reset ``env``, and let the teacher run it."""
    choose, boundary = _as_chooser(teacher, env, rng), Boundary(env)
    boundary.reset()
    chunks = []
    while boundary.n_steps < n_steps:
        parts = []
        for _ in range(min(CHUNK, -((boundary.n_steps - n_steps) // env.num_envs))):
            try:
                actions = choose(boundary.observations, boundary.masks())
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


def read(log: Transitions, observation_space: spaces.Space, action_space: spaces.Space) -> Steps:
    steps = history_of(log, observation_space, action_space).steps
    return steps._replace(actions=steps.actions.astype(action_space.dtype))


def _cut_at_starts(steps: Steps) -> Steps:
    """A row that the next one does not follow on from ends as a time limit does."""
    is_last = np.append(steps.starts[1:] | (np.diff(steps.streams) != 0), True)
    return steps._replace(endings=np.where(is_last & (steps.endings == CONTINUED), TRUNCATED, steps.endings))


def _as_chooser(teacher: Any, env: VecEnv, rng: np.random.Generator) -> Callable[[Batch, Any], np.ndarray]:
    space = env.action_space
    if isinstance(teacher, BaseAlgorithm | FixedPolicy):
        fixed = teacher if isinstance(teacher, FixedPolicy) else FixedPolicy(teacher, deterministic=True)
        policy = BoundPolicy(fixed, env.observation_space, space, None)
        return lambda observations, masks: policy.act(observations, rng, masks)
    if not (callable(teacher) or hasattr(teacher, "predict")):
        raise TypeError(
            f"The teacher is a {type(teacher).__name__}, which chooses no actions. Pass a function from one "
            "observation to one action, a trained model, or Transitions."
        )
    function = (lambda one: teacher.predict(one, deterministic=True)[0]) if hasattr(teacher, "predict") else teacher
    check, (low, high) = GivenAction(space), (side.reshape(space.shape or ()) for side in bounds(space))

    def choose(observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        own = map_batch(np.array, observations)  # A controller may change its argument.
        actions = np.array([check(function(take(own, row))) for row in range(batch_size(own))])
        if masks is not None:
            _check_allowed(actions, masks, space)
        return actions.clip(low, high).astype(space.dtype)

    return choose


def _check_allowed(actions: np.ndarray, masks: np.ndarray, space: spaces.Space) -> None:
    sizes, starts = choices(space)
    places = actions.reshape(len(masks), -1) - starts + np.cumsum(sizes) - sizes
    if not (allowed := np.take_along_axis(masks, places, 1).all(1)).all():
        raise Misfit(f"the action {actions[~allowed][0]}, which the mask forbids", "Make it choose an allowed one.")
