"""All that it takes to make a fitted simulator in any process: the ``params`` that :mod:`tdac_envs.fitted` runs."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from gymnasium.wrappers import TimeLimit
from numpy.typing import ArrayLike

from sb3_tdac.evaluation.intervals.sample import some
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.fitting.dynamics import Dynamics
from sb3_tdac.fitting.equations import Equation
from sb3_tdac.logs.support import ActionRegion
from tdac_envs import CompiledEnv, fitted

UNSUPPORTED, THINNESS = "unsupported", "1 / rows like it"  # our numbers in `info`
MOST_STARTS = 2000
READING_MARGIN, ACTION_MARGIN = 0.2, 0.05  # of a number's logged range: how far past it counts as supported
PENALTY = 0.25  # standard deviations of the reward, at twice the distance that the log supports


class Blueprint:
    """:ivar arguments: Those of ``CompiledEnv``, but for ``params``."""

    def __init__(self, dynamics: Dynamics) -> None:
        data = dynamics.data
        state_size = data.slot(0, max(dynamics.depth, 1) + 1)
        self.params = _pack(dynamics, state_size)
        self.arguments: dict[str, Any] = {
            "reset": fitted.reset,
            "step": fitted.step,
            "observe": fitted.observe,
            "action_mask": fitted.action_mask if data.masks.size else None,
            "observation_space": data.observation_space,
            "action_space": data.action_space,
            "state_size": state_size,
            "info": [*data.info_names, UNSUPPORTED, THINNESS],
        }

    def switched(self, switches: dict[int, float]) -> Self:
        """A copy, with other values for some of the header's switches."""
        other = copy.copy(self)
        other.params = self.params.copy()
        other.params[list(switches)] = list(switches.values())
        return other

    def make(self, horizon: int) -> Any:
        return TimeLimit(CompiledEnv(params=self.params, **self.arguments), horizon)


def _pack(dynamics: Dynamics, state_size: int) -> np.ndarray:
    """A header, and then the tables that it points to."""
    data = dynamics.data
    tables = [header := np.zeros(fitted.HEADER)]
    size = len(header)

    def add(numbers: ArrayLike) -> int:
        nonlocal size
        tables.append(np.ravel(numbers))
        size += len(tables[-1])
        return size - len(tables[-1])

    records = np.array([_record(dynamics, equation, add) for equation in dynamics.clones + dynamics.equations])
    n_labels = [clone.variable.n_labels for clone in dynamics.clones]
    records[: len(n_labels), fitted.FLAGS_AT] = np.cumsum(n_labels) - n_labels if data.masks.size else -1
    starts = some(_start_rows(dynamics), MOST_STARTS, dynamics.rng)
    angles = _angles(data)
    entries = {
        fitted.ONLY_MEMBER: -1,
        fitted.PENALTY: PENALTY * data.values(fitted.REWARD, dynamics.rows).std(),
        fitted.BOLD_ABOVE: np.inf,
        fitted.N_MEMBERS: dynamics.n_members,
        fitted.N_EQUATIONS: len(records),
        fitted.N_CLONES: len(dynamics.clones),
        fitted.EQUATIONS_AT: add(records),
        fitted.WIDTH: data.width,
        fitted.N_INFOS: len(data.info_names),
        fitted.MEANS_AT: data.means_at,
        fitted.FRAMES_AT: data.frames_at,
        fitted.SHOWN_AT: add([(data.slot(place), label) for place, label in data.shown]),
        fitted.STARTS_AT: add(data.states(starts, state_size)),
        fitted.N_STARTS: len(starts),
        fitted.MASKS_AT: add(data.masks),
        fitted.N_FLAGS: data.masks.shape[1],
        fitted.ANGLES_AT: add(angles),
        fitted.N_ANGLES: len(angles),
    }
    if 1 < len(dynamics.clones) <= fitted.MOST_INPUTS:
        region = ActionRegion(data.now[dynamics.ranging_rows, data.n_seen :], dynamics.rng)
        entries[fitted.REGION_AT] = add(np.vstack([region.matrix, region.centres]))
        entries[fitted.N_CENTRES] = len(region.centres)
    header[list(entries)] = list(entries.values())
    return np.concatenate(tables)


