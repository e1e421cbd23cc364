"""A log as columns of numbers, which can be read as the slots of a fitted simulator's state."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from gymnasium import spaces

from sb3_tdac.core.spaces import Batch, bounds, check_spaces
from sb3_tdac.evaluation.intervals.units import effective_count
from sb3_tdac.logs.columns import MOST_ACTIONS, MOST_COLUMNS, action_space_of, observation_space_of
from sb3_tdac.logs.history import History, history_of, thinned
from sb3_tdac.logs.support import WILD, warn_of_wild_actions, wild_actions
from sb3_tdac.logs.transitions import Transitions, provenance_of, subset
from tdac_envs import fitted

FEWEST_ROWS, MOST_ROWS, MOST_BYTES = 20, 200_000, 100 * 2**20  # of a log that are read
MOST_VARIABLES = 128
MANY_EPISODES = 30  # from which rows are split by episode, and a simulated episode starts where a logged one did
N_STRETCHES = 60


class Variable(NamedTuple):
    """
    :param low: The space's bound, as is ``high``.
    :param n_labels: Of a discrete variable, whose values count from ``low``; otherwise 0.
    :param is_ordered: False if the values are known only to name things.
    """

    name: str
    low: float = -np.inf
    high: float = np.inf
    n_labels: int = 0
    is_ordered: bool = True


class Regressor(NamedTuple):
    """A slot's number, or whether it holds a label; or the product of two such, each less its mean."""

    slot: int
    label: float = np.nan
    times: "Regressor | None" = None


