"""What happens between blocks of steps: the pace, the average, the limits' prices and trials, and the alarms."""

import math
from typing import Any

import numpy as np

from sb3_tdac.core.normalization import OBSERVATIONS, REWARDS
from sb3_tdac.stac.alarms import Alarms
from sb3_tdac.stac.book import Tally
from sb3_tdac.stac.course import Course, score_and_spread
from sb3_tdac.stac.engine import Engine
from sb3_tdac.stac.ladder import Ladder
from sb3_tdac.stac.publishing import Publisher
from sb3_tdac.stac.rules import EVENTS_NEEDED
from sb3_tdac.stac.state import Reviews
from sb3_tdac.stac.tuning import BLOCK, Tuning

FIRST_STAKE = 0.1**0.5  # standard deviations of the reward, at each step, that a limit's first excess costs
LEAST_AVERAGING = 4.0  # so the average never spans more than a quarter of the run


class Reviewer:
    """
    It is made anew with each engine. All that it keeps is in ``reviews`` and in the engine's book.

    :ivar automatic: Whether the actor's rate is automatic, and whether the critic's is.
    """

    def __init__(self, engine: Engine, publisher: Publisher, reviews: Reviews, tuning: Tuning) -> None:
        self.engine, self.publisher, self.reviews, self.tuning = engine, publisher, reviews, tuning
        self.automatic = False, False
        self._tally, self._has_limits = engine.tensors["tally"].numpy(), len(engine.book.prices) > 0
        self._boxes = [
            (index, float(part["std_offset"]), float(part["min_std"]))
            for index, part in enumerate(engine.components)
            if not part["n_values"]
        ]

    def steps_left(self) -> int:
        """Until the next review."""
        return BLOCK - int(self._tally.item(0))

    def review(self) -> None:
        """If the two actors are to differ from now on, the publisher is no longer current afterwards."""
        block = Tally(*self._tally.tolist())
        if min(block.span, block.elapsed) <= 0:  # There is nothing to score yet, so the block goes on.
            self._tally[0] = 0
            return
        if self.reviews.ladder.radius:
            self._review_rung(block)
        elif self.reviews.trials.length:
            self._review_trial(block)
        else:
            self._review_learning(block)
        self._clear()
        self.instruct()

    def instruct(self) -> None:
        """Tell the engine what the reviews have decided."""
        settings: Any = self.engine.book.settings  # A record's items are set much faster than its attributes.
        pace = self.reviews.course.pace(self.tuning)
        settings["actor_pace"], settings["critic_pace"] = (pace if flag else 1.0 for flag in self.automatic)
        settings["actor_pace"] *= not self.reviews.ladder.radius
        settings["is_on_trial"] = self.reviews.trials.length > 0

    def set_mean_paces(self, spread_outputs: np.ndarray) -> None:
        """Each step shakes a mean by the same share of its range, which a narrow policy cannot afford."""
        paces = self.engine.book.mean_paces
        for index, offset, least in self._boxes:
            spread = math.log1p(math.exp(min(spread_outputs[index] + offset, 1))) + least
            paces[index] = min(spread / self.tuning.full_pace_spread, 1)

    def start_from_teacher(self) -> None:
        """A policy that starts out good needs no search, small steps, and statistics that stay put."""
        book, age = self.engine.book, self.tuning.teacher_age
        if book.tally.elapsed > 0 and book.settings.eta_is_automatic:
            book.estimates.average_reward = book.tally.paid / book.tally.elapsed
        self._clear()
        book.estimates.n_events = EVENTS_NEEDED
        counts = self.engine.parts.normalizer.counts
        counts[OBSERVATIONS] = max(counts[OBSERVATIONS].item(), age * self.tuning.forgetting)
        self.reviews.course, self.reviews.n_averaged, self.reviews.ladder = Course(age), 0.0, Ladder()
        self.reviews.alarms = Alarms(self.reviews.alarms.farthest, is_untaught=False)

    def _clear(self) -> None:
        self._tally[:] = self.engine.book.totals[:] = self.engine.book.spread_totals[:] = 0

    def _review_rung(self, block: Tally) -> None:
        """The actor has been held still, so its steps are sized afresh after each rung."""
        engine, ladder, (score, spread) = self.engine, self.reviews.ladder, score_and_spread(block)
        ladder.stop_if_edited(engine.parts.actor)
        if ladder.radius:
            counts = bool((engine.book.totals <= self.reviews.trials.bounds * block.span).all())
            per_unit = spread / 2 * block.n_rewards / block.elapsed
            tried = ladder.radius
            ladder.climb(engine.parts.actor, engine.components, self.tuning.first_radius, score, per_unit, counts)
            if not ladder.radius and ladder.chosen < tried:  # The wider rungs' states and rewards say nothing now.
                engine.parts.normalizer.counts[:] = engine.book.estimates.memory = 1
        biases = engine.actor_vector[engine.book.mean_places[0, -1] - engine.components[0]["at"] :].numpy(force=True)
        self.set_mean_paces(biases[engine.components["spread_at"] * (engine.components["n_values"] == 0)])
        engine.book.estimates.n_overridden = float(engine.book.clock[0])
        engine.clear_traces()

    def _review_learning(self, block: Tally) -> None:
        book, course, alarms = self.engine.book, self.reviews.course, self.reviews.alarms
        score, spread = score_and_spread(block)
        course.age += block.n_updates
        alarms.review(block, score, book.exchange.next_observations[0])
        if not self._has_limits:  # Under limits, the reward falls whenever a price rises.
            if course.has_changed(score, spread) and self.tuning.restarts:
                self._restart()
            if self.reviews.ladder.has_best and course.n_scores <= 2:  # Each rung was an untrained policy too.
                course.first = max(course.first, self.reviews.ladder.best)
            alarms.review_level(course, block, score)
        if book.mean_places.size and block.n_updates:
            self.set_mean_paces(book.spread_totals / block.n_updates)
        self._average(block.n_updates, course.pace(self.tuning))
        if self._has_limits:
            self._steer(block, spread, course.pace(self.tuning))

    def _restart(self) -> None:
        """The task has changed, so take large steps again, and forget what its rewards used to be."""
        estimates, counts = self.engine.book.estimates, self.engine.parts.normalizer.counts
        self.reviews.course.age = self.reviews.n_averaged = 0.0
        estimates.memory = min(estimates.memory, self.tuning.forgetting * BLOCK)
        counts[REWARDS] = min(counts[REWARDS].item(), self.tuning.forgetting * BLOCK)

    def _average(self, n_updates: float, pace: float) -> None:
        """The average would lag behind a young policy, so it spans a larger share of the run as the pace falls."""
        reviews, publisher = self.reviews, self.publisher
        reviews.n_averaged += n_updates
        share = max(self.tuning.averaging * pace, LEAST_AVERAGING) * n_updates / (reviews.n_averaged or 1)
        share = min(share, 1.0) if self.automatic[0] else 1.0
        if publisher.is_apart:
            publisher.average(share)
            publisher.show_unit() if reviews.trials.kept.is_known else publisher.show_average()
        elif publisher.may_differ and (share < 1 or self._has_limits):
            publisher.part()

    def _steer(self, block: Tally, spread: float, pace: float) -> None:
        book, trials = self.engine.book, self.reviews.trials
        stake = FIRST_STAKE * (spread or 1.0) * block.n_rewards
        book.prices[:] = trials.prices.steer(book.totals, block.span, trials.bounds, pace, stake)
        book.aims[:] = trials.prices.explored_means
        if self.publisher.is_apart and trials.begins():
            self.publisher.begin_trial(of_shown=trials.is_retrial)

    def _review_trial(self, block: Tally) -> None:
        trials = self.reviews.trials
        if trials.ends(block, self.engine.book.totals):
            if trials.judge():
                self.publisher.show_average()
            self.publisher.end_trial()
            self.engine.clear_traces()
