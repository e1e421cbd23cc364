"""What a search from a log maximises, and how the simulators' episodes are cut to score that."""

from typing import Any, NamedTuple, Self

import numpy as np

from sb3_tdac.core.errors import check_range
from sb3_tdac.core.goal import EPISODE, Goal
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Tape
from tdac_envs import fitted

GAMMA = 0.99  # as in `evaluate_policies`
LONG_RUN = 1000  # steps, of a task that never ends
SHORTEST, LONGEST, ROWS_PER_STEP = 50, 300, 8  # of an episode in training


class Aim(NamedTuple):
    """
    A discount is simulated as a chance of stopping at each step.

    :param goal: As the simulators are scored.
    :param horizon: The steps after which a simulated episode is cut off.
    """

    goal: Goal
    gamma: float | None
    horizon: int
    metric: str

    @classmethod
    def of(cls, tape: Tape, goal: Goal, gamma: float | None) -> Self:
        steps, ends = tape.history.steps, bool(tape.ended.any())
        longest, is_cut = int(np.bincount(steps.starts.cumsum()).max()), ~tape.ended[np.roll(steps.starts, -1)]
        is_timed = tape.has_many_episodes and longest > 1 and bool(is_cut.sum() > 1)
        if gamma is not None and goal != Goal():
            raise ValueError("gamma was given with per or limits, which have no discount. Leave out one or the other.")
        if gamma is not None and check_range("gamma", gamma, 0, 1) == 1 and not ends:
            raise ValueError("gamma is 1 and no episode terminates, so returns are endless. Leave out gamma.")
        if goal.per == EPISODE and not (is_timed or ends):
            raise ValueError("per is 'episode', but the log has too few episodes to show their end. Use per='step'.")
        if tape.ended.all() and goal.per in (Goal().per, EPISODE):
            return cls(Goal(EPISODE, goal.limits), 0.0, 1, "Reward per decision")
        if goal != Goal() or (gamma is None and not ends):
            return cls(goal, None, longest if is_timed else max(LONG_RUN, 4 * longest * ends), f"Reward per {goal.per}")
        gamma = GAMMA if gamma is None else float(gamma)
        horizon = round(10 / (1 - gamma)) if gamma < 1 else max(LONG_RUN, 10 * longest)
        return cls(Goal(EPISODE), gamma, horizon, f"Discounted value (gamma {gamma:g})")

    def switches(self) -> dict[int, float]:
        return {fitted.STOPPING: 0 if self.gamma is None else 1 - self.gamma, fitted.QUIET_REWARD: 1}

    def training_steps(self, simulator: Model) -> int:
        """Where episodes start at any logged row, a simulator of few rows is run for a short time, since it drifts."""
        if simulator.tape.has_many_episodes or self.goal.per == EPISODE:
            return self.horizon
        return max(min(len(simulator.rows) // ROWS_PER_STEP, LONGEST), SHORTEST, 15 * simulator.history)

    def hints(self, simulator: Model) -> list[dict[str, Any]]:
        """A regulator's actions soon have all their effect, and what comes later, such as a new set point, is noise."""
        if self.goal.per == EPISODE or simulator.tape.ended.any():
            return []
        return [{"gamma": round(1 - 1 / (steps + simulator.history * 1.5), 3)} for steps in (4, 20)]
