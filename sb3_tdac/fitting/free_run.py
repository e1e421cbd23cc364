"""
Fitting the readings to their error over many steps, for a log whose actions were chosen in open loop.

A slow plant moves less in a step than its sensors' noise, so the best fit one step ahead may drift far off in a
hundred. Here a dense ARX model is run freely from many starts, with the logged actions, and Levenberg and Marquardt's
method lowers the error of those runs. Under feedback that would be biased: later actions then carry the very noise
that is to be predicted.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.checks import LONG_HORIZON, Accuracy
from sb3_tdac.fitting.curves import Curve
from sb3_tdac.fitting.dataset import Dataset, Regressor
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.fitting.equations import Equation, scaling_of
from sb3_tdac.fitting.trees import Tree
from tdac_envs.fitted import MOST_INPUTS

MOST_LAGS, MOST_WEIGHTS = 16, 260  # the latter of all the readings together
N_STARTS, MOST_ROWS = 40, 4000  # of long runs; short ones have more starts, and so many steps in all
N_UNITS, UNITS_LAG = 5, 3  # The units see the present, and the readings so many steps ago.
DECAY, UNITS_DECAY = 0.1, 1.0
N_AVERAGED = 3
FAR = 0.7  # The fit one step ahead stays only if its error in free run is below this share of the other's.
SECONDS_FOR_UNITS = 15  # about what trying them takes


def fit_dynamics(data: Dataset, rows: np.ndarray, n_members: int, seconds: float, *more: Any, **named: Any) -> Dynamics:
    """``Dynamics`` with these arguments, whose readings are fitted again in free run if that is sound and no worse."""
    dynamics = Dynamics(data, rows, n_members, seconds, *more, **named)
    readings = dynamics.inexact_amounts()
    if not dynamics.is_open_loop or not readings:
        return dynamics
    runs = FreeRuns(dynamics, readings)
    if runs.n_lags <= UNITS_LAG:
        return dynamics
    refitted = copy.copy(dynamics)
    refitted.history = max(dynamics.history, 1)
    new = {equation.slot: equation for equation in runs.equations(may_have_units=seconds >= SECONDS_FOR_UNITS)}
    refitted.equations = [new.get(equation.slot, equation) for equation in dynamics.equations]
    return dynamics if _error(dynamics) < FAR * _error(refitted) else refitted


def _error(dynamics: Dynamics) -> float:
    errors = Accuracy.of(dynamics, Blueprint(dynamics), dynamics.rows, has_reward=False).errors
    return np.sqrt(np.nanmean(errors**2))


class FreeRuns:
    """A *model* is a curve for each of the readings. It gives their scaled change, from inputs that they all share."""

    def __init__(self, dynamics: Dynamics, readings: list[Equation]) -> None:
        self.dynamics = dynamics
        self.data = data = dynamics.data
        places = [data.place_of(equation.slot) for equation in readings]
        actions = dynamics.regressors([clone.slot for clone in dynamics.clones], few=True)
        late = [one for reading in readings for one in reading.inputs if not one.times and data.is_action(one.slot)]
        most_inputs = min(MOST_WEIGHTS // len(places), MOST_INPUTS - len(late))
        self.n_lags = min(MOST_LAGS, most_inputs // (len(places) + len(actions)))
        own = [[Regressor(data.slot(place, lag)) for place in places] for lag in range(max(self.n_lags, UNITS_LAG + 1))]
        nonlinear = own[0] + own[UNITS_LAG] + actions
        earlier = [one._replace(slot=one.slot + lag * data.width) for lag in range(self.n_lags) for one in actions]
        inputs = list(dict.fromkeys([*nonlinear, *(one for frame in own for one in frame), *earlier, *late]))
        self._fed_back = [inputs.index(one) for frame in own for one in frame]
        self._logged = data.read(inputs, np.arange(len(data)))
        self._scaling = scaling_of(self._logged[dynamics.rows])
        self._truth = data.following[:, places]
        self._scales = (self._truth - data.now[:, places])[readings[0].rows].std(0)
        self._spreads = self._truth[readings[0].rows].std(0)
        self._bounds = np.transpose([equation.bounds for equation in readings])
        self._flat = [Curve.flat(len(inputs), len(nonlinear))] * len(places)
        self._blanks = [
            replace(reading, inputs=inputs, scaling=self._scaling, centre=0.0, scale=scale, base=data.slot(place))
            for reading, place, scale in zip(readings, places, self._scales, strict=True)
        ]
        breaks = np.flatnonzero(~data.continues)
        self._last_rows = breaks[breaks.searchsorted(np.arange(len(data)))]  # of each row's stretch
        self._weights = np.zeros(len(data))
        self._weights[readings[0].rows] = 1

    def equations(self, may_have_units: bool) -> list[Equation]:
        line = self._line(self._weights)
        has_units = may_have_units and self._units_help()
        members = []
        for resample in self.dynamics.fitter.resamples:
            weights = self._weights * resample[self.data.units]
            members.append(self._with_units(line, weights) if has_units else self._trained(line, weights, 4))
        for equation, curves in zip(self._blanks, zip(*members, strict=True), strict=True):
            equation.curves = curves
            equation.target = equation.values - self.data.values(equation.base, equation.rows)
            equation.tree = Tree.stump()
            self.dynamics.fitter.add_noise(equation, may_shift=False)
        return self._blanks

    def _line(self, weights: np.ndarray) -> list[Curve]:
        """Short runs first, since a long one may run away from a poor start."""
        model = self._flat
        for horizon in 1, 10:
            model = self._trained(model, weights, 4, horizon)
        return self._trained(model, weights, 12)

    def _with_units(self, line: list[Curve], weights: np.ndarray) -> list[Curve]:
        x = self._scaled(self._logged[weights > 0])
        return self._trained([curve.grown(N_UNITS, x, self.dynamics.rng) for curve in line], weights, 20)

    def _units_help(self) -> bool:
        """
        Rows among the fitted ones cannot show an overfit over many steps, so whole thirds are held out in turn. One
        fit with units owes much to its random start, so a few are averaged, as the members will be.
        """
        thirds = 3 * np.arange(len(self.data)) // len(self.data)
        ratios = []
        for third in 2, 0:
            held = self._weights * (thirds == third)
            if not held.any() or not (weights := self._weights - held).any():
                return False
            line = self._line(weights)
            errors = [self._errors(self._with_units(line, weights), held)[0] for _ in range(N_AVERAGED)]
            ratios.append(np.linalg.norm(np.mean(errors, axis=0)) / np.linalg.norm(self._errors(line, held)[0]))
            if sum(ratios) > 2:  # Their mean will be over 1.
                return False
        return True

    def _trained(
        self, model: list[Curve], weights: np.ndarray, n_steps: int, horizon: int = LONG_HORIZON
    ) -> list[Curve]:
        decays = np.tile(np.repeat([DECAY, UNITS_DECAY], [model[0].line.size, model[0].units.size]), len(model))
        n_numbers = np.count_nonzero(weights) * len(model)
        damping = 1e-7
        for _ in range(n_steps):
            errors, slopes = self._errors(model, weights, horizon, with_slopes=True)
            vector = np.concatenate([curve.vector for curve in model])
            variance = errors @ errors / n_numbers + 1e-300
            hessian = slopes.T @ slopes / variance
            descent = errors @ slopes / variance - decays * vector
            for _ in range(8):
                step = np.linalg.solve(hessian + np.diag(decays + damping * np.diag(hessian).mean()), descent)
                tried = list(map(Curve.moved, model, np.split(step, len(model))))
                new = self._errors(tried, weights, horizon)[0]
                if new @ new / variance + decays @ (vector + step) ** 2 < n_numbers + decays @ vector**2:
                    model = tried
                    damping /= 10
                    break
                damping *= 10
            else:
                break
        return model

    def _scaled(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self._scaling[0]) * self._scaling[1]

    def _errors(
        self, model: Sequence[Curve], weights: np.ndarray, horizon: int = LONG_HORIZON, with_slopes: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        The weighted errors at every step of every run, and ``[error, weight]`` the slopes of the predictions.

        :param weights: One for each row of the log. A run goes through rows that have none, which add no error.
        """
        counted = np.flatnonzero(weights)
        starts = counted[:: -(-len(counted) // max(N_STARTS, MOST_ROWS // horizon))]
        rows = starts + np.arange(horizon)[:, None]
        is_inside = rows <= self._last_rows[starts]
        rows = np.minimum(rows, self._last_rows[starts])
        n_readings = len(model)
        n_weights = len(model[0].vector) if with_slopes else 0
        past = self._logged[starts][:, self._fed_back]  # the readings, newest first
        past_slopes = np.zeros((*past.shape, n_readings * n_weights))
        predictions = np.empty((*rows.shape, n_readings))
        slopes = np.empty((*predictions.shape, n_readings * n_weights))
        for at, predicted, new_slopes in zip(rows, predictions, slopes, strict=True):
            inputs = self._logged[at]
            inputs[:, self._fed_back] = past
            x = self._scaled(inputs)
            unbounded = past[:, :n_readings] + self._scales * np.column_stack([curve(x) for curve in model])
            predicted[:] = unbounded.clip(*self._bounds)
            past = np.hstack([predicted, past[:, :-n_readings]])
            if with_slopes:
                by_past = np.stack([curve.gradient(x) * self._scaling[1] for curve in model], 1)[:, :, self._fed_back]
                changes = by_past @ past_slopes
                for index, curve in enumerate(model):
                    changes[:, index, index * n_weights : (index + 1) * n_weights] += curve.slopes(x, 1.0).T
                new_slopes[:] = past_slopes[:, :n_readings] + self._scales[:, None] * changes
                new_slopes[predicted != unbounded] = 0
                past_slopes = np.hstack([new_slopes, past_slopes[:, :-n_readings]])
        factors = np.sqrt(weights[rows] * is_inside)[..., None] / self._spreads
        errors = (factors * (self._truth[rows] - predictions)).ravel()
        return errors, (factors[..., None] * slopes).reshape(len(errors), n_readings * n_weights)
