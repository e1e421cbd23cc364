"""Reading a log for ``learn_from``: at random or in order."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, as_batch, take
from sb3_tdac.logs.columns import check_column
from sb3_tdac.logs.history import actions_in, arrange
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.tdc.block import Recipe
from sb3_tdac.tdc.coverage import warn_of_mean_ratio
from sb3_tdac.tdc.engine import Rows
from sb3_tdac.tdc.sources import Due

LOOK_AHEAD = 512  # rows


def check_has_probabilities(log: Transitions, action_values: bool, has_behavior: bool) -> None:
    if not (action_values or has_behavior) and log.behavior_log_probs is None:
        raise ValueError(
            "The log has no behavior_log_probs, so state values cannot be corrected for the policy that made it. "
            "Pass behavior_policy, or use action_values=True, which needs no probabilities."
        )


class LogSource:
    """
    Counts the updates that are due, and draws their rows when they are applied. If they are applied a few at a time
    it prepares more, but the generators move only with the rows that are used, so the run is the same.

    :param generator: Draws rows with replacement. ``None`` reads them in order, from ``position``.
    :param n_updates: The most that will be taken.
    """

    def __init__(
        self,
        log: Transitions,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        generator: np.random.Generator | None,
        position: int,
        n_updates: int,
    ) -> None:
        self.log, self.generator, self.position, self.n_waiting = log, generator, position, 0
        self._space, self._n_left, self._ratio_sums = observation_space, n_updates, np.zeros(3)
        self._observations = [
            check_column(name, getattr(log, name), observation_space, finite=False)
            for name in ("observations", "next_observations")
        ]
        self._actions = actions_in(log, action_space)
        log._check_probabilities(action_space)
        self.forget()

    def forget(self) -> None:
        """Drop the rows that were prepared ahead."""
        self._key: tuple = ()
        self._used = self._prepared = 0

    def take(self, recipe: Recipe, most: int, now: int, as_seen: Callable[[Batch], Batch], in_episodes: bool) -> Due:
        """
        :param now: The number of updates so far, with those that wait.
        :param in_episodes: Whether anyone will read the rows' streams and starts, which take time to find.
        """
        key = recipe.estimand, in_episodes
        if self._used == self._prepared or key != self._key:
            self._prepare(recipe, min(most, max(self.n_waiting, min(LOOK_AHEAD, self._n_left))), as_seen, in_episodes)
            self._key = key
        first, n_rows = self._used, min(self.n_waiting, self._prepared - self._used)
        clock = np.arange(now - self.n_waiting, now - self.n_waiting + n_rows)
        self._used, self.n_waiting, self._n_left = first + n_rows, self.n_waiting - n_rows, self._n_left - n_rows
        recipe.draw(n_rows)
        if self.generator is None:
            self.position = (self.position + n_rows) % len(self.log)
        else:
            self.generator.random(n_rows)
        return Due(self._block, self._steps, first, clock)

    def discard(self) -> None:
        self.n_waiting = 0

    def evidence(self) -> Transitions:
        return self.log

    def review_ratios(self) -> None:
        count, total, total_sq = self._ratio_sums.tolist()
        warn_of_mean_ratio(count, total, total_sq, len(self.log))

    def _prepare(self, recipe: Recipe, n_rows: int, as_seen: Callable[[Batch], Batch], in_episodes: bool) -> None:
        check_has_probabilities(self.log, recipe.parts.action_values, recipe.estimand.behavior is not None)
        sources = [generator.bit_generator for generator in (self.generator, recipe.generator) if generator]
        states, size = [source.state for source in sources], len(self.log)
        if self.generator is None:
            indices = (self.position + np.arange(n_rows)) % size
        else:
            indices = (self.generator.random(n_rows) * size).astype(np.int64)
        steps = self._read(indices, in_episodes and self.generator is None)
        logged = None if recipe.estimand.behavior else self.log.behavior_log_probs
        seen = as_seen(steps.observations), as_seen(steps.next_observations)
        block = recipe.block(Rows(steps, *seen, None if logged is None else logged[indices]))
        for source, state in zip(sources, states, strict=True):
            source.state = state
        self._block, self._steps, self._used, self._prepared = block, steps, 0, n_rows
        self._ratio_sums += n_rows, block.ratios.sum(), block.ratios @ block.ratios

    def _read(self, indices: np.ndarray, in_episodes: bool) -> Steps:
        log = self.log
        now, following = (as_batch(take(column, indices), self._space) for column in self._observations)
        cut_off = np.where(log.truncations[indices], TRUNCATED, CONTINUED)
        endings = np.where(log.terminations[indices], TERMINATED, cut_off)
        masks = None if log.action_masks is None else log.action_masks[indices]
        streams, starts = np.zeros(len(indices), np.int64), np.ones(len(indices), bool)
        if in_episodes:
            streams, starts = (column[indices] for column in self._streams_and_starts)
        return Steps(now, self._actions[indices], log.rewards[indices], following, endings, streams, starts, masks)

    @cached_property
    def _streams_and_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Episodes that overlap in the log get different streams. A stream is used again once its episode has ended."""
        previous = _previous_rows(self.log)
        goes_on = np.zeros(len(previous), bool)
        goes_on[previous[previous >= 0]] = True
        streams: list[int] = []
        free, n_streams = [0], 1
        for before, continues in zip(previous.tolist(), goes_on.tolist(), strict=True):
            if before < 0 and not free:
                free, n_streams = [n_streams], n_streams + 1
            streams.append(free.pop() if before < 0 else streams[before])
            if not continues:
                free.append(streams[-1])
        return np.array(streams), previous < 0


def _previous_rows(log: Transitions) -> np.ndarray:
    """The earlier row that each follows on from, or -1."""
    arranged, previous = arrange(log), np.full(len(log), -1)
    places = np.flatnonzero(arranged.continues)
    previous[arranged.order[places + 1]] = arranged.order[places]
    return previous
