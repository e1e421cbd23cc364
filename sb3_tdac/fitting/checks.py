"""Reasons to distrust a fit: a log whose actions cannot show what others would do, and errors on held-out rows."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import ActionRows
from sb3_tdac.evaluation.intervals.sample import some
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.dataset import Dataset, Regressor, Variable
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.fitting.equations import Equation
from tdac_envs import fitted
from tdac_envs.fitted import AMOUNT, CHANCE, LABEL, MEAN, WHOLE
from tdac_envs.stdlib import ignoring_warnings

# An action is explored if what the readings leave of it has this share of its standard deviation, and shows in this
# share of the rows.
LEAST_NOISE, LEAST_SHARE = 0.05, 0.03
ADVISED_SHARE, ADVISED_ROWS = 0.1, 5000
LEAKS = 0.9, 0.97, 0.99, 1.0  # of the sums that a controller may keep
WINDOWS, SLOW = ((0, 1), (0, 8)), (8, 64)  # between so many rows back a trace is sought: of a cause, and of a state
LEAST_TRACE, LEAST_SLOW, SURE = 0.1, 0.15, 3.5  # correlations, and their number of standard errors
MOST_NUMBERS = 6_000_000
N_STARTS, N_DRAWS, HORIZON = 120, 4, 20
LONG_HORIZON = 100  # about the steps that a search runs for
N_SHOWN, MOST_PANELS = 4, 12
# A column is predicted badly if its error is over this share of its own spread, and so many times the noise.
TOLERATED, TIMES_NOISE = 0.35, 2.0


def is_explored(clone: Equation) -> bool:
    """A choice that is rare is explored too, if the readings do not tell when it comes."""
    if clone.is_open_loop:
        return True
    errors = clone.held_errors
    values = clone.values
    if clone.kind in (LABEL, CHANCE):
        unusual = 1 - np.unique(values, return_counts=True)[1].max() / len(values)
        return bool(np.mean(errors != 0) > min(LEAST_SHARE, unusual / 2))
    is_off = np.abs(errors - np.median(errors)) > LEAST_NOISE / 2
    return clone.error > LEAST_NOISE and bool(is_off.mean() > LEAST_SHARE)


def advice(clone: Equation, n_rows: int = ADVISED_ROWS) -> str:
    variable = clone.variable
    values = clone.values
    if clone.kind in (LABEL, CHANCE) and variable.n_labels:
        return f"Choose {variable.name!r} at random in {ADVISED_SHARE:.0%} of the steps, for about {n_rows:,} steps."
    spread = ADVISED_SHARE * max((variable.high - variable.low) / 2, 4 * values.std())
    if variable.n_labels:
        spread = max(spread, 1)
    spread = spread or ADVISED_SHARE * (abs(values[0]) or 1)
    return (
        f"Add fresh random noise with a standard deviation of about {float(f'{spread:.1g}'):g} to {variable.name!r} at "
        f"every step, for about {n_rows:,} steps, and log the action with its noise."
    )


def doubts(dynamics: Dynamics) -> Iterator[Doubt]:
    yield from _about_actions(dynamics)
    for equation in (one for one in dynamics.equations if one.kind in (AMOUNT, WHOLE) and one.error > LEAST_NOISE / 2):
        residuals = np.zeros(len(dynamics.data))
        residuals[equation.rows] = scipy.stats.rankdata(equation.residuals) - (len(equation.residuals) + 1) / 2
        if abs(trace := _correlation(dynamics.data, equation.rows, residuals, residuals, SLOW)) > LEAST_SLOW:
            yield Doubt(
                f"Something that is not in the log changes slowly and moves {equation.variable.name!r}: the "
                f"simulator's errors have a correlation of {trace:.2f} with those long before. If the actions drive "
                "it, as they do wear or fouling, a new policy may cost more than the log shows. Log it as a reading.",
                "memory",
            )
            return


def _about_actions(dynamics: Dynamics) -> Iterator[Doubt]:
    free = [one for one in dynamics.clones if one.variable.low < one.variable.high and not one.is_tied]
    for clone in free or dynamics.clones[:1]:
        name = clone.variable.name
        if not is_explored(clone):
            yield Doubt(
                f"The log cannot show what other actions do, since {name!r} follows almost wholly from the readings "
                f"and their past. {advice(clone)}",
                "no_exploration",
            )
        elif dynamics.data.history.log_probs is None and (trace := lasting_trace(dynamics, clone)) > LEAST_TRACE:
            yield Doubt(
                f"Something that is not in the log moved {name!r}, and it lasts: what the readings leave unexplained "
                f"of it has a correlation of {trace:.2f} with the steps before. If that was a person or a signal that "
                "knew of a disturbance, the action gets the blame for the disturbance. Log it as a reading, and any "
                "state of the controller too. If it was your own slow noise, draw it afresh at every step, or give "
                "its densities as propensities.",
                "hidden_cause",
            )


def lasting_trace(dynamics: Dynamics, clone: Equation) -> float:
    """
    A controller with fresh noise leaves of its action something that nothing before it predicts. So take out all that
    a controller could know, and correlate the rest with its own past, and with the past surprises of the reward.
    """
    data = dynamics.data
    rows = clone.rows
    if clone.is_open_loop:  # It lasts by design, so only its steps can show a cause.
        unexplained = np.zeros((1, len(data)))
        unexplained[0, rows] = clone.residuals
    else:
        unexplained, biases = _unexplained(dynamics, clone)
    surprises = np.zeros(len(data))
    traces = [0.0]
    for equation in (one for one in dynamics.equations if one.variable.name == "reward" and one.error > LEAST_NOISE):
        surprises[equation.rows] = np.sign(equation.residuals - np.median(equation.residuals))
    for residuals, window in itertools.product(unexplained, WINDOWS):
        traces.append(abs(_correlation(data, rows, residuals, surprises, window)))
        if not clone.is_open_loop:
            traces.append(_correlation(data, rows, residuals, residuals, window, biases))
    return max(traces)


def _correlation(
    data: Dataset,
    rows: np.ndarray,
    now: np.ndarray,
    then: np.ndarray,
    window: tuple[int, int],
    biases: np.ndarray | None = None,
) -> float:
    """Of one series with the sum of another over some earlier rows; 0 unless it is sure."""
    own = now[rows]
    totals = np.append(0, then.cumsum())
    near, far = np.minimum.outer(window, data.ages[rows])
    earlier = totals[rows - near] - totals[rows - far]
    products = own * earlier
    if biases is not None:
        shares, places = biases[:, rows]
        products += own * own * shares * (np.minimum(far, places) - np.minimum(near, places))
    if abs(products.sum()) <= SURE * np.sqrt(products @ products) or not earlier.any():
        return 0.0
    return min(float(products.sum() / np.sqrt((own @ own) * (earlier @ earlier))), 1.0)


def _unexplained(dynamics: Dynamics, clone: Equation) -> tuple[np.ndarray, np.ndarray]:
    """
    For each of a few labels, or for the amount, the residual at each row. Then two rows: the share of that which the
    others of its stretch have lost, and its place among them. A controller's sum may stop while its action is at a
    bound, so each stretch between two such rows gets its own level.
    """
    values = clone.values
    is_inside = np.ones(len(values), bool)
    if clone.kind in (LABEL, CHANCE):
        labels, counts = np.unique(values, return_counts=True)
        y = values[:, None] == labels[np.argsort(-counts)[:4]]
    else:
        y = values[:, None]
        if (inside := (values > values.min()) & (values < values.max())).mean() > 0.2:
            is_inside = inside
    breaks = ~is_inside & (not clone.variable.n_labels)
    _, stretches, sizes = np.unique(breaks.cumsum()[is_inside], return_inverse=True, return_counts=True)
    both = np.hstack([_controllers_inputs(dynamics, clone), y])[is_inside]
    both -= np.array([np.bincount(stretches, numbers) / sizes for numbers in both.T]).T[stretches]
    x, y = np.split(both / (both.std(0) + 1e-300), [-y.shape[1]], axis=1)
    residuals = y - x @ np.linalg.solve(x.T @ x + 1e-6 * np.eye(x.shape[1]), x.T @ y)
    places = np.arange(len(stretches)) - (sizes.cumsum() - sizes)[stretches]
    table = np.zeros((len(dynamics.data), 2 + y.shape[1]))
    table[clone.rows[is_inside]] = np.column_stack([1 / sizes[stretches], places, residuals])
    return table.T[2:], table.T[:2]


def _controllers_inputs(dynamics: Dynamics, clone: Equation) -> np.ndarray:
    """The present, the units and leaves of the clone that read nothing else, the last change, and running sums."""
    data = dynamics.data
    rows = clone.rows
    present = dynamics.present_clone(clone)
    parts = [data.read(clone.present, rows), data.ages[rows, None]]
    if present.scale:
        parts.append(present.curves[0].activations(present.scaled_inputs(data, rows)).T)
    if Regressor(MEAN) not in present.tree.inputs:
        parts.append(present.leaves[:, None] == np.argsort(-np.bincount(present.leaves))[:64])
    places = [at for at in range(1, data.n_seen) if not data.variables[at].n_labels]
    places = places[: MOST_NUMBERS // len(rows) // 6]
    parts.append(data.read([Regressor(data.slot(at, 1)) for at in places], rows))
    readings = data.now[:, places] - data.now[rows][:, places].mean(0)
    for leak in LEAKS:
        parts += [data.running_sum(readings, leak)[rows], leak ** data.ages[rows, None]]
    return np.hstack(parts, dtype=float)


class Accuracy(NamedTuple):
    """
    :param real: ``[start, step, column]``, with NaN after the end of a stretch. ``simulated`` has draws first.
    :param errors: ``[step, column]``, of the draws' mean, as a share of the column's standard deviation. For labels
        it is the root of the Brier score, as a share of that of guessing.
    :param noises: The same, if the simulator were the truth.
    :param n_judged: The steps in which an error speaks against the fit. A controller would have undone later ones.
    """

    names: list[str]
    real: np.ndarray
    simulated: np.ndarray
    errors: np.ndarray
    noises: np.ndarray
    n_rows: int
    n_judged: int

    @classmethod
    def of(cls, dynamics: Dynamics, held: np.ndarray, horizon: int = 0, has_reward: bool = True) -> Self:
        data = dynamics.data
        moving = [at for at in range(1, data.n_seen) if np.ptp(data.now[:, at]) > 0 and not data.ended.all()]
        shown = {data.slot(at, -1): data.variables[at] for at in moving}
        if has_reward:
            shown[fitted.REWARD] = Variable("reward")
        are_labels = [not one.is_ordered for one in shown.values()]
        truth = data.read(list(map(Regressor, shown)), np.arange(len(data)))
        truth[data.ended, : len(moving)] = np.nan  # A table does not know what followed.
        stretches = stretches_from(dynamics, held, horizon)
        real = np.where(stretches[..., None] >= 0, truth[stretches], np.nan)
        simulated = simulate(dynamics, stretches, list(shown))

        is_counted = np.isin(stretches, held)[..., None]
        counted = np.where(is_counted, real, np.nan)

        def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            gaps = np.where(are_labels, np.sign(one - other), one - other) ** 2
            with ignoring_warnings(RuntimeWarning):  # A mean of nothing is NaN.
                return np.nanmean(gaps.reshape(-1, *gaps.shape[-2:]), axis=0)

        known = truth[data.usable][:, None]
        spreads = distance(known, dynamics.rng.permutation(known)) / 2 + 1e-300
        noises = distance(simulated + 0 * counted, np.roll(simulated, 1, axis=0)) / 2
        errors = np.maximum(distance(simulated, counted) - noises, noises / N_DRAWS)  # Less cannot be told from 0.
        names = [one.name for one in shown.values()]
        errors, noises = np.sqrt([errors, noises] / spreads)
        return cls(names, real, simulated, errors, noises, len(held), _judged_steps(dynamics))

    def doubts(self) -> Iterator[Doubt]:
        errors, noises = np.sqrt(np.nanmean(np.square([self.errors, self.noises])[:, : self.n_judged], axis=1))
        if (bad := np.flatnonzero(errors > np.maximum(TOLERATED, TIMES_NOISE * noises))).size:
            worst = bad[errors[bad].argmax()]
            yield Doubt(
                f"The simulator predicts badly: on rows that it was not fitted to, it misses {self.names[worst]!r} by "
                f"{errors[worst]:.0%} of that column's spread, where noise explains {noises[worst]:.0%}. Log more "
                "rows, and any reading that drives this one. If the plant changed, keep the rows since then.",
                "poor_fit",
            )

    def __str__(self) -> str:
        steps = sorted({min(step, len(self.errors)) for step in (1, 5, HORIZON, len(self.errors))})
        width = max(map(len, ["column", *self.names]))
        lines = ["column".ljust(width) + "".join(f"{f'{step} step' + 's' * (step > 1):>14}" for step in steps)]
        for name, errors, noises in zip(self.names, self.errors.T, self.noises.T, strict=True):
            cells = (f"{errors[step - 1]:.0%} ({noises[step - 1]:.0%})" for step in steps)
            lines.append(name.ljust(width) + "".join(f"{cell:>14}" for cell in cells))
        heading = (
            f"Errors on {self.n_rows:,} held-out rows, as a share of each column's standard deviation. In brackets "
            "is the error that the simulator's own noise would cause; a good fit is near that."
        )
        return "\n".join([textwrap.fill(heading, 100), "", *lines])

    def draw(self) -> Any:
        """The worst columns, on the longest stretches."""
        from matplotlib.figure import Figure  # Half a second, which `import sb3_tdac` should not cost.

        shown = np.sort(np.argsort(-np.nan_to_num(self.errors - self.noises).mean(0))[:MOST_PANELS])
        lengths = np.isfinite(self.real).any(2).sum(1)
        n_steps = self.real.shape[1]
        longest = np.flatnonzero(lengths == lengths.max())
        starts = longest[np.unique(np.linspace(0, len(longest) - 1, max(N_SHOWN, 40 // n_steps)).astype(int))]
        figure = Figure(figsize=(9, 0.9 + 1.6 * max(len(shown), 1)), layout="constrained")
        for axes, column in zip(figure.subplots(max(len(shown), 1), squeeze=False)[:, 0], shown, strict=False):
            for index, start in enumerate(starts):
                times = index * (n_steps + 1) + np.arange(1, n_steps + 1)
                draws = axes.plot(times, self.simulated[:, start, :, column].T, ".-", c="#0072B2", alpha=0.4, ms=2)
                (logged,) = axes.plot(times, self.real[start, :, column], ".-", color="black")
            axes.set_ylabel(self.names[column], parse_math=False)
            axes.set_xticks([])
            axes.spines[["top", "right"]].set_visible(False)
            if column == shown[0]:
                figure.legend([logged, draws[0]], ["logged", "simulated"], loc="outside lower center", ncols=2)
        figure.suptitle(f"Held-out stretches of {n_steps} steps, each simulated from its start with the logged actions")
        return figure


def _judged_steps(dynamics: Dynamics) -> int:
    return max(LONG_HORIZON if dynamics.is_open_loop else HORIZON, 2 * dynamics.history)


def stretches_from(dynamics: Dynamics, rows: np.ndarray, horizon: int = 0) -> np.ndarray:
    """``[start, step]``: runs from some of the rows and on through any, with -1 after a break. Most have none."""
    data = dynamics.data
    ends = np.flatnonzero(~data.continues)
    rows = rows[data.knows_past(rows, dynamics.depth, 0.5)]
    lengths = ends[ends.searchsorted(rows)] + 1 - rows
    steps = np.arange(int(min(max(horizon, _judged_steps(dynamics)), np.quantile(lengths, 0.75))))
    places = some(np.flatnonzero(2 * lengths >= len(steps)), N_STARTS, dynamics.rng)
    return np.where(steps < lengths[places, None], rows[places, None] + steps, -1)


def simulate(dynamics: Dynamics, stretches: np.ndarray, slots: list[int]) -> np.ndarray:
    """``[draw, start, step, slot]``, under the logged actions."""
    data = dynamics.data
    env = Blueprint(dynamics).make(1).unwrapped
    simulated = np.full((N_DRAWS, *stretches.shape, len(slots)), np.nan)
    env.reset(seed=int(dynamics.rng.integers(2**31)))
    states = data.states(stretches[:, 0], len(env.state))
    for start, rows in enumerate(stretches):
        actions = ActionRows(env.action_space).actions(data.now[rows[rows >= 0], data.n_seen :])
        for draw in simulated:
            env.reset()
            env.state[data.means_at :] = states[start]
            for step, action in enumerate(actions):
                env.step(action)
                draw[start, step] = env.state[slots]
    return simulated
