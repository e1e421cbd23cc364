"""All the heads of a simulator: what each predicts from what, and in which order."""

from collections.abc import Iterator

import numpy as np

from sb3_tdac.fitting.columns import Column
from sb3_tdac.fitting.fitter import HeadFitter
from sb3_tdac.fitting.heads import Head, Question
from sb3_tdac.fitting.selection import NEARLY_EXACT
from sb3_tdac.fitting.tape import Input, Tape
from tdac_envs import fitted

DEEPEST, MOST_PAST = 64, 400  # steps that are tried; and inputs, of the readings and of the actions
MOST_ROWS = 60_000
MOST_FLAGGED, FEW_LABELS = 64, 8  # of a column, that are inputs of their own; that may be bent, and have a past
STICKY = 0.8  # A reading that stays as it is so often is drawn in two steps: whether it moves, and where to.
NOISY = 0.05  # A next reading with less noise than this tells the later heads nothing new.
MOSTLY_NOISE = 0.5  # an error, as a share of the standard deviation


class Model:
    """
    Each next reading is drawn given those before it, so they keep their relations, as between an error and its sum.

    :param seconds: About the time that the curves may take.
    :param is_wary: Whether it is a judge, whose members must also differ on unclear effects of the action.
    :param has_formula: Whether the reward needs no head.
    :ivar ranging_rows: Those whose readings and actions count as seen. A judge knows the whole log's reach.
    :ivar clones: The heads of the logged policy.
    """

    def __init__(
        self,
        tape: Tape,
        rows: np.ndarray,
        n_members: int,
        seconds: float,
        rng: np.random.Generator,
        is_wary: bool = False,
        has_formula: bool = False,
    ) -> None:
        self.tape, self.rows, self.rng = tape, tape.some(rows[tape.usable[rows]], MOST_ROWS, rng), rng
        self.ranging_rows = np.flatnonzero(tape.usable) if is_wary else self.rows
        self.n_members, self._seconds, self._n_left = n_members, seconds, tape.width + len(tape.info_names)
        self._resamples = rng.exponential(size=(n_members, tape.units.max() + 1))  # Rubin's Bayesian bootstrap
        self._past, self._known = list(self._past_inputs()), [tape.slot(place) for place in range(1, tape.n_seen)]
        self._forced: list[Input] = []
        self.clones = [self._clone(place) for place in range(tape.n_seen, tape.width)]
        if is_wary:
            self._forced = [one for head in self.clones for one in self._inputs(head.question.slot, True)]
        self.heads = [self._fit(fitted.ENDED, Column("terminated", 0, 1, 2), self.rows)] if tape.ended.any() else []
        present, living = list(self._known), self.rows[~tape.ended[self.rows]]
        following = self._add_readings(living) if len(living) else []
        named = [(fitted.REWARD, "reward")] * (not has_formula) + [*enumerate(tape.info_names, fitted.INFOS)]
        for slot, name in named:
            for ended, rows in enumerate([living, self.rows[tape.ended[self.rows]]]):
                if len(rows):
                    self._known = present
                    self.heads.append(self._outcome(slot, Column(name), rows, following * (not ended), ended))

    @property
    def depth(self) -> int:
        """How many steps back any head reads."""
        inputs = (one for head in self.clones + self.heads for one in [*head.inputs, *head.tree.inputs])
        return max([0, *(self.tape.lag_of(one.slot) for one in inputs)])

    @property
    def history(self) -> int:
        """How many steps back a policy should see: as far as the earlier actions that matter most."""
        tape, depth = self.tape, 0
        for head in self.heads:
            past = {one: worth for one, worth in head.worths.items() if one in head.inputs and one in self._past}
            lags = {one: tape.lag_of(one.slot) for one in head.worths}
            acts = {one for one in lags if (one.slot - tape.frames_at) % tape.width >= tape.n_seen and lags[one] >= 0}
            strongest = max((head.worths[one] for one in acts), default=0)
            depth = max([depth, *(lags[one] for one in acts & {*past} if past[one] > strongest / 5)])
            depth = max(depth, int(bool(past)))
        return depth

    def present_clone(self, clone: Head) -> Head:
        """The logged policy as far as the present explains it."""
        if not any(one in self._past for one in [*clone.inputs, *clone.tree.inputs]):
            return clone
        return HeadFitter(self.tape, clone.question._replace(past=[]), self._resamples[:1], self.rng).fit(0.3)

    def _clone(self, place: int) -> Head:
        head = self._fit(self.tape.slot(place), self.tape.columns[place], self.rows, also=[self.tape.slot(0)])
        self._known.append(self.tape.slot(place))
        return head

    def _add_readings(self, rows: np.ndarray) -> list[int]:
        """Returns the slots that may differ from the present. Jumps come first, since other readings show them."""
        tape = self.tape
        stays = (tape.following[rows] == tape.now[rows, : tape.n_seen]).mean(0)
        places = sorted((at for at in range(1, tape.n_seen) if stays[at] < 1), key=lambda at: stays[at] < STICKY)
        for place in places:
            slot, base, column = tape.slot(place, -1), tape.slot(place), tape.columns[place]
            head = self._fit(slot, column, rows, base=base)
            if stays[place] >= STICKY and head.kind != fitted.CHANCE and _is_missed(head):
                moves = tape.values(slot, rows) != tape.values(base, rows)
                self.heads.append(self._fit(fitted.MOVES, Column(column.name, 0, 1, 2), rows, values=1.0 * moves))
                head = self._fit(slot, column, rows[moves], base=base, when=(fitted.MOVES, 1))
            self.heads.append(head)
            self._known += [slot] * bool(head.error > NOISY or stays[place] >= STICKY)
        following = [tape.slot(place, -1) for place in places]
        if len(tape.reading.masks) > 1 and (seen := rows[tape.following[rows, 0] >= 0]).size:
            self._known = [tape.slot(place, -1) for place in range(1, tape.n_seen)]
            self.heads.append(self._fit(tape.slot(0, -1), tape.columns[0], seen, also=[tape.slot(0)]))
        return following

    def _outcome(self, slot: int, column: Column, rows: np.ndarray, following: list[int], ended: int) -> Head:
        """
        A reward is often a formula of the next readings. If they explain little of it, the present gives its mean
        as well, and does not rest on their being drawn just right.
        """
        head = self._fit(slot, column, rows, also=following, when=(fitted.ENDED, ended))
        if head.error > MOSTLY_NOISE and any(one.slot in following for one in [*head.inputs, *head.tree.inputs]):
            return self._fit(slot, column, rows, when=(fitted.ENDED, ended))
        return head

    def _fit(
        self,
        slot: int,
        column: Column,
        rows: np.ndarray,
        values: np.ndarray | None = None,
        also: list[int] | None = None,
        base: int = fitted.ZERO,
        when: tuple[int, float] = (fitted.ZERO, 0),
    ) -> Head:
        """A head may take more than its share of the time that is left, since most need little."""
        known, values = self._known + (also or []), self.tape.values(slot, rows) if values is None else values
        present, bendable = ([one for at in known for one in self._inputs(at, few)] for few in (False, True))
        forced = [one for one in self._forced if one in present and fitted.MOVES not in (slot, when[0])]
        is_action = slot >= self.tape.slot(self.tape.n_seen)
        question = Question(slot, column, values, rows, present, bendable, self._past, forced, base, when, is_action)
        fitter = HeadFitter(self.tape, question, self._resamples, self.rng)
        head = fitter.fit(max(self._seconds, 0) * min(2 / max(self._n_left, 1), 0.8))
        self._seconds, self._n_left = self._seconds - fitter.spent, self._n_left - 1
        return head

    def _inputs(self, slot: int, few: bool) -> list[Input]:
        """A discrete value may be an amount or a name, so it is offered as both."""
        column = self.tape.column_of(slot)
        if column.n_labels <= 2:
            return [Input(slot)] * (column.n_labels != 1)
        if few and column.is_ordered and column.n_labels > FEW_LABELS:
            return [Input(slot)]
        labels, counts = np.unique(self.tape.values(slot, self.rows), return_counts=True)
        flags = [Input(slot, label) for label in labels[np.argsort(-counts)[:MOST_FLAGGED]].tolist()]
        return flags if few or (not column.is_ordered and len(labels) <= MOST_FLAGGED) else [*flags, Input(slot)]

    def _past_inputs(self) -> Iterator[Input]:
        """As far back as most rows reach, and as the number of rows can tell."""
        tape, ages = self.tape, self.tape.ages[self.rows]
        moves = (tape.now[self.rows] != tape.now[self.rows - np.minimum(ages, 1)]).any(0)
        places = [at for at in np.flatnonzero(moves).tolist() if at > 0]
        for part in [at for at in places if at < tape.n_seen], [at for at in places if at >= tape.n_seen]:
            frame = [one for at in part for one in self._inputs(tape.slot(at), True)[:FEW_LABELS]]
            depth = min(DEEPEST, int(np.median(ages)), MOST_PAST // max(len(frame), 1), len(ages) // 10 + 1)
            for lag in range(1, depth + 1):
                yield from (one._replace(slot=one.slot + lag * tape.width) for one in frame)
        for index, rate in enumerate(fitted.RATES):
            if np.median(ages) * rate > 1:
                yield from (Input(tape.means_at + index * tape.width + at) for at in places)


def _is_missed(head: Head) -> bool:
    """Rare jumps may all lie in the fitted rows, and the held-out ones then show no error."""
    is_left = head.kind != fitted.LABEL and head.leftovers.std() > NEARLY_EXACT * head.target.std()
    return bool(head.error > NEARLY_EXACT or is_left)
