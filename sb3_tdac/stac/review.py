"""What happens between blocks of steps: the pace, the horizon, the average, the limits and the alarms."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_tdac.core.actions.amounts import PRIOR_STD
from sb3_tdac.core.normalization import OBSERVATIONS, REWARDS
from sb3_tdac.core.record import Steps
from sb3_tdac.learning.averaging import Averager
from sb3_tdac.learning.cloning import rehearse
from sb3_tdac.stac import tuning
from sb3_tdac.stac.context import Tally
from sb3_tdac.stac.engine import StacEngine, StacReviews
from sb3_tdac.stac.health import Alarms, Course, score_and_spread
from sb3_tdac.stac.rewards import counts_episodes
from sb3_tdac.stac.tuning import BLOCK, Tuning


class Schedules(NamedTuple):
    """
    The model's settings that a review changes with the run's age.

    :param paces_actor: Whether the actor's rate is automatic, and ``paces_critic`` whether the critic's is.
    :param actor_bound: At a pace of 1. It is infinite for the plain rule.
    :param least_entropy: The same. It is 0 for the plain rule.
    """

    trace_decay: float
    ent_coef: float
    paces_actor: bool
    paces_critic: bool
    actor_bound: float
    least_entropy: float


class Reviewer:
    """It is made anew with each engine. All that it keeps is in ``reviews`` and in the engine's context."""

    schedules: Schedules

    def __init__(self, engine: StacEngine, averager: Averager, constants: Tuning) -> None:
        self.engine, self.averager, self.tuning = engine, averager, constants
        self.reviews: StacReviews = engine.resources.state.reviews
        self._has_limits = len(engine.context.multipliers) > 0

    def review(self) -> None:
        """The pace follows the transitions. The run's health is judged once each environment has had a block."""
        reviews, block = self.reviews, Tally(*self.engine.tally.tolist())
        self.engine.tally[:2] = 0
        is_validating = reviews.validation.length > 0
        if not is_validating:
            reviews.course.age += block.n_updates
            # The average would lag behind a young policy, so it spans a larger share of the run as the pace falls.
            rate = max(self.tuning.averaging * reviews.course.pace(self.tuning), tuning.LEAST_AVERAGING)
            self.averager.average(block.n_updates, rate if self.schedules.actor_bound < math.inf else math.inf)
        if reviews.counts_episodes != counts_episodes(self.engine.context):
            self._change_unit()
        elif block.n_rewards >= BLOCK * self.engine.resources.n_streams and min(block.span, block.elapsed) > 0:
            if not is_validating:
                self._review_learning(block)
            elif self.averager.validate(block.paid, block.span, block.elapsed):
                self.engine.clear_traces()
            self._clear()
        self.instruct()

    def instruct(self) -> None:
        """Tell the engine what the reviews have decided."""
        context, given = self.engine.context, self.schedules
        settings: Any = context.settings  # A record's items are set much faster than its attributes.
        pace = self.reviews.course.pace(self.tuning)
        settings["actor_pace"] = pace if given.paces_actor else 1.0
        settings["critic_pace"] = pace if given.paces_critic else 1.0
        settings["actor_bound"] = pace * given.actor_bound
        settings["ent_coef"] = max(given.ent_coef, pace * pace * given.least_entropy)
        settings["is_validating"] = self.reviews.validation.length > 0
        gamma = settings["horizon_gamma"] = min(settings["gamma"], 1 - 1 / self._horizon())
        settings["trace_decay"] = given.trace_decay * gamma ** settings["action_repeat"]

    def start_from_teacher(self, lessons: Steps, advance: Callable[[float], Any]) -> bool:
        """
        Let the critic learn from a teacher's steps; False if it has diverged. A policy that starts out good then needs
        no search, small steps, and statistics that stay put.
        """
        context, reviews = self.engine.context, self.reviews
        context.multipliers[:] = 0
        reviews.course = Course(tuning.TEACHER_AGE)
        self.instruct()
        context.settings.critic_pace = 1.0
        n_rows = len(lessons.rewards)
        n_updates = min(max(tuning.CRITIC_UPDATES, n_rows), tuning.MOST_PASSES * n_rows)
        per_episode = context.settings.per_episode or (context.settings.per_auto and lessons.terminations.any())
        if not rehearse(self.engine, lessons, n_updates, bool(per_episode), advance):
            return False
        self._clear()
        context.estimates.n_events = tuning.EVENTS_NEEDED
        counts = self.engine.parts.normalizer.counts
        counts[OBSERVATIONS] = max(counts[OBSERVATIONS].item(), BLOCK * tuning.TEACHER_AGE)
        reviews.course.is_taught = True
        reviews.n_averaged = 0.0
        reviews.counts_episodes = counts_episodes(context)
        reviews.alarms = Alarms(reviews.alarms.farthest, is_untaught=False)
        return True

    def _horizon(self) -> float:
        """
        In steps. A short horizon makes the values quick to learn, and pins their level, but its best policy is
        short-sighted. So it grows with the run. Values beyond a time limit are never seen, and where each episode is
        another instance of the task they would grow without bound.
        """
        context = self.engine.context
        if not context.settings.is_guarded or not self.tuning.horizon_growth:
            return math.inf
        longest, repeat = float(tuning.LONGEST_HORIZON), context.settings.action_repeat
        if context.estimates.time_limit and not counts_episodes(context):
            longest = min(longest, max(context.estimates.time_limit / 2 / repeat, tuning.LEAST_CAP))
        grown = self.reviews.course.age / self.tuning.horizon_growth
        if counts_episodes(context):
            grown *= tuning.EPISODIC_GROWTH
        return repeat * min(max(grown, tuning.SHORTEST_HORIZON), longest)

    def _clear(self) -> None:
        self.engine.tally[:] = self.engine.context.totals[:] = 0

    def _change_unit(self) -> None:
        """Levels per step say nothing of those per episode."""
        reviews = self.reviews
        reviews.counts_episodes = counts_episodes(self.engine.context)
        if reviews.alarms.n_blocks:
            reviews.course = Course(reviews.course.age, reviews.course.is_taught)
            reviews.validation.kept.means[-1] = -math.inf
            reviews.alarms.is_untaught = reviews.alarms.has_no_gain = False
            self._clear()

    def _review_learning(self, block: Tally) -> None:
        course, alarms = self.reviews.course, self.reviews.alarms
        score, spread = score_and_spread(block)
        alarms.review(block, score, self.engine.inputs.next_observations[0])
        components = self.engine.components
        if alarms.has_given_up(spread, (self.engine.context.actions == components["rest"]).all()):
            self._widen(components[components["unit"] > 0])
        if self._has_limits:  # The reward then falls whenever a multiplier rises, so its level says nothing.
            self.averager.steer(block.span, block.n_rewards, spread, course.pace(self.tuning))
            return
        if course.has_changed(score, spread) and self.tuning.restarts and self.schedules.paces_actor:
            self.restart()
        has_terminated = self.engine.context.estimates.n_terminations > 0
        alarms.review_level(course, score, block.n_rewards / block.elapsed, has_terminated)

    def _widen(self, amounts: np.ndarray) -> None:
        """Small amounts have only cost, as losing bids do. So start again, with amounts of every size."""
        if not len(amounts) or not self.tuning.widens:
            return
        last: Any = self.engine.parts.actor.layers[-1]  # type: ignore[index]
        for rows in amounts["at"], amounts["spread_at"], amounts["gate_at"][amounts["gate_at"] > 0]:
            last.weight.data[rows.tolist()] = last.bias.data[rows.tolist()] = 0
        last.bias.data[amounts["spread_at"].tolist()] = math.log(math.expm1(PRIOR_STD)) - amounts["std_offset"][0]
        self.restart()

    def restart(self) -> None:
        """The task has changed, so take large steps again, and forget what its rewards used to be."""
        estimates, counts = self.engine.context.estimates, self.engine.parts.normalizer.counts
        self.reviews.course.age = self.reviews.n_averaged = 0.0
        self.reviews.course.is_taught = False
        estimates.memory = min(estimates.memory, self.tuning.forgetting * BLOCK)
        counts[REWARDS] = min(counts[REWARDS].item(), self.tuning.forgetting * BLOCK)
