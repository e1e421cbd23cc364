"""The rows that wait for an update. They never depend on what has been learnt, so they can be prepared in blocks."""

from collections import deque
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_tdac.core.errors import warn
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, as_batch, concatenate, take
from sb3_tdac.logs.columns import check_column
from sb3_tdac.logs.history import actions_in, arrange
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.tdc.block import Block, Estimand, Recipe, Rows, restarted, where_rows
from sb3_tdac.tdc.policies import ValuePolicy

BLOCK_ROWS = 4096
BLOCK_NUMBERS = 2**21  # of encoded observations, which bounds a block of images
BLOCKS_OF_EVIDENCE = 5  # by which convergence is judged, and which a live run keeps for an interval
LOOK_AHEAD = 512  # rows of a log
LEAST_RATIOS = 200


def block_rows(policy: ValuePolicy) -> int:
    """The most rows to work on at once."""
    return max(min(BLOCK_ROWS, BLOCK_NUMBERS // policy.encoder.size), 1)


class View(NamedTuple):
    """The value network sees what ``VecNormalize`` returns, but fixed policies take raw observations."""

    wrapper: VecNormalize | None

    @classmethod
    def of(cls, model: BaseAlgorithm) -> Self:
        """If a wrapper outside ``VecNormalize`` reshapes the observations, they count as raw."""
        wrapper = model.get_vec_normalize_env()
        applies = wrapper and wrapper.norm_obs and wrapper.observation_space == model.observation_space
        return cls(wrapper if applies else None)

    def as_raw(self, seen: Batch) -> Batch:
        return self.wrapper.unnormalize_obs(seen) if self.wrapper else seen

    def as_seen(self, raw: Batch) -> Batch:
        return self.wrapper.normalize_obs(raw) if self.wrapper else raw

    def present(self, seen: Batch) -> Batch:
        """The environment's present raw observations, which clipping has not touched."""
        return self.wrapper.get_original_obs() if self.wrapper else seen

    def rows(self, raw: Steps, logged: np.ndarray | None = None) -> Rows:
        return Rows(raw, self.as_seen(raw.observations), self.as_seen(raw.next_observations), logged)

    def live_rows(self, seen: Steps, before: Batch) -> Rows:
        """The step that the environment has just taken, from the raw observations ``before``."""
        raw = seen
        if self.wrapper:
            last = self.as_raw(seen.next_observations)
            following = where_rows(seen.endings != CONTINUED, last, self.wrapper.get_original_obs())
            raw = seen._replace(observations=before, next_observations=following)
        return Rows(raw, seen.observations, seen.next_observations)


class Due(NamedTuple):
    """
    Rows to apply now.

    :param first: Where they begin in ``block`` and ``steps``.
    :param clock: The number of steps taken before each, which sets the progress of schedules.
    """

    block: Block
    steps: Steps
    first: int
    clock: np.ndarray


class LiveSource:
    """Keeps an environment's steps until they are learnt from, and the latest of them for longer."""

    def __init__(self, policy: ValuePolicy) -> None:
        self.n_waiting = 0
        self._most_recent = BLOCKS_OF_EVIDENCE * block_rows(policy)
        self._waiting: list[Rows] = []
        self._recent: deque[Steps] = deque()
        self._n_recent = self._first_step = 0

    def add(self, rows: Rows, now: int) -> None:
        """:param now: The number of steps so far, with these."""
        if not self._waiting:
            self._first_step = now - len(rows.steps.rewards)
        self._waiting.append(rows)
        self.n_waiting += len(rows.steps.rewards)

    def take(self, recipe: Recipe) -> Due:
        parts, seen, next_seen, _ = zip(*self._waiting, strict=True)
        self.discard()
        steps = parts[0] if len(parts) == 1 else Steps.join(list(parts))
        rows = Rows(steps, steps.observations, steps.next_observations)
        if seen[-1] is not parts[-1].observations:
            rows = Rows(steps, concatenate(list(seen)), concatenate(list(next_seen)))
        block = recipe.block(rows)
        self._recent.append(steps)
        self._n_recent += len(steps.rewards)
        while self._n_recent - len(self._recent[0].rewards) >= self._most_recent:
            self._n_recent -= len(self._recent.popleft().rewards)
        return Due(block, steps, 0, self._first_step + np.arange(len(steps.rewards)) - steps.streams)

    def discard(self) -> None:
        self._waiting, self.n_waiting = [], 0

    def sample(self) -> tuple[Steps, None] | None:
        """The latest rows, which need no logged probabilities."""
        if not self._recent:
            return None
        parts = [part._replace(infos=None) for part in self._recent]
        parts = [part for part in parts if (part.masks is None) == (parts[-1].masks is None)]
        return Steps.join(parts).take(slice(-self._most_recent, None)), None

    def evidence(self) -> Transitions | None:
        """The latest rows, one environment's after another's."""
        if (sample := self.sample()) is None:
            return None
        steps = sample[0].take(np.argsort(sample[0].streams, kind="stable"))
        starts = steps.starts | (np.diff(steps.streams, prepend=-1) != 0)
        names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
        log = Transitions(**{name: getattr(steps, name) for name in names}, episode_starts=starts)
        log.episode_ids, log.action_masks = starts.cumsum(), steps.masks
        return log


def check_has_probabilities(log: Transitions, action_values: bool, has_behavior: bool, trace_decay: float) -> None:
    if has_behavior or log.behavior_log_probs is not None:
        return
    if not action_values:
        raise ValueError(
            "The log has no behavior_log_probs, so state values cannot be corrected for the policy that made it. "
            "Pass behavior_policy, or use action_values=True, which needs no probabilities."
        )
    if trace_decay:
        raise ValueError(
            "The log has no behavior_log_probs, so a trace cannot be corrected for the policy that made it. Pass "
            "behavior_policy, or use trace_decay=0."
        )


class LogSource:
    """
    Counts the updates that are due, and draws their rows when they are applied. If they are applied a few at a time
    it prepares more, but the generators move only with the rows that are used, so the run is the same.

    :param estimand: If it has traces, episodes are read one after another, so that one trace serves.
    :param generator: Draws rows with replacement. ``None`` reads them in order, from ``position``.
    :param n_updates: The most that will be taken.
    """

    def __init__(
        self,
        log: Transitions,
        policy: ValuePolicy,
        estimand: Estimand,
        generator: np.random.Generator | None,
        position: int,
        n_updates: int,
    ) -> None:
        self.log = log
        self.generator = generator
        self.position = position
        self.n_waiting = 0
        self._space = policy.observation_space
        self._most = block_rows(policy)
        self._n_left = n_updates
        self._ratio_sums = np.zeros(3)
        self._observations = [
            check_column(name, getattr(log, name), self._space, finite=False)
            for name in ("observations", "next_observations")
        ]
        self._actions = actions_in(log, estimand.target.space)
        log._check_probabilities(estimand.target.space)
        self._episodes = arrange(log) if estimand.trace_decay else None
        self._size = len(log if self._episodes is None else self._episodes.order)
        self._restarts = _restart_rows(log) if estimand.per_step and log.terminations.any() else None
        self.forget()

    def forget(self) -> None:
        """Drop the rows that were prepared ahead."""
        self._key: tuple = ()
        self._used = self._prepared = 0

    def take(self, recipe: Recipe, view: View, now: int, in_episodes: bool) -> Due:
        """
        :param now: The number of updates so far, with those that wait.
        :param in_episodes: Whether anyone will read the rows' streams and starts, which take time to find.
        """
        key = recipe.estimand, in_episodes
        if self._used == self._prepared or key != self._key:
            wanted = max(self.n_waiting, min(LOOK_AHEAD, self._n_left))
            self._prepare(recipe, view, min(wanted, self._most), in_episodes)
            self._key = key
        first = self._used
        n_rows = min(self.n_waiting, self._prepared - first)
        clock = now - self.n_waiting + np.arange(n_rows)
        self._used += n_rows
        self.n_waiting -= n_rows
        self._n_left -= n_rows
        recipe.draw(n_rows)
        if self.generator is None:
            self.position = (self.position + n_rows) % self._size
        else:
            self.generator.random(n_rows)
        return Due(self._block, self._steps, first, clock)

    def discard(self) -> None:
        self.n_waiting = 0

    def sample(self) -> tuple[Steps, np.ndarray | None]:
        """Rows from all over the log, with any logged probabilities."""
        n_rows = min(BLOCKS_OF_EVIDENCE * self._most, len(self.log))
        indices = np.random.default_rng(0).choice(len(self.log), n_rows, replace=False)
        return self._read(indices), self._logged(indices)

    def evidence(self) -> Transitions:
        return self.log

    def review_ratios(self) -> None:
        """They have mean 1 if the logger's probabilities are right, and it takes every action that the target does."""
        count, total, total_sq = self._ratio_sums.tolist()
        if min(count, len(self.log)) < LEAST_RATIOS:
            return
        mean = total / count
        error = (max(total_sq / count - mean * mean, 0) * (1 / count + 1 / len(self.log))) ** 0.5
        if abs(mean - 1) > 0.05 + 4 * error:
            warn(
                f"The importance ratios have mean {mean:.3g} and not 1, so the values are biased. Either the target "
                "takes actions that the log lacks, such as masked ones, or the behaviour's probabilities are wrong. "
                "Keep the target to the actions that the logger could take, and check behavior_log_probs or "
                "behavior_policy.",
                "coverage",
            )

    def _logged(self, indices: np.ndarray) -> np.ndarray | None:
        logged = self.log.behavior_log_probs
        return None if logged is None else logged[indices]

    def _prepare(self, recipe: Recipe, view: View, n_rows: int, in_episodes: bool) -> None:
        estimand = recipe.estimand
        check_has_probabilities(self.log, recipe.policy.action_values, bool(estimand.behavior), estimand.trace_decay)
        if estimand.trace_decay and self._episodes is None:
            raise ValueError("This call does not read whole episodes, so traces cannot begin. Call learn_from again.")
        sources = [generator.bit_generator for generator in (self.generator, recipe.generator) if generator]
        states = [source.state for source in sources]
        indices, steps = self._next_rows(n_rows, in_episodes)
        self._block = recipe.block(view.rows(steps, self._logged(indices)))
        for source, state in zip(sources, states, strict=True):
            source.state = state
        self._steps = steps
        self._used = 0
        self._prepared = n_rows
        self._ratio_sums += n_rows, self._block.ratios.sum(), self._block.ratios @ self._block.ratios

    def _next_rows(self, n_rows: int, in_episodes: bool) -> tuple[np.ndarray, Steps]:
        if self.generator is not None:
            indices = (self.generator.random(n_rows) * self._size).astype(np.int64)
            return indices, self._read(indices)
        places = (self.position + np.arange(n_rows)) % self._size
        if self._episodes is not None:
            indices, continues = self._episodes.order[places], self._episodes.continues
            steps = self._read(indices)
            endings = np.where(continues[places] | steps.terminations, steps.endings, TRUNCATED)
            return indices, steps._replace(endings=endings, starts=~continues[places - 1])
        steps = self._read(places)
        if in_episodes:
            streams, starts = self._streams_and_starts
            steps = steps._replace(streams=streams[places], starts=starts[places])
        return places, steps

    def _read(self, indices: np.ndarray) -> Steps:
        """Each row stands alone."""
        log = self.log
        now, following = (as_batch(take(column, indices), self._space) for column in self._observations)
        cut_off = np.where(log.truncations[indices], TRUNCATED, CONTINUED)
        endings = np.where(log.terminations[indices], TERMINATED, cut_off)
        masks = None if log.action_masks is None else log.action_masks[indices]
        streams, starts = np.zeros(len(indices), np.int64), np.ones(len(indices), bool)
        steps = Steps(now, self._actions[indices], log.rewards[indices], following, endings, streams, starts, masks)
        if self._restarts is None:
            return steps
        return restarted(steps, as_batch(take(self._observations[0], self._restarts[indices]), self._space))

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


def _restart_rows(log: Transitions) -> np.ndarray:
    """For each row, the first of the next episode. The log's first episode follows its last."""
    arranged = arrange(log)
    firsts = np.flatnonzero(arranged.starts)
    if not len(firsts) or (arranged.starts.all() and not (log.terminations | log.truncations).all()):
        raise ValueError(
            "Under per='step' a termination leads to the start of an episode, but this log does not show where its "
            "episodes start. Keep its rows in order, or give Transitions the column episode_starts."
        )
    following = np.searchsorted(firsts, np.arange(len(arranged.order)), side="right") % len(firsts)
    rows = np.zeros(len(log), np.int64)
    rows[arranged.order] = arranged.order[firsts[following]]
    return rows
