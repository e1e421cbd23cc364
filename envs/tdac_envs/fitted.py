"""
The functions of a simulator that was fitted to a log. They are the same for every log, and ``params`` is the model.

A step runs a list of *equations*. Each draws one number of the state from others: a curve gives its mean, and a tree
finds the logged rows whose residuals serve as its noise. The first equations stand for the logged policy. The last part
of the state is a row of *frames*, each with a mask, an observation and an action: the next, the present, and the past.
In place of an action, the next frame has the action's *move*: its change from the step before.

The model is one vector with named places, and not records, since :func:`advance` is also compiled together with a
user's formula for the reward, and so keeps to what a ``CompiledEnv``'s functions may do.
"""

import math

import numpy as np
from numpy import ndarray

from tdac_envs.compiler.jit import helper

# The start of `params`. The first six are switches, and a name that ends in _AT is a place.
ONLY_MEMBER, DRIVER, STOPPING, QUIET_REWARD, PENALTY, BOLD_ABOVE = range(6)
N_MEMBERS, N_EQUATIONS, N_CLONES, EQUATIONS_AT, WIDTH, N_INFOS, MEANS_AT, FRAMES_AT = range(6, 14)
SHOWN_AT, STARTS_AT, N_STARTS, MASKS_AT, N_FLAGS, ANGLES_AT, N_ANGLES, REGION_AT, N_CENTRES, HEADER = range(14, 24)
GIVEN, LOGGED, STEADY = range(3)  # drivers: the given action, the logged policy, and that policy without its noise
# An equation's record. It runs if the slot WHEN holds WHEN_VALUE, and adds its draw to the slot BASE.
SLOT, KIND, WHEN, WHEN_VALUE, BASE, CENTRE, SCALE, LOW, HIGH, SEEN_LOW, SEEN_HIGH, MARGIN, EVIDENCE = range(13)
N_INPUTS, N_NONLINEAR, N_UNITS, INPUTS_AT, WEIGHTS_AT, NODES_AT, N_LEAVES, POOLS_AT, COUNTS_AT, FLAGS_AT = range(13, 23)
RECORD = 23
AMOUNT, WHOLE, CHANCE, LABEL = range(4)  # A chance is that of HIGH, rather than LOW.
# The start of the state. After the log's own named numbers come two of ours: whether the step was unsupported, and one
# over the number of rows that speak for its action.
MOST_INPUTS = 96
ZERO, MEMBER, MEAN, MOVES, ENDED, REWARD, INFOS = range(MOST_INPUTS, MOST_INPUTS + 7)
RATES = (1 / 8, 1 / 32, 1 / 128)  # of the running means of a frame
SWING_RATE = 1 / 32  # of one more, which is that of the size of each reading's changes

# A step's novelty is 1 at the edge of what the log supports.
ENOUGH_ROWS = 5.0  # that speak for an action
AGREEMENT = 0.5  # of an equation's scale, by which two members may differ
UNSUPPORTED, FAR = 1.5, 5.0
BOLD_SHARE = 0.1  # of the penalty for new readings, in a step whose reward is over BOLD_ABOVE


@helper
def _read(state: ndarray, params: ndarray, at: int) -> float:
    """A slot's number, or whether it holds a label."""
    value = state[int(params[at])]
    label = params[at + 1]
    if math.isnan(label):
        return value
    return 1.0 if value == label else 0.0


@helper
def _curve(state: ndarray, params: ndarray, record: int, member: int) -> float:
    """Of the inputs that lie at the start of the state."""
    n_inputs = int(params[record + N_INPUTS])
    n_nonlinear = int(params[record + N_NONLINEAR])
    n_units = int(params[record + N_UNITS])
    at = int(params[record + WEIGHTS_AT]) + member * (1 + n_inputs + n_units * (n_nonlinear + 2))
    total = params[at]
    for i in range(n_inputs):
        total += params[at + 1 + i] * state[i]
    at += 1 + n_inputs
    for _ in range(n_units):
        z = params[at + 1]
        for i in range(n_nonlinear):
            z += params[at + 2 + i] * state[i]
        total += params[at] * math.sqrt(1 + z * z)
        at += n_nonlinear + 2
    return total


@helper
def _look(state: ndarray, params: ndarray, record: int) -> int:
    """Put the equation's inputs and its curve into the state, and return its leaf."""
    at = int(params[record + INPUTS_AT])
    for i in range(int(params[record + N_INPUTS])):
        value = _read(state, params, at) - params[at + 2]
        if params[at + 3] != ZERO:  # a product
            value *= _read(state, params, at + 3) - params[at + 5]
        state[i] = (value - params[at + 6]) * params[at + 7]
        at += 8
    state[MEAN] = _curve(state, params, record, int(state[MEMBER]))
    root = int(params[record + NODES_AT])
    at = root
    while params[at + 3] >= 0:
        at = root + 5 * int(params[at + 3] if _read(state, params, at) <= params[at + 2] else params[at + 4])
    return int(params[at + 4])