class Dataset:
    """
    A *frame* holds one step's ``variables``: the number of its mask, its ``n_seen - 1`` readings, and its action.

    :ivar now: A frame for each row, and ``following`` the next, without its action.
    :ivar entries: One for each number of an observation, and ``shown`` its variable and the label that it flags.
    :ivar masks: The different masks of the log.
    :ivar ages: The number of rows that lead up to each without a break.
    :ivar units: The same number for rows that must stay together, since they depend on each other.
    :ivar usable: False where a reading or an action is wild. ``rows`` lists the others.
    """

    def __init__(self, log: Transitions, info_names: Sequence[str]) -> None:
        if not isinstance(log, Transitions):
            raise TypeError(
                f"The log is a {type(log).__name__}. Make a Transitions of it, with Transitions.from_dataframe."
            )
        if missing := [name for name in info_names if name not in log.infos]:
            raise ValueError(
                f"The log has no number called {missing[0]!r}, which per or limits names. Give it that column with "
                f"infos=. It has {list(log.infos) or 'none'}."
            )
        self.observation_space = log.observation_space or observation_space_of(log.observations)
        self.action_space = log.action_space or _action_space(log.actions)
        check_spaces(self.observation_space, self.action_space)
        _check_size(len(bounds(self.observation_space)[0]), MOST_COLUMNS)
        self.log = thinned(log, MOST_ROWS, MOST_BYTES)
        self.layout = provenance_of(log).layout
        self.history = history_of(self.log, self.observation_space, self.action_space)
        self.steps = steps = self.history.steps
        has_tame_action = self._narrow_actions()
        self._read_frames()
        if len(self) < FEWEST_ROWS:
            raise ValueError(f"The log has {len(self)} transitions, too few to fit anything to. Log hundreds or more.")
        self.ended = steps.terminations
        self.weights = self.history.weights + 1e-9
        self.info_names = info_names
        infos = [self.log.infos[name][self.history.rows] for name in info_names]
        self.outcomes = np.column_stack([self.ended, steps.rewards, *infos]).astype(float)
        self.means_at = fitted.INFOS + len(infos) + 2
        self.frames_at = self.means_at + (len(fitted.RATES) + 1) * self.width
        self.has_many_episodes = steps.starts.sum() >= MANY_EPISODES
        self.usable = self._tame() & has_tame_action
        self.continues = ~(self.ended | steps.truncations) & self.usable & np.roll(self.usable, -1)
        rows = np.arange(len(self))
        self.ages = rows - np.maximum.accumulate(np.where(np.roll(self.continues, 1), 0, rows))
        self.units = self._units()
        self.rows = rows[self.usable]
        self._sample = self.rows[:: len(self) // 500 + 1]
        swings = np.zeros_like(self.now)
        swings[~self.ended, : self.n_seen] = np.abs(self.following - self.now[:, : self.n_seen])[~self.ended]
        means = [self._running_mean(self.now, rate) for rate in fitted.RATES]
        self._means = np.hstack([*means, self._running_mean(swings, fitted.SWING_RATE)])

    def __len__(self) -> int:
        return len(self.history.rows)

    def _narrow_actions(self) -> np.ndarray:
        """Where the log's own amounts gave the bounds, a wild one must not. Marks the rows that have none."""
        layout = self.layout
        amounts = self.steps.actions.reshape(len(self), -1)
        if layout and layout.lists_numbers and not layout.action_type:
            _refuse_wild(layout.action_names[0], np.array(layout.action_labels)[amounts[:, 0]])
        if not isinstance(self.action_space, spaces.Box) or (self.log.action_space and not layout):
            return np.ones(len(self), bool)
        for place, column in enumerate(amounts.T if not layout else ()):  # A table has warned already.
            warn_of_wild_actions(place, column, self.history.rows)
        is_tame = ~np.any(list(map(wild_actions, amounts.T)), axis=0)
        if not is_tame.all():
            self.action_space = _action_space(self.steps.actions[is_tame])
        return is_tame & np.roll(is_tame, 1)  # The next reward may charge for the move back.

    def _read_frames(self) -> None:
        self.entries = _variables(self.observation_space, "observation", self.layout and self.layout.entry_names)
        actions = _variables(self.action_space, "action", self.layout and self.layout.action_names)
        if max(action.n_labels for action in actions) > MOST_ACTIONS:
            raise ValueError(
                f"{self.action_space} has over {MOST_ACTIONS:,} actions, which is the limit. Group similar actions, "
                "or describe an action by numbers in a Box."
            )
        if (layout := self.layout) and layout.action_labels and (layout.action_type or not layout.lists_numbers):
            actions = [actions[0]._replace(is_ordered=False)]
        self.masks, mask_numbers = _masks(self.history)
        self.variables = [_labels("mask", len(self.masks))]
        self.shown: list[tuple[int, float]] = []
        columns = [mask_numbers]
        seen = np.vstack([self.flat(self.steps.observations), self.flat(self.steps.next_observations)])
        for first, count in _groups(seen):
            if count == 1:
                self.shown.append((len(columns), np.nan))
                self.variables.append(self.entries[first])
                columns.append(seen[:, first])
            else:
                self.shown += [(len(columns), label) for label in range(count)]
                self.variables.append(_labels(self.entries[first].name.partition(" == ")[0], count))
                columns.append(seen[:, first : first + count].argmax(1))
        self.variables += actions
        self.n_seen = len(columns)
        self.width = len(self.variables)
        _check_size(self.width - 1, MOST_VARIABLES)
        now, self.following = np.split(np.column_stack(columns).astype(float), 2)
        self.now = np.hstack([now, self.steps.actions.reshape(len(now), -1)])

    @staticmethod
    def flat(observations: Batch) -> np.ndarray:
        if isinstance(observations, dict):  # `history_of` has put its keys in the space's order.
            return np.hstack(list(map(Dataset.flat, observations.values())))
        return observations.reshape(len(observations), -1).astype(float)

    def slot(self, place: int, lag: int = 0) -> int:
        """:param lag: -1 is the next frame."""
        return self.frames_at + (lag + 1) * self.width + place

    def lag_of(self, slot: int) -> int:
        """Below -1 for a slot that is in no frame."""
        return (slot - self.frames_at) // self.width - 1

    def place_of(self, slot: int) -> int:
        """That of its variable in a frame."""
        return (slot - self.frames_at) % self.width

    def is_action(self, slot: int) -> bool:
        """Whether it holds a number of the present action, or of an earlier one."""
        return self.place_of(slot) >= self.n_seen and self.lag_of(slot) >= 0

    def values(self, slot: int, rows: np.ndarray) -> np.ndarray:
        """Before a break in the log, the past is taken to be steady."""
        lag = self.lag_of(slot)
        place = self.place_of(slot)
        if lag >= 0:
            return self.now[rows - np.minimum(self.ages[rows], lag), place]
        if lag == -1 and place < self.n_seen:
            return self.following[rows, place]
        if lag == -1:  # the action's move
            return self.now[rows, place] - self.values(self.slot(place, 1), rows)
        if self.means_at <= slot < self.frames_at:
            return self._means[rows, slot - self.means_at]
        if fitted.ENDED <= slot < self.means_at:
            return self.outcomes[rows, slot - fitted.ENDED]
        return np.zeros(len(rows))

    def read(self, regressors: Sequence[Regressor], rows: np.ndarray) -> np.ndarray:
        """``[row, regressor]``"""
        table = np.empty((len(regressors), len(rows)))
        for column, one in zip(table, regressors, strict=True):
            column[:] = self._factor(one, rows)
            if one.times:
                column -= self.centre(one)
                column *= self._factor(one.times, rows) - self.centre(one.times)
        return table.T

    def centre(self, one: Regressor) -> float:
        """About the mean of its first factor."""
        return self._factor(one, self._sample).mean()

    def _factor(self, one: Regressor, rows: np.ndarray) -> np.ndarray:
        values = self.values(one.slot, rows)
        return values if np.isnan(one.label) else values == one.label

    def states(self, rows: np.ndarray, size: int) -> np.ndarray:
        """What a simulator whose state has this size would remember at these rows."""
        return np.column_stack([self.values(slot, rows) for slot in range(self.means_at, size)])

    def knows_past(self, rows: np.ndarray, depth: int, share: float) -> np.ndarray:
        """Marks the rows with so many before them; but leaves out no more than a share."""
        return self.ages[rows] >= min(depth, np.quantile(self.ages[rows], share))

    def depth_of(self, regressors: Sequence[Regressor]) -> int:
        return max([0, *(self.lag_of(one.slot) for one in regressors)])

    def split(self, rows: np.ndarray, every: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Most of the rows, and the rest: one unit from each run of so many, so that both cover the whole log."""
        different, units = np.unique(self.units[rows], return_inverse=True)
        if len(different) < every:
            different = units = np.arange(len(rows))
        chosen = generator.integers(every, size=len(different) // every + 1)
        is_held = units % every == chosen[units // every]
        return rows[~is_held], rows[is_held]

    def part(self, rows: np.ndarray) -> Transitions:
        """As a log, in which each stretch is an episode."""
        part = subset(self.log, self.history.rows[rows])
        part.episode_starts = self.steps.starts[rows] | (np.diff(rows, prepend=-2) > 1)
        part.episode_ids = (part.episode_starts | (np.diff(self.steps.streams[rows], prepend=-1) != 0)).cumsum()
        part.autoreset = "disabled"
        part.observation_space = self.observation_space
        part.action_space = self.action_space
        return part

    def _tame(self) -> np.ndarray:
        """One reading of 9999 would bend every curve that takes it."""
        readings = self.now[:, : self.n_seen]
        low, high = np.quantile(readings, [0.01, 0.99], axis=0)
        can_be_wild = (high > low) & [not variable.n_labels for variable in self.variables[: self.n_seen]]
        far = np.abs([readings, self.following] - (low + high) / 2) > (WILD + 0.5) * (high - low)
        is_wild, leads_to_wild = (far & can_be_wild).any(2)
        usable = ~is_wild & (self.ended | ~leads_to_wild)  # What follows a termination is not read.
        return usable | (usable.mean() <= 0.9)

    def _units(self) -> np.ndarray:
        for groups in self.history.clusters, self.steps.streams:
            if effective_count(np.bincount(groups).astype(float)) >= MANY_EPISODES:
                return groups
        return np.arange(len(self)) * N_STRETCHES // len(self)

    def _running_mean(self, table: np.ndarray, rate: float) -> np.ndarray:
        """Of the rows before each. After a break it starts from the log's mean."""
        centre = table[self.usable].mean(0)
        return centre + rate * self.running_sum(table - centre, 1 - rate)

    def running_sum(self, table: np.ndarray, decay: float) -> np.ndarray:
        """Of the rows before each, since the last break."""
        sums = scipy.signal.lfilter([0, 1], [1, -decay], table * self.usable[:, None], axis=0)
        return sums - sums[np.arange(len(self)) - self.ages] * decay ** self.ages[:, None]


class Resumption:
    """Puts the end of another log of the same columns into a simulator's state. It keeps none of the fitted rows."""

    def __init__(self, data: Dataset) -> None:
        self.observation_space = data.observation_space
        self.action_space = data.action_space
        self.layout = data.layout
        self.masks = data.masks
        self.means_at = data.means_at
        self.first_means = data.states(np.zeros(1, int), data.frames_at).reshape(-1, data.width)
        self.to_readings = np.zeros((len(data.shown), data.n_seen))
        for row, (place, label) in zip(self.to_readings, data.shown, strict=True):
            row[place] = np.nan_to_num(label, nan=1)

    def fill(self, state: np.ndarray, log: Transitions) -> None:
        history, actions = self._read(log)
        steps = history.steps
        first = np.flatnonzero(np.roll(steps.terminations | steps.truncations, 1))[-1]  # of the last stretch
        seen = np.vstack([Dataset.flat(steps.observations)[first:], Dataset.flat(steps.next_observations)[-1:]])
        frames = np.hstack([seen @ self.to_readings, np.vstack([actions[first:], actions[-1:]])])[::-1]
        if self.masks.size and steps.masks is not None and history.next_masks is not None:
            mask = history.next_masks[-1] if history.next_masks[-1].any() else steps.masks[-1]
            frames[0, 0] = (self.masks != mask).sum(1).argmin()
        remembered = state[self.means_at :].reshape(-1, frames.shape[1])
        means, recent = np.split(remembered, [len(self.first_means)])
        recent[:] = frames[np.arange(-1, len(recent) - 1).clip(0, len(frames) - 1)]  # An unknown past is steady.
        tables = [frames[1:]] * len(fitted.RATES) + [np.abs(np.diff(frames, axis=0))]
        rates = *fitted.RATES, fitted.SWING_RATE
        for mean, start, table, rate in zip(means, self.first_means, tables, rates, strict=True):
            mean[:] = start + rate * (1 - rate) ** np.arange(len(table)) @ (table - start)

    def _read(self, log: Transitions) -> tuple[History, np.ndarray]:
        """With its actions as this simulator numbers them."""
        if not isinstance(log, Transitions):
            raise TypeError(f"'after' is a {type(log).__name__}. Pass a Transitions, as from from_dataframe.")
        own = self.layout
        other = provenance_of(log).layout
        if own and other and (own.entry_names, own.action_names) != (other.entry_names, other.action_names):
            raise ValueError(
                f"The log has the columns {other.entry_names + other.action_names}, but the simulator has "
                f"{own.entry_names + own.action_names}, so it cannot go on from there. Give it the same columns, in "
                "that order, and enough rows to show each label."
            )
        space = self.action_space
        if isinstance(space, spaces.Box):  # The other log may have gone beyond the fitted one.
            space = spaces.Box(-np.inf, np.inf, space.shape, np.float64)
        elif own and other:  # Each table numbers the actions that it has.
            space = log.action_space or space
        history = history_of(log, self.observation_space, space)
        actions = history.steps.actions
        if own and other and own.action_labels:
            if not other.action_labels or not set(other.action_labels) <= set(own.action_labels):
                raise ValueError(f"The log has actions that the simulator lacks. Keep to {own.action_labels[:20]}.")
            actions = np.array([own.action_labels.index(label) for label in other.action_labels])[actions]
        return history, actions.reshape(len(actions), -1)


def _refuse_wild(name: object, numbers: np.ndarray) -> None:
    if (wild := numbers[wild_actions(numbers)]).size:
        raise ValueError(
            f"The action {name!r} is {wild[0]:g} in {len(wild):,} row(s), far from its other values, and a policy "
            "could choose that. Drop those rows, or say what the numbers are with action_type='amount' or 'label'."
        )


def _check_size(count: int, most: int) -> None:
    if count > most:
        raise ValueError(
            f"A row of the log has {count:,} numbers, but a simulator can be fitted to {MOST_VARIABLES} at most, where "
            "a column of labels counts as one. Keep the readings that matter, or summarise them."
        )


def _action_space(actions: np.ndarray) -> spaces.Space:
    """As for a table, amounts are bounded by what was logged."""
    if actions.dtype.kind in "biu":
        if actions.size == len(actions):
            return action_space_of(actions)
        actions = actions.astype(np.int64)
    return spaces.Box(np.atleast_1d(actions.min(0)), np.atleast_1d(actions.max(0)), dtype=actions.dtype.type)


def _labels(name: str, count: int) -> Variable:
    return Variable(name, 0, count - 1, count, is_ordered=False)


def _variables(space: spaces.Space, word: str, names: Sequence[object] | None) -> list[Variable]:
    variables: list[Variable] = []
    for key, part in space.items() if isinstance(space, spaces.Dict) else [(word, space)]:
        lows, highs = bounds(part)
        for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
            name = f"{key}[{index}]" if len(lows) > 1 else key
            n_labels = 0 if isinstance(part, spaces.Box) else int(high - low) + 1
            variables.append(Variable(str(names[len(variables)] if names else name), low, high, n_labels))
    return variables


def _groups(seen: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first place and the length of each variable. Neighbouring flags of which one is always set are one label."""
    are_flags = np.append(((seen == 0) | (seen == 1)).all(0), False)
    first = 0
    while first < seen.shape[1]:
        total = seen[:, first].copy()
        count = 1
        while are_flags[first] and are_flags[first + count] and total.min() == 0 and total.max() <= 1:
            total += seen[:, first + count]
            count += 1
        if (total != 1).any():
            count = 1
        yield first, count
        first += count


def _masks(history: History) -> tuple[np.ndarray, np.ndarray]:
    """The different masks, and the number of each row's and then of each next row's: -1 if it was not seen."""
    if history.steps.masks is None or history.next_masks is None:
        return np.zeros((1, 0), bool), np.zeros(2 * len(history.rows))
    both = np.vstack([history.steps.masks, history.next_masks])
    is_seen = both.any(1)
    numbers = np.full(len(both), -1)
    masks, numbers[is_seen] = np.unique(both[is_seen], axis=0, return_inverse=True)
    return masks, numbers
