"""A model as the ``params`` that :mod:`tdac_envs.fitted` runs."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_tdac.fitting.heads import Head
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Input, Tape
from tdac_envs import fitted

MOST_STARTS = 2000
# Of a number's logged range: how far past it a reading counts as supported, and an action.
READING_MARGIN, ACTION_MARGIN = 0.2, 0.05
FINE = 0.25  # standard deviations of the reward, at a strain of 2


class _Vector:
    def __init__(self) -> None:
        self.parts: list[np.ndarray] = []
        self.size = fitted.HEADER

    def add(self, numbers: ArrayLike) -> int:
        """Returns their place."""
        self.parts.append(np.ravel(numbers).astype(float))
        self.size += len(self.parts[-1])
        return self.size - len(self.parts[-1])


def state_size(model: Model) -> int:
    return model.tape.slot(0, model.depth + 1)


def pack(model: Model) -> np.ndarray:
    tape, vector, header = model.tape, _Vector(), np.zeros(fitted.HEADER)
    masks, flags_at, records = tape.reading.masks, 0, []
    for head in model.clones:
        records.append(_record(model, head, vector, is_clone=True))
        records[-1][fitted.FLAGS_AT] = flags_at if masks.size else -1
        flags_at += head.question.column.n_labels
    records += [_record(model, head, vector, is_clone=False) for head in model.heads]
    starts = tape.some(start_rows(model), MOST_STARTS, model.rng)
    angles, fine = _angles(tape), FINE * tape.values(fitted.REWARD, model.rows).std()
    entries = {
        fitted.ONLY_MEMBER: -1,
        fitted.FINE: fine,
        fitted.BOLD_ABOVE: np.inf,
        fitted.N_MEMBERS: model.n_members,
        fitted.N_HEADS: len(records),
        fitted.N_CLONES: len(model.clones),
        fitted.HEADS_AT: vector.add(records),
        fitted.WIDTH: tape.width,
        fitted.N_INFOS: len(tape.info_names),
        fitted.MEANS_AT: tape.means_at,
        fitted.FRAMES_AT: tape.frames_at,
        fitted.SHOWN_AT: vector.add([(tape.slot(place), label) for place, label in tape.reading.shown]),
        fitted.STARTS_AT: vector.add(tape.states(starts, state_size(model))),
        fitted.N_STARTS: len(starts),
        fitted.MASKS_AT: vector.add(masks),
        fitted.N_FLAGS: masks.shape[1],
        fitted.ANGLES_AT: vector.add(angles),
        fitted.N_ANGLES: len(angles),
    }
    header[list(entries)] = list(entries.values())
    return np.concatenate([header, *vector.parts])


def start_rows(model: Model) -> np.ndarray:
    """Where the log's episodes began if there are many, and otherwise any row whose past is known."""
    tape, rows = model.tape, model.rows
    if tape.has_many_episodes and (starts := rows[tape.history.steps.starts[rows]]).size:
        return starts
    return rows[tape.ages[rows] >= min(model.depth, np.median(tape.ages[rows]))]


def _angles(tape: Tape) -> np.ndarray:
    """The next slots of each cosine and sine. Small errors would carry them off their circle, into the unknown."""
    squares = tape.now[tape.usable, : tape.n_seen][:: len(tape) // 200 + 1] ** 2
    is_amount = ((squares > 0) & (squares < 1)).any(0) & (np.ptp(squares, axis=0) > 0.1)
    are_pairs = (np.abs(squares[:, :, None] + squares[:, None] - 1) < 1e-3).all(0) & is_amount
    return tape.slot(0, -1) + np.argwhere(np.triu(are_pairs, 1))


def _record(model: Model, head: Head, vector: _Vector, is_clone: bool) -> np.ndarray:
    question, tree, record = head.question, head.tree, np.zeros(fitted.HEAD)
    seen, curve = question.values, head.curves[0]
    known, lag = seen, model.tape.lag_of(question.slot)
    if lag in (-1, 0):
        known = np.append(seen, model.tape.values(question.slot - lag * model.tape.width, model.ranging_rows))
    span = np.ptp(known) or abs(known[0]) or 1
    low, high = head.bounds
    tested = np.array([*(one[:2] for one in tree.inputs), (fitted.ZERO, np.nan)], float)[tree.nodes[:, 0].astype(int)]
    pools = [(vector.add(values), len(values), mean) for member in head.pools for values, mean in member]
    entries = {
        fitted.SLOT: question.slot,
        fitted.KIND: head.kind,
        fitted.WHEN: question.when[0],
        fitted.WHEN_VALUE: question.when[1],
        fitted.BASE: question.base,
        fitted.CENTRE: head.centre,
        fitted.SCALE: head.scale,
        fitted.LOW: low,
        fitted.HIGH: high,
        fitted.SEEN_LOW: known.min(),
        fitted.SEEN_HIGH: known.max(),
        fitted.MARGIN: span * (ACTION_MARGIN if is_clone else READING_MARGIN),
        fitted.EVIDENCE: len(seen) if head.kind == fitted.CHANCE else head.leftovers @ head.leftovers + 1e-6 * span**2,
        fitted.N_INPUTS: len(head.inputs),
        fitted.N_BENT: curve.n_bent,
        fitted.N_UNITS: len(curve.units),
        fitted.INPUTS_AT: vector.add(
            np.hstack([np.reshape([_input(model.tape, one) for one in head.inputs], (-1, 6)), head.scaling.T])
        ),
        fitted.WEIGHTS_AT: vector.add([one.vector for one in head.curves]),
        fitted.NODES_AT: vector.add(np.hstack([tested, tree.nodes[:, 1:]])),
        fitted.N_LEAVES: tree.n_leaves,
        fitted.POOLS_AT: vector.add(pools),
    }
    if is_clone and head.kind == fitted.LABEL:
        counts = np.zeros((tree.n_leaves, question.column.n_labels))
        np.add.at(counts, (head.leaves, (seen - low).astype(np.int64)), 1)
        entries[fitted.COUNTS_AT] = vector.add(counts)
    record[list(entries)] = list(entries.values())
    return record


def _input(tape: Tape, one: Input) -> list[float]:
    if one.times is None:
        return [one.slot, one.label, 0, fitted.ZERO, 0, 0]
    return [one.slot, one.label, tape.centre(one), one.times.slot, one.times.label, tape.centre(one.times)]
