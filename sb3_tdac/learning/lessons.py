"""What a teacher did, as transitions in the order in which they happened."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_tdac.core.checks import Misfit
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.players import as_player
from sb3_tdac.policies.rules import BadAction
from sb3_tdac.sb3.boundary import Boundary

CHUNK = 256  # steps that are joined at a time, and counted on the progress bar


def watch(
    teacher: Any, env: VecEnv, goal: Goal, n_steps: int, rng: np.random.Generator, advance: Callable[[int], Any]
) -> Steps:
    """Reset ``env``, and let the teacher run it."""
    player = as_player(teacher, env)
    player.seed(rng)
    boundary = Boundary(env, goal=goal)
    boundary.reset()
    chunks = []
    while boundary.n_steps < n_steps:
        parts = []
        for _ in range(min(CHUNK, -((boundary.n_steps - n_steps) // env.num_envs))):
            try:
                actions = player.act(boundary.observations, boundary.masks(), boundary.starts)
            except BadAction as misfit:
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
    for row in range(len(steps.rewards) if goal.names else 0):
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
