"""What happens between blocks of steps: the pace, the average, the limits, and the alarms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_tdac.core.normalization import OBSERVATIONS, REWARDS
from sb3_tdac.core.ranges import ENOUGH
from sb3_tdac.core.record import Steps, leads_to_restart
from sb3_tdac.core.spaces import take
from sb3_tdac.learning.averaging import Averager
from sb3_tdac.stac.alarms import Alarms
from sb3_tdac.stac.context import Tally
from sb3_tdac.stac.course import Course, score_and_spread
from sb3_tdac.stac.engine import StacEngine, StacReviews
from sb3_tdac.stac.ladder import Ladder
from sb3_tdac.stac.rules import EVENTS_NEEDED
from sb3_tdac.stac.tuning import BLOCK, Tuning

CRITIC_UPDATES, MOST_PASSES = 60_000, 10  # over a teacher's steps
LEAST_AVERAGING = 4.0  # so the average never spans more than a quarter of the run


class Reviewer:
    """
    It is made anew with each engine. All that it keeps is in ``reviews`` and in the engine's context.

    :ivar automatic: Whether the actor's rate is automatic, and whether the critic's is.
    """

    def __init__(self, engine: StacEngine, averager: Averager, tuning: Tuning) -> None:
        self.engine, self.averager, self.tuning = engine, averager, tuning
        self.reviews: StacReviews = engine.resources.state.reviews
        self.automatic = False, False
        self._tally = engine.tally
        self._has_limits = len(engine.context.multipliers) > 0
        self._boxes = [
            (index, float(part["std_offset"]), float(part["min_std"]))
            for index, part in enumerate(engine.components)
            if not part["n_values"]
        ]

    def review(self) -> None:
        block = Tally(*self._tally.tolist())
        if min(block.span, block.elapsed) <= 0:  # There is nothing to score yet, so the block goes on.
            self._tally[0] = 0
            return
        if self.reviews.ladder.radius:
            self._review_rung(block)
        elif self.reviews.validation.length:
            if self.averager.validate(block.paid, block.span, block.elapsed):
                self.engine.clear_traces()
        else:
            self._review_learning(block)
        self._clear()
        self.instruct()

    def instruct(self) -> None:
        """Tell the engine what the reviews have decided."""
        settings: Any = self.engine.context.settings  # A record's items are set much faster than its attributes.
        pace = self.reviews.course.pace(self.tuning)
        settings["actor_pace"], settings["critic_pace"] = (pace if flag else 1.0 for flag in self.automatic)
        settings["actor_pace"] *= not self.reviews.ladder.radius
        settings["is_validating"] = self.reviews.validation.length > 0

    def set_mean_paces(self, spread_outputs: np.ndarray) -> None:
        """Each step shakes a mean by the same share of its range, which a narrow policy cannot afford."""
        paces = self.engine.context.mean_paces
        for index, offset, least in self._boxes:
            spread = math.log1p(math.exp(min(spread_outputs[index] + offset, 1))) + least
            paces[index] = min(spread / self.tuning.full_pace_spread, 1)

    def start_from_teacher(self, lessons: Steps, advance: Callable[[float], Any]) -> bool:
        """
        Let the critic learn from a teacher's steps; False if it has diverged. A policy that starts out good then needs
        no search, small steps, and statistics that stay put.
        """
        context, age = self.engine.context, self.tuning.teacher_age
        context.multipliers[:] = 0
        if not _replay(self.engine, lessons, advance):
            return False
        if context.tally.elapsed > 0 and context.settings.eta_is_automatic:
            context.estimates.average_reward = context.tally.paid / context.tally.elapsed
        self._clear()
        context.estimates.n_events = EVENTS_NEEDED
        counts = self.engine.parts.normalizer.counts
        counts[OBSERVATIONS] = max(counts[OBSERVATIONS].item(), age * self.tuning.forgetting)
        self.reviews.course, self.reviews.n_averaged, self.reviews.ladder = Course(age), 0.0, Ladder()
        self.reviews.alarms = Alarms(self.reviews.alarms.farthest, is_untaught=False)
        return True

    def _clear(self) -> None:
        self._tally[:] = self.engine.context.totals[:] = self.engine.context.spread_totals[:] = 0

    def _review_rung(self, block: Tally) -> None:
        """The actor has been held still, so its steps are sized afresh after each rung."""
        engine, ladder, (score, spread) = self.engine, self.reviews.ladder, score_and_spread(block)
        ladder.stop_if_edited(engine.parts.actor)
        if ladder.radius:
            counts = bool((engine.context.totals <= self.reviews.validation.bounds * block.span).all())
            per_unit = spread / 2 * block.n_rewards / block.elapsed
            tried = ladder.radius
            ladder.climb(engine.parts.actor, engine.components, self.tuning.first_radius, score, per_unit, counts)
            if not ladder.radius and ladder.chosen < tried:  # The wider rungs' states and rewards say nothing now.
                engine.parts.normalizer.counts[:] = engine.context.estimates.memory = 1
        biases = engine.actor_vector[engine.context.mean_places[0, -1] - engine.components[0]["at"] :].numpy(force=True)
        self.set_mean_paces(biases[engine.components["spread_at"] * (engine.components["n_values"] == 0)])
        engine.context.estimates.n_overridden = float(engine.context.clock[0])
        engine.clear_traces()

    def _review_learning(self, block: Tally) -> None:
        context, course, alarms = self.engine.context, self.reviews.course, self.reviews.alarms
        score, spread = score_and_spread(block)
        course.age += block.n_updates
        alarms.review(block, score, context.exchange.next_observations[0])
        if not self._has_limits:  # Under limits, the reward falls whenever a multiplier rises.
            if course.has_changed(score, spread) and self.tuning.restarts:
                self._restart()
            if self.reviews.ladder.has_best and course.n_scores <= 2:  # Each rung was an untrained policy too.
                course.first = max(course.first, self.reviews.ladder.best)
            alarms.review_level(course, block, score)
        if context.mean_places.size and block.n_updates:
            self.set_mean_paces(context.spread_totals / block.n_updates)
        # The average would lag behind a young policy, so it spans a larger share of the run as the pace falls.
        pace = course.pace(self.tuning)
        rate = max(self.tuning.averaging * pace, LEAST_AVERAGING) if self.automatic[0] else math.inf
        self.averager.average(block.n_updates, rate)
        if self._has_limits:
            self.averager.steer(block.span, block.n_rewards, spread, pace)

    def _restart(self) -> None:
        """The task has changed, so take large steps again, and forget what its rewards used to be."""
        estimates, counts = self.engine.context.estimates, self.engine.parts.normalizer.counts
        self.reviews.course.age = self.reviews.n_averaged = 0.0
        estimates.memory = min(estimates.memory, self.tuning.forgetting * BLOCK)
        counts[REWARDS] = min(counts[REWARDS].item(), self.tuning.forgetting * BLOCK)


def _replay(engine: StacEngine, lessons: Steps, advance: Callable[[float], Any]) -> bool:
    """Learn from the steps as if each of our actions had been overridden."""
    n_rows, readings = len(lessons.rewards), engine.readings
    n_updates = min(max(CRITIC_UPDATES, n_rows), MOST_PASSES * n_rows)
    engine.interrupt()
    for count in range(n_updates):
        row = count % n_rows
        if engine.act(take(lessons.observations, [row]), None) is None:
            return False
        engine.disown(lessons.actions[row])
        if leads_to_restart(lessons.endings[row], engine.context.settings.per_episode):
            following = take(lessons.observations, [(row + 1) % n_rows])
        else:
            following = take(lessons.next_observations, [row])
        numbers = [lessons.infos[name][row] for name in engine.resources.info_names]  # type: ignore[index]
        if not engine.update_one(lessons.rewards[row], following, lessons.endings[row], numbers):
            return False
        if count == n_rows - 1:  # Further passes would count a wild reading again.
            extremes = readings.extremes.copy()
        if count % 1000 == 999:
            advance(1000 / n_updates)
    # A clone knows no more than these readings, however few they are, so their range is not a young one.
    readings.extremes[:] = extremes
    readings.n_seen[0] = max(readings.n_seen[0], ENOUGH)
    engine.interrupt()
    return True
