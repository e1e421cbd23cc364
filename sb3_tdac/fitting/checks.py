"""Whether a log's actions can show what other actions would do."""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy

from sb3_tdac.core.errors import Doubt
from sb3_tdac.fitting.heads import Head
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Input, Tape
from tdac_envs.fitted import AMOUNT, CHANCE, LABEL, MEAN, WHOLE

# An action is explored if what the readings leave of it has this share of its standard deviation, and shows in this
# share of the rows.
LEAST_NOISE, LEAST_SHARE = 0.05, 0.03
ADVISED_SHARE, ADVISED_ROWS = 0.1, 5000
LEAKS = 0.9, 0.97, 0.99, 1.0  # of the sums that a controller may keep
WINDOWS, SLOW = ((0, 1), (0, 8)), (8, 64)  # between so many rows back a trace is sought: of a cause, and of a state
LEAST_TRACE, LEAST_SLOW, SURE = 0.1, 0.15, 3.5  # correlations, and their number of standard errors
MOST_NUMBERS = 6_000_000


def is_explored(clone: Head) -> bool:
    """A choice that is rare is explored too, if the readings do not tell when it comes."""
    misses, values = clone.misses, clone.question.values
    if clone.kind in (LABEL, CHANCE):
        unusual = 1 - np.unique(values, return_counts=True)[1].max() / len(values)
        return bool(np.mean(misses != 0) > min(LEAST_SHARE, unusual / 2))
    is_off = np.abs(misses - np.median(misses)) > LEAST_NOISE / 2
    return clone.error > LEAST_NOISE and bool(is_off.mean() > LEAST_SHARE)


def advice(clone: Head, n_rows: int = ADVISED_ROWS) -> str:
    column, values = clone.question.column, clone.question.values
    if clone.kind in (LABEL, CHANCE) and column.n_labels:
        return f"Choose {column.name!r} at random in {ADVISED_SHARE:.0%} of the steps, for about {n_rows:,} steps."
    spread = ADVISED_SHARE * max((column.high - column.low) / 2, 4 * values.std())
    spread = max(spread, 1) if column.n_labels else spread or ADVISED_SHARE * (abs(values[0]) or 1)
    return (
        f"Add fresh random noise with a standard deviation of about {float(f'{spread:.1g}'):g} to {column.name!r} at "
        f"every step, for about {n_rows:,} steps, and log the action with its noise."
    )


def doubts(model: Model) -> Iterator[Doubt]:
    yield from _about_actions(model)
    for head in (one for one in model.heads if one.kind in (AMOUNT, WHOLE) and one.error > LEAST_NOISE / 2):
        left = np.zeros(len(model.tape))
        left[head.question.rows] = scipy.stats.rankdata(head.leftovers) - (len(head.leftovers) + 1) / 2
        if abs(trace := _correlation(model.tape, head.question.rows, left, left, SLOW)) > LEAST_SLOW:
            yield Doubt(
                f"Something that is not in the log changes slowly and moves {head.question.column.name!r}: the "
                f"simulator's errors have a correlation of {trace:.2f} with those long before. If the actions drive "
                "it, as they do wear or fouling, a new policy may cost more than the log shows. Log it as a reading.",
                "memory",
            )
            return


def _about_actions(model: Model) -> Iterator[Doubt]:
    free = [one for one in model.clones if one.question.column.low < one.question.column.high]
    for clone in free or model.clones[:1]:
        name = clone.question.column.name
        if not is_explored(clone):
            yield Doubt(
                f"The log cannot show what other actions do, since {name!r} follows almost wholly from the readings "
                f"and their past. {advice(clone)}",
                "no_exploration",
            )
        elif model.tape.history.log_probs is None and (trace := lasting_trace(model, clone)):
            yield Doubt(
                f"Something that is not in the log moved {name!r}, and it lasts: what the readings leave unexplained "
                f"of it has a correlation of {trace:.2f} with the steps before. If that was a person or a signal that "
                "knew of a disturbance, the action gets the blame for the disturbance. Log it as a reading, and any "
                "state of the controller too. If it was your own slow noise, draw it afresh at every step, or give "
                "its densities as propensities.",
                "hidden_cause",
            )