@helper
def _value(state: ndarray, params: ndarray, record: int, leaf: int, quantile: float) -> float:
    """Before any rounding. A negative quantile asks for the mean."""
    at = int(params[record + POOLS_AT]) + 3 * (int(state[MEMBER]) * int(params[record + N_LEAVES]) + leaf)
    noise = params[at + 2] if quantile < 0 else params[int(params[at]) + int(quantile * params[at + 1])]
    mean = state[MEAN]
    if params[record + KIND] == CHANCE:
        return 0.5 + 0.5 * math.tanh(mean / 2) if params[record + SCALE] > 0 else params[at + 2]
    mean = state[int(params[record + BASE])] + params[record + CENTRE] + params[record + SCALE] * mean
    return noise + (min(max(mean, params[record + LOW]), params[record + HIGH]) if params[record + SCALE] > 0 else mean)


@helper
def _settled(params: ndarray, record: int, value: float, draw: float) -> float:
    """Rounding at random keeps the mean."""
    if params[record + KIND] == CHANCE:
        return params[record + HIGH] if draw < value else params[record + LOW]
    if params[record + KIND] == WHOLE:
        value = float(math.floor(value + 0.02 + 0.96 * draw))
    return min(max(value, params[record + LOW]), params[record + HIGH])


@helper
def _beyond(params: ndarray, record: int, value: float) -> float:
    return max(params[record + SEEN_LOW] - value, value - params[record + SEEN_HIGH], 0.0) / params[record + MARGIN]


@helper
def _flags_at(state: ndarray, params: ndarray) -> int:
    """The present mask, whose number is the first of a frame."""
    return int(params[MASKS_AT] + state[int(params[FRAMES_AT] + params[WIDTH])] * params[N_FLAGS])


@helper
def _allowed(state: ndarray, params: ndarray, record: int, value: float) -> float:
    at = _flags_at(state, params) + int(params[record + FLAGS_AT])
    low = params[record + LOW]
    best = value
    distance = math.inf
    for i in range(int(params[record + HIGH] - low) + 1):
        if params[at + i] > 0 and abs(low + i - value) < distance:
            best = low + i
            distance = abs(low + i - value)
    return best


@helper
def _take(state: ndarray, params: ndarray, record: int, given: float, quantile: float, draw: float) -> float:
    """Enter one number of the action, and return one over the number of rows that speak for it."""
    leaf = _look(state, params, record)
    kind = params[record + KIND]
    low = params[record + LOW]
    usual = _value(state, params, record, leaf, -1.0)
    n_labels = int(params[record + HIGH] - low) + 1
    if params[DRIVER] == LOGGED:
        given = _settled(params, record, _value(state, params, record, leaf, quantile), draw)
    elif params[DRIVER] == STEADY:
        given = _settled(params, record, usual if kind == LABEL else _value(state, params, record, leaf, 0.5), 0.5)
    if params[DRIVER] != GIVEN and params[record + FLAGS_AT] >= 0:
        given = _allowed(state, params, record, given)
    given = min(max(given, low), params[record + HIGH])
    slot = int(params[record + SLOT])
    width = int(params[WIDTH])
    state[slot] = given
    state[slot - width] = given - state[slot + width]
    if kind == LABEL:
        return 1 / (0.5 + params[int(params[record + COUNTS_AT]) + leaf * n_labels + int(given - low)])
    if kind == CHANCE:
        return 1 / (0.5 + params[record + EVIDENCE] * (usual if given > low else 1 - usual))
    return (given - usual) * (given - usual) / params[record + EVIDENCE]


@helper
def _draw(state: ndarray, params: ndarray, record: int, quantile: float, draw: float) -> float:
    """Fill the equation's slot, and return the novelty."""
    leaf = _look(state, params, record)
    slot = int(params[record + SLOT])
    kind = params[record + KIND]
    value = _value(state, params, record, leaf, quantile)
    if slot == REWARD and params[QUIET_REWARD] > 0:
        value = _value(state, params, record, leaf, -1.0)
        low = params[record + LOW]
        high = params[record + HIGH]
        state[slot] = low + value * (high - low) if kind == CHANCE else min(max(value, low), high)
    else:
        state[slot] = _settled(params, record, value, draw)
    if kind >= CHANCE or slot == REWARD or state[ENDED] > 0:
        return 0.0
    other = _curve(state, params, record, (int(state[MEMBER]) + 1) % int(params[N_MEMBERS]))
    return max(abs(other - state[MEAN]) / AGREEMENT, _beyond(params, record, state[slot]))


