"""
A dense ARX model of the readings, which competes with the sparse equations by its error in free run.

A slow plant moves less in a step than its sensors' noise. No single lag is then clearly needed, and the best fit one
step ahead may drift far off in a hundred. So after a test in open loop, the dense model is run freely from many starts
with the logged actions, and is trained on the error of those runs. Under feedback that would be biased, since later
actions carry the very noise that is to be predicted. It is then trained one step ahead.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sb3_tdac.fitting.checks import LONG_HORIZON, simulate, stretches_from
from sb3_tdac.fitting.curves import Curve, train
from sb3_tdac.fitting.dataset import Dataset, Regressor
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.fitting.equations import Equation, scaling_of
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import MOST_INPUTS, ZERO

MOST_LAGS, MOST_WEIGHTS = 16, 260  # the latter of all the readings together
N_STARTS, MOST_ROWS = 40, 4000  # of long runs; short ones have more starts, and so many steps in all
N_UNITS, UNITS_LAG = 5, 3  # The units see the present, and the readings so many steps ago.
DECAY, DAMPING = 0.1, 1e-7
N_AVERAGED = 3
CLEARLY = 0.5  # of the other fit's error
SECONDS_FOR_UNITS = 6  # about what trying them takes


def fit_dynamics(data: Dataset, rows: np.ndarray, n_members: int, seconds: float, *more: Any, **named: Any) -> Dynamics:
    """``Dynamics`` with these arguments. In open loop the dense model stays unless clearly worse, else the sparse."""
    sparse = Dynamics(data, rows, n_members, seconds, *more, **named)
    readings = [one for one in sparse.inexact_amounts() if one.base != ZERO]  # The others are not slow.
    if not readings or data.has_many_episodes or (model := DenseModel(sparse, readings)).n_lags <= UNITS_LAG:
        return sparse
    dense = copy.copy(sparse)
    dense.history = max(sparse.history, 1)
    new = {equation.slot: equation for equation in model.equations(may_have_units=seconds >= SECONDS_FOR_UNITS)}
    dense.equations = [new.get(equation.slot, equation) for equation in sparse.equations]
    usual, other = (dense, sparse) if sparse.is_open_loop else (sparse, dense)
    stretches = stretches_from(dense, dense.rows)
    return other if model.error_of(other, stretches) < CLEARLY * model.error_of(usual, stretches) else usual


class DenseModel:
    """Its curve has an output for each of the readings: their scaled change, from inputs that they all share."""

    def __init__(self, dynamics: Dynamics, readings: list[Equation]) -> None:
        self.dynamics = dynamics
        self.readings = readings
        self.data = data = dynamics.data
        self.places = places = [data.place_of(equation.slot) for equation in readings]
        actions = dynamics.regressors([clone.slot for clone in dynamics.clones], few=True)
        # Other readings and late actions are inputs where the sparse equations need them.
        needed = (one for reading in readings for one in reading.inputs if data.lag_of(one.slot) >= 0)
        others = [one for one in dict.fromkeys(needed) if not one.times and data.place_of(one.slot) not in places]
        most_inputs = min(MOST_WEIGHTS // len(places), MOST_INPUTS - len(others))
        self.n_lags = min(MOST_LAGS, most_inputs // (len(places) + len(actions)), len(dynamics.rows) // 10)
        own = [Regressor(data.slot(place, lag)) for lag in range(self.n_lags) for place in places]
        nonlinear = own[: len(places)] + own[UNITS_LAG * len(places) :][: len(places)] + actions
        earlier = [one._replace(slot=one.slot + lag * data.width) for lag in range(self.n_lags) for one in actions]
        self.inputs = list(dict.fromkeys([*nonlinear, *own, *earlier, *others]))
        self.fed_back = [self.inputs.index(one) for one in own]
        self.logged = data.read(self.inputs, np.arange(len(data)))
        self.scaling = scaling_of(self.logged[dynamics.rows])
        self.truth = data.following[:, places]
        self.scales = (self.truth - data.now[:, places])[readings[0].rows].std(0) + 1e-300
        self.spreads = self.truth[readings[0].rows].std(0) + 1e-300
        self.bounds = np.transpose([equation.bounds for equation in readings])
        self.flat = Curve.linear(np.zeros((len(places), 1 + len(self.inputs))), len(nonlinear), DECAY)
        self.horizon = LONG_HORIZON if dynamics.is_open_loop else 1
        breaks = np.flatnonzero(~data.continues)
        self.last_rows = breaks[breaks.searchsorted(np.arange(len(data)))]  # of each row's stretch

    def equations(self, may_have_units: bool) -> list[Equation]:
        data = self.data
        fitter = self.dynamics.fitter
        weights = np.bincount(self.readings[0].rows, minlength=len(data))
        line = self._line(weights)
        has_units = may_have_units and self.horizon > 1 and self._units_help(weights)
        members = [self._refined(line, weights * own[data.units], has_units) for own in fitter.resamples]
        equations = []
        for index, (reading, place) in enumerate(zip(self.readings, self.places, strict=True)):
            equation = replace(reading, inputs=self.inputs, scaling=self.scaling, centre=0.0, base=data.slot(place))
            equation.scale = self.scales[index]
            equation.curves = [member._replace(weights=member.weights[index]) for member in members]
            equation.target = equation.values - data.now[equation.rows, place]
            equation.tree = Tree.stump()
            fitter.add_noise(equation, may_shift=False)
            equations.append(equation)
        return equations

    def _line(self, weights: np.ndarray) -> Curve:
        """Short runs first, since a long one may run away from a poor start."""
        curve = self.flat
        for horizon, n_steps in (1, 4), (10, 4), (LONG_HORIZON, 12):
            if horizon <= self.horizon:
                curve = train(curve, FreeRuns(self, weights, horizon), n_steps)
        return curve

    def _refined(self, line: Curve, weights: np.ndarray, with_units: bool) -> Curve:
        runs = FreeRuns(self, weights, self.horizon)
        if not with_units:
            return train(line, runs, 4)
        start = line.grown(N_UNITS, self.scaled(self.logged[weights > 0]), self.dynamics.rng)
        return train(start, runs, 20, damping=DAMPING)

    def _units_help(self, weights: np.ndarray) -> bool:
        """
        Rows among the fitted ones cannot show an overfit over many steps, so whole thirds are held out in turn. One
        fit with units owes much to its random start, so a few are averaged, as the members will be.
        """
        thirds = 3 * np.arange(len(weights)) // len(weights)
        ratios = []
        for third in 2, 0:
            held = weights * (thirds == third)
            if not held.any() or not (rest := weights - held).any():
                return False
            runs = FreeRuns(self, held, self.horizon)
            line = self._line(rest)
            errors = np.mean([runs.run(self._refined(line, rest, True))[1] for _ in range(N_AVERAGED)], axis=0)
            ratios.append(np.sqrt(errors @ errors / runs.loss(line)))
            if sum(ratios) > 2:  # Their mean will be over 1.
                return False
        return True

    def error_of(self, dynamics: Dynamics, stretches: np.ndarray) -> float:
        simulated = simulate(dynamics, stretches, [reading.slot for reading in self.readings]).mean(0)
        return np.sqrt(np.nanmean(np.square((simulated - self.truth[stretches]) / self.spreads)))

    def scaled(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self.scaling[0]) * self.scaling[1]


class FreeRuns(NamedTuple):
    """
    The error at every step of runs that start from logged rows.

    :param weights: One for each row of the log. A run goes through rows that have none, which add no error.
    """

    model: DenseModel
    weights: np.ndarray
    horizon: int

    def loss(self, curve: Curve) -> float:
        return np.square(self.run(curve)[1]).sum()

    def linearised(self, curve: Curve) -> tuple[np.ndarray, np.ndarray, float]:
        """Runs overlap, so the variance counts each logged number once."""
        slopes, errors = self.run(curve, with_slopes=True)
        return slopes, errors, errors @ errors / np.count_nonzero(self.weights) / len(curve.weights) + 1e-300

    def run(self, curve: Curve, with_slopes: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Time runs backwards through the tables, so that the lags of a step are a slice."""
        model, weights, horizon = self
        counted = np.flatnonzero(weights)
        starts = counted[:: -(-len(counted) // max(N_STARTS, MOST_ROWS // horizon)), None]
        wanted = starts + np.arange(horizon)[::-1]
        rows = np.minimum(wanted, model.last_rows[starts])
        n_readings = len(curve.weights)
        n_weights = curve.weights.size if with_slopes else 0
        readings = np.zeros((len(rows), horizon + model.n_lags, n_readings))
        readings[:, horizon:] = model.logged[starts, model.fed_back].reshape(len(rows), -1, n_readings)
        slopes = np.zeros((*readings.shape, n_weights))
        for step in reversed(range(horizon)):
            lags = slice(step + 1, step + 1 + model.n_lags)
            inputs = model.logged[rows[:, step]]
            inputs[:, model.fed_back] = readings[:, lags].reshape(len(rows), -1)
            x = model.scaled(inputs)
            unbounded = readings[:, step + 1] + model.scales * curve(x).T
            readings[:, step] = unbounded.clip(*model.bounds)
            if with_slopes:
                changes = self._slopes(curve, x, slopes[:, lags].reshape(len(rows), -1, n_weights))
                slopes[:, step] = slopes[:, step + 1] + model.scales[:, None] * changes
                slopes[:, step][readings[:, step] != unbounded] = 0
        factors = np.sqrt(weights[rows] * (rows == wanted))[..., None] / model.spreads
        errors = (factors * (model.truth[rows] - readings[:, :horizon])).ravel()
        return (factors[..., None] * slopes[:, :horizon]).reshape(len(errors), n_weights).T, errors

    def _slopes(self, curve: Curve, x: np.ndarray, of_lags: np.ndarray) -> np.ndarray:
        """``[run, reading, weight]``: of the curve, both directly and through the readings that are fed back."""
        by_weights, by_sums = curve.slopes(x)
        by_inputs = np.tile(curve.line[:, 1:], (len(x), 1, 1))
        by_inputs[..., : curve.n_nonlinear] += np.einsum("ouk,oui->koi", by_sums, curve.units[..., 2:])
        slopes = (by_inputs * self.model.scaling[1])[..., self.model.fed_back] @ of_lags
        for output, own in enumerate(by_weights):
            slopes[:, output, output * len(own) : (output + 1) * len(own)] += own.T
        return slopes