def lasting_trace(model: Model, clone: Head) -> float:
    """
    A controller with fresh noise leaves of its action something that nothing before it predicts. So take out all that
    a controller could know, and correlate the rest with its own past, and with the past surprises of the reward.
    """
    tape, rows = model.tape, clone.question.rows
    lefts, biases = _unexplained(model, clone)
    surprises, traces = np.zeros(len(tape)), [0.0]
    for head in (one for one in model.heads if one.question.column.name == "reward" and one.error > LEAST_NOISE):
        surprises[head.question.rows] = np.sign(head.leftovers - np.median(head.leftovers))
    for left, window in itertools.product(lefts, WINDOWS):
        traces += [
            _correlation(tape, rows, left, left, window, biases),
            abs(_correlation(tape, rows, left, surprises, window)),
        ]
    return max(traces) * (max(traces) > LEAST_TRACE)


def _correlation(
    tape: Tape,
    rows: np.ndarray,
    now: np.ndarray,
    then: np.ndarray,
    window: tuple[int, int],
    biases: np.ndarray | None = None,
) -> float:
    """Of one series with the sum of another over some earlier rows; 0 unless it is sure."""
    own, totals, (near, far) = now[rows], np.append(0, then.cumsum()), np.minimum.outer(window, tape.ages[rows])
    earlier = totals[rows - near] - totals[rows - far]
    products = own * (earlier if biases is None else earlier + (far - near) * biases[rows] * own)
    if abs(products.sum()) <= SURE * np.sqrt(products @ products) or not earlier.any():
        return 0.0
    return min(float(products.sum() / np.sqrt((own @ own) * (earlier @ earlier))), 1.0)


def _unexplained(model: Model, clone: Head) -> tuple[np.ndarray, np.ndarray]:
    """
    For each of a few labels, or for the amount, what is left at each row of the tape; and how much of that the row's
    neighbours have lost. A controller's sum may stop while its action is at a bound, so each stretch between two such
    rows gets its own level.
    """
    tape, question = model.tape, clone.question
    rows, values = question.rows, question.values
    is_amount = clone.kind not in (LABEL, CHANCE)
    is_inside = (values > values.min()) & (values < values.max()) if is_amount else np.ones(len(rows), bool)
    is_inside = is_inside if is_inside.mean() > 0.2 else np.ones(len(rows), bool)
    stretches = np.unique((~is_inside).cumsum()[is_inside] * (not question.column.n_labels), return_inverse=True)[1]
    x = _controllers_inputs(model, clone)[is_inside]
    flags = values[:, None] == np.unique(values)[np.argsort(-np.unique(values, return_counts=True)[1])[:4]]
    both = np.hstack([x, (values[:, None] if is_amount else flags)[is_inside]])
    sizes = np.bincount(stretches)
    both -= np.array([np.bincount(stretches, column) / sizes for column in both.T]).T[stretches]
    both /= both.std(0) + 1e-300
    x, y = both[:, : x.shape[1]], both[:, x.shape[1] :]
    lefts, biases = np.zeros((y.shape[1], len(tape))), np.zeros(len(tape))
    lefts[:, rows[is_inside]] = (y - x @ np.linalg.solve(x.T @ x + 1e-6 * np.eye(x.shape[1]), x.T @ y)).T
    biases[rows[is_inside]] = (1 / sizes)[stretches]
    return lefts, biases


def _controllers_inputs(model: Model, clone: Head) -> np.ndarray:
    """The present, the bends and leaves of the clone that read nothing else, the last change, and running sums."""
    tape, rows = model.tape, clone.question.rows
    present, parts = model.present_clone(clone), [tape.read(clone.question.present, rows), tape.ages[rows, None]]
    if present.scale:
        parts.append(
            present.curves[0].bends((tape.read(present.inputs, rows) - present.scaling[0]) * present.scaling[1])
        )
    if Input(MEAN) not in present.tree.inputs:
        parts.append(present.leaves[:, None] == np.argsort(-np.bincount(present.leaves))[:64])
    places = [at for at in range(1, tape.n_seen) if not tape.columns[at].n_labels]
    places = places[: MOST_NUMBERS // len(rows) // 6]
    parts.append(tape.read([Input(tape.slot(at, 1)) for at in places], rows))
    readings, firsts = tape.now[:, places] - tape.now[rows][:, places].mean(0), np.arange(len(tape)) - tape.ages
    for leak in LEAKS:
        sums = scipy.signal.lfilter([0, 1], [1, -leak], readings * tape.usable[:, None], axis=0)
        fading = (leak**tape.ages)[:, None]
        parts += [(sums - sums[firsts] * fading)[rows], fading[rows]]
    return np.hstack(parts, dtype=float)
