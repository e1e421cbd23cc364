"""A log as columns of numbers, which can be read as the slots of a fitted simulator's state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from sb3_tdac.evaluation.intervals.units import effective_count
from sb3_tdac.fitting.columns import Column, Reading
from sb3_tdac.logs.transitions import Transitions, subset
from tdac_envs import fitted

MANY_EPISODES = 30  # from which rows are split by episode, and a simulated episode starts where a logged one did
N_STRETCHES = 60
FEWEST_ROWS = 20
WILD = 3  # ranges beyond the range of nearly all readings


class Input(NamedTuple):
    """A slot's number, or whether it holds a label; or the product of two such, each less its mean."""

    slot: int
    label: float = np.nan
    times: "Input | None" = None


class Tape:
    """
    :ivar columns: Those of a frame: the mask's number, the observation and the action.
    :ivar now: A frame for each row, and ``following`` the next, without its action.
    :ivar ages: The number of rows that lead up to each without a break.
    :ivar units: The same number for rows that must stay together, since they depend on each other.
    :ivar usable: False where a reading is wild.
    """

    def __init__(self, log: Transitions, info_names: Sequence[str]) -> None:
        self.reading = reading = Reading(log)
        if missing := [name for name in info_names if name not in log.infos]:
            raise ValueError(
                f"The log has no number called {missing[0]!r}, which per or limits names. Give it that column with "
                f"infos=. It has {list(log.infos) or 'none'}."
            )
        self.history, steps = reading.history, reading.history.steps
        if len(steps.rewards) < FEWEST_ROWS:
            raise ValueError(
                f"The log has {len(steps.rewards)} transitions, too few to fit anything to. Log hundreds or more."
            )
        self.columns, self.now, self.following = reading.columns, reading.now, reading.following
        self.width, self.n_seen = self.now.shape[1], self.following.shape[1]
        self.ended, self.weights, self.info_names = steps.terminations, self.history.weights, list(info_names)
        infos = [(steps.infos or {})[name] for name in info_names]
        self.outcomes = np.column_stack([self.ended, steps.rewards, *infos]).astype(float)
        self.means_at = fitted.INFOS + len(infos) + 2
        self.frames_at = self.means_at + (len(fitted.RATES) + 1) * self.width
        self.usable = self._tame()
        self.continues = ~(steps.terminations | steps.truncations) & self.usable & np.roll(self.usable, -1)
        places = np.arange(len(self))
        self.ages = places - np.maximum.accumulate(np.where(np.append(False, self.continues[:-1]), 0, places))
        self._sample = places[self.usable][:: len(self) // 500 + 1]
        self.units, self.means = self._units(), self._running_means()

    def __len__(self) -> int:
        return len(self.now)

    def slot(self, column: int, lag: int = 0) -> int:
        """:param lag: -1 is the next frame."""
        return self.frames_at + (lag + 1) * self.width + column

    def lag_of(self, slot: int) -> int:
        """Below -1 for a slot that is in no frame."""
        return (slot - self.frames_at) // self.width - 1

    def swing_of(self, slot: int) -> int:
        """The slot of the recent size of a reading's changes."""
        return self.frames_at - self.width + (slot - self.frames_at) % self.width

    def is_mean(self, slot: int) -> bool:
        return self.means_at <= slot < self.frames_at

    def column_of(self, slot: int) -> Column:
        return self.columns[(slot - self.frames_at) % self.width]

    def values(self, slot: int, rows: np.ndarray) -> np.ndarray:
        """Before a break in the log, the past is taken to be steady."""
        if slot < self.means_at:
            return self.outcomes[rows, slot - fitted.ENDED] if slot >= fitted.ENDED else np.zeros(len(rows))
        if self.is_mean(slot):
            return self.means[rows, slot - self.means_at]
        lag, column = self.lag_of(slot), (slot - self.frames_at) % self.width
        if lag < 0:
            return self.following[rows, column] if column < self.n_seen else np.zeros(len(rows))
        return self.now[rows - np.minimum(self.ages[rows], lag), column]

    def read(self, inputs: Sequence[Input], rows: np.ndarray) -> np.ndarray:
        table = np.empty((len(inputs), len(rows)))
        for place, (slot, label, times) in enumerate(inputs):
            table[place] = self._plain(slot, label, rows)
            if times is not None:
                table[place] -= self.centre(Input(slot, label))
                table[place] *= self._plain(times.slot, times.label, rows) - self.centre(times)
        return table.T

    def centre(self, one: Input) -> float:
        """About its mean."""
        return float(self._plain(one.slot, one.label, self._sample).mean())

    def _plain(self, slot: int, label: float, rows: np.ndarray) -> np.ndarray:
        return self.values(slot, rows) if np.isnan(label) else self.values(slot, rows) == label

    def states(self, rows: np.ndarray, size: int) -> np.ndarray:
        """What a simulator whose state has this size would remember at these rows."""
        return self.read([Input(slot) for slot in range(self.means_at, size)], rows)

    def split(self, rows: np.ndarray, every: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Most of the rows, and the rest: one unit from each run of so many, so that both cover the whole log."""
        _, units = np.unique(self.units[rows], return_inverse=True)
        count = int(units.max(initial=0)) + 1
        if count < every:
            units, count = np.arange(len(rows)), len(rows)
        chosen = generator.integers(every, size=count // every + 1)
        is_held = units % every == chosen[units // every]
        return rows[~is_held], rows[is_held]

    def part(self, rows: np.ndarray) -> Transitions:
        """As a log, in which each stretch is an episode."""
        steps, part = self.history.steps, subset(self.reading.log, self.history.rows[rows])
        part.episode_starts, part.autoreset = steps.starts[rows] | (np.diff(rows, prepend=-2) > 1), "disabled"
        part.episode_ids = (part.episode_starts | (np.diff(steps.streams[rows], prepend=-1) != 0)).cumsum()
        part.observation_space, part.action_space = self.reading.observation_space, self.reading.action_space
        return part

    def some(self, rows: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
        return rows if len(rows) <= most else np.sort(generator.choice(rows, most, replace=False))

    @property
    def has_many_episodes(self) -> bool:
        return int(self.history.steps.starts.sum()) >= MANY_EPISODES

    def _tame(self) -> np.ndarray:
        """One reading of 9999 would bend every curve that takes it."""
        usable = np.ones(len(self), bool)
        for place in (place for place, column in enumerate(self.columns[: self.n_seen]) if not column.n_labels):
            low, high = np.quantile(self.now[:, place], [0.01, 0.99])
            for values in (self.now[:, place], self.following[:, place]) if high > low else ():
                is_wild = np.abs(values - (low + high) / 2) > (WILD + 0.5) * (high - low)
                usable &= ~is_wild | (self.ended & (values is not self.now[:, place]))
        return usable if usable.mean() > 0.9 else np.ones(len(self), bool)

    def _units(self) -> np.ndarray:
        for groups in self.history.clusters, self.history.steps.streams:
            if effective_count(np.bincount(groups).astype(float)) >= MANY_EPISODES:
                return groups
        return np.arange(len(self)) * N_STRETCHES // len(self)

    def _running_means(self) -> np.ndarray:
        swings = np.zeros_like(self.now)
        swings[:, : self.n_seen] = np.abs(self.following - self.now[:, : self.n_seen]) * ~self.ended[:, None]
        means = [self._running_mean(self.now, rate) for rate in fitted.RATES]
        return np.hstack([*means, self._running_mean(swings, fitted.SWING_RATE)])

    def _running_mean(self, table: np.ndarray, rate: float) -> np.ndarray:
        """Of the rows before each. After a break it starts from the log's mean."""
        centre = table[self.usable].mean(0)
        means = scipy.signal.lfilter([0, rate], [1, rate - 1], (table - centre) * self.usable[:, None], axis=0)
        carried = means[np.arange(len(self)) - self.ages] * ((1 - rate) ** self.ages)[:, None]
        return centre + np.where(self.ages[:, None] > 0, means - carried, 0)