@helper
def _move_on(state: ndarray, params: ndarray) -> None:
    width = int(params[WIDTH])
    frames = int(params[FRAMES_AT])
    means = int(params[MEANS_AT])
    for k in range(int(params[N_ANGLES])):
        cos = int(params[int(params[ANGLES_AT]) + 2 * k])
        sin = int(params[int(params[ANGLES_AT]) + 2 * k + 1])
        radius = max(math.hypot(state[cos], state[sin]), 1e-9)
        state[cos], state[sin] = state[cos] / radius, state[sin] / radius
    for k in range(len(RATES)):
        for i in range(width):
            state[means + k * width + i] += RATES[k] * (state[frames + width + i] - state[means + k * width + i])
    for i in range(width):
        at = means + len(RATES) * width + i
        state[at] += SWING_RATE * (abs(state[frames + i] - state[frames + width + i]) - state[at])
    for i in range(len(state) - 1, frames + width - 1, -1):
        state[i] = state[i - width]


@helper
def _distance(state: ndarray, params: ndarray) -> float:
    """Of the whole action from the nearest of some logged ones, after a matrix has mapped it. Any below 1 will do."""
    size = int(params[N_CLONES])
    action = int(params[FRAMES_AT] + 2 * params[WIDTH]) - size
    at = int(params[REGION_AT])
    for j in range(size):
        state[j] = 0.0
        for i in range(size):
            state[j] += state[action + i] * params[at + i * size + j]
    nearest = math.inf
    for centre in range(size, size + int(params[N_CENTRES])):
        square = 0.0
        for j in range(size):
            gap = state[j] - params[at + centre * size + j]
            square += gap * gap
        nearest = min(nearest, square)
        if nearest < 1:
            break
    return math.sqrt(nearest)


@helper
def _excess(novelty: float) -> float:
    """Far out it grows slowly, but still shows a learner the way back."""
    excess = max(novelty - 1, 0.0) if novelty < FAR else FAR - 1 + math.log(novelty / FAR)
    return excess * excess


@helper
def advance(state: ndarray, action: ndarray, params: ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    """Each equation draws twice, whether or not it runs, so that policies meet the same scenarios."""
    width = int(params[WIDTH])
    frames = int(params[FRAMES_AT])
    novelty = 0.0
    of_readings = 0.0
    thinness = 0.0
    for i in range(width):
        state[frames + i] = state[frames + width + i]
    state[REWARD] = 0.0
    state[ENDED] = 0.0
    for index in range(int(params[N_EQUATIONS])):
        record = int(params[EQUATIONS_AT]) + index * RECORD
        quantile = rng.random()
        draw = rng.random()
        if index < params[N_CLONES]:
            thinness = max(thinness, _take(state, params, record, action[index], quantile, draw))
            novelty = max(novelty, _beyond(params, record, state[int(params[record + SLOT])]))
        elif state[int(params[record + WHEN])] == params[record + WHEN_VALUE]:
            of_readings = max(of_readings, _draw(state, params, record, quantile, draw))
    novelty = max(novelty, math.sqrt(ENOUGH_ROWS * thinness))
    if params[N_CENTRES] > 0:
        novelty = max(novelty, _distance(state, params))
    ours = INFOS + int(params[N_INFOS])
    state[ours] = 1.0 if max(novelty, of_readings) > UNSUPPORTED else 0.0
    state[ours + 1] = thinness
    _move_on(state, params)
    share = BOLD_SHARE if state[REWARD] > params[BOLD_ABOVE] else 1.0
    penalty = params[PENALTY] * max(_excess(novelty), share * _excess(of_readings))
    stops = rng.random() < params[STOPPING]
    return state[REWARD] - penalty, stops or state[ENDED] > 0


def reset(state: ndarray, params: ndarray, rng: np.random.Generator) -> None:
    """A logged state with its past, and a member for the whole episode."""
    size = len(state) - int(params[MEANS_AT])
    at = int(params[STARTS_AT]) + size * int(rng.random() * params[N_STARTS])
    for i in range(size):
        state[len(state) - size + i] = params[at + i]
    member = float(int(rng.random() * params[N_MEMBERS]))
    state[MEMBER] = params[ONLY_MEMBER] if params[ONLY_MEMBER] >= 0 else member


def step(state: ndarray, action: ndarray, params: ndarray, rng: np.random.Generator) -> tuple[float, bool, ndarray]:
    reward, ended = advance(state, action, params, rng)
    return reward, ended, state[INFOS : INFOS + int(params[N_INFOS]) + 2]


def _step_filling_info(
    state: ndarray, action: ndarray, params: ndarray, rng: np.random.Generator, info: ndarray
) -> tuple[float, bool]:
    outcome = advance(state, action, params, rng)
    for i in range(len(info)):
        info[i] = state[INFOS + i]
    return outcome


step.filling_info = _step_filling_info  # type: ignore[attr-defined]


def observe(state: ndarray, params: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        out[i] = _read(state, params, int(params[SHOWN_AT]) + 2 * i)


def action_mask(state: ndarray, params: ndarray, out: ndarray) -> None:
    at = _flags_at(state, params)
    for i in range(len(out)):
        out[i] = params[at + i] > 0