def _start_rows(dynamics: Dynamics) -> np.ndarray:
    """Where the log's episodes began if there are many, and otherwise any row whose past is known."""
    data = dynamics.data
    rows = dynamics.rows
    if data.has_many_episodes and (starts := rows[data.steps.starts[rows]]).size:
        return starts
    return rows[data.knows_past(rows, dynamics.depth, 0.5)]


def _angles(data: Dataset) -> np.ndarray:
    """The next slots of each cosine and sine. Small errors would carry them off their circle, into the unknown."""
    squares = data.now[data.usable, : data.n_seen][:: len(data) // 200 + 1] ** 2
    is_amount = ((squares > 0) & (squares < 1)).any(0) & (np.ptp(squares, axis=0) > 0.1)
    are_pairs = (np.abs(squares[:, :, None] + squares[:, None] - 1) < 1e-3).all(0) & is_amount
    return data.slot(0, -1) + np.argwhere(np.triu(are_pairs, 1))


def _record(dynamics: Dynamics, equation: Equation, add: Callable[[ArrayLike], int]) -> np.ndarray:
    data = dynamics.data
    tree = equation.tree
    lag = data.lag_of(equation.slot)
    seen = equation.values
    if lag in (-1, 0):  # a reading or an action
        seen = np.append(seen, data.now[dynamics.ranging_rows, data.place_of(equation.slot)])
    span = np.ptp(seen) or abs(seen[0]) or 1
    evidence: float = len(equation.rows)
    if equation.kind != fitted.CHANCE:
        evidence = equation.residuals @ equation.residuals + 1e-6 * span**2
    if equation.is_tied:  # The region of the logged actions holds a policy to the tie.
        evidence = 1e300
    inputs = np.array([(one.slot, one.label, 0, fitted.ZERO, 0, 0) for one in equation.inputs], float).reshape(-1, 6)
    for row, one in zip(inputs, equation.inputs, strict=True):
        if one.times:
            row[2:] = data.centre(one), one.times.slot, one.times.label, data.centre(one.times)
    tested = np.array([*(one[:2] for one in tree.inputs), (fitted.ZERO, np.nan)])[tree.nodes[:, 0].astype(int)]
    pools = [(add(values), len(values), mean) for member in equation.pools for values, mean in member]
    entries = {
        fitted.SLOT: equation.slot,
        fitted.KIND: equation.kind,
        fitted.WHEN: equation.when[0],
        fitted.WHEN_VALUE: equation.when[1],
        fitted.BASE: equation.base,
        fitted.CENTRE: equation.centre,
        fitted.SCALE: equation.scale,
        fitted.LOW: equation.bounds[0],
        fitted.HIGH: equation.bounds[1],
        fitted.SEEN_LOW: seen.min(),
        fitted.SEEN_HIGH: seen.max(),
        fitted.MARGIN: span * (ACTION_MARGIN if lag == 0 else READING_MARGIN),
        fitted.EVIDENCE: evidence,
        fitted.N_INPUTS: len(inputs),
        fitted.N_NONLINEAR: equation.curves[0].n_nonlinear,
        fitted.N_UNITS: equation.curves[0].n_units,
        fitted.INPUTS_AT: add(np.hstack([inputs, equation.scaling.T])),
        fitted.WEIGHTS_AT: add([curve.weights for curve in equation.curves]),
        fitted.NODES_AT: add(np.hstack([tested, tree.nodes[:, 1:]])),
        fitted.N_LEAVES: tree.n_leaves,
        fitted.POOLS_AT: add(pools),
    }
    if lag == 0 and equation.kind == fitted.LABEL:
        counts = np.zeros((tree.n_leaves, equation.variable.n_labels))
        np.add.at(counts, (equation.leaves, (equation.values - equation.bounds[0]).astype(int)), 1)
        entries[fitted.COUNTS_AT] = add(counts)
    record = np.zeros(fitted.RECORD)
    record[list(entries)] = list(entries.values())
    return record
