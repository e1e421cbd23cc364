"""
Simulators as an operations analyst writes them, mistakes included. Each takes a state of four numbers, a choice from 0
to 3 and an amount, and three parameters. A line that must be named in a warning ends with the words to expect there.
"""

# ruff: noqa: B006

import inspect
import math
from enum import IntEnum
from typing import NamedTuple

import numba
import numpy as np
from numpy import clip


class Costs(NamedTuple):
    holding: float
    shortage: int
    gamma: float = 0.5


class Move(IntEnum):
    WAIT, BUY, SELL = range(3)


COSTS, MODE, LEVELS = Costs(0.2, 5), "backlog", (0, 5, 10, 20)
MEANS, SEASON = np.array([0.5, 1, 2, 4]), np.array([[1.0, 2.0], [3.0, 0.5], [0.0, 1.0]])
MOVES = np.array([[0.9, 0.1, 0.0], [0.2, 0.5, 0.3], [0.0, 0.4, 0.6]])
RATES32, BOXES32 = np.float32([0.1, 0.2, 0.3, 0.4]), np.int32([10, 50_000, 3, 1])
TARIFFS, SETTINGS = [0.1, 0.2, 0.4, 0.3], {"price": 3.0}


def newsvendor(state, action, params, rng):
    price, cost, _ = params
    demand = max(0, round(rng.normal(20, 5)))
    order = LEVELS[int(action[0])]
    return price * min(order, demand) - cost * order, True


def pipeline(state, action, params, rng):
    state[0] += state[1]
    state[1:-1] = state[2:]
    state[-1] = action[0]
    state[0] -= rng.poisson(params[0])
    if MODE == "lost":
        state[0] = max(state[0], 0)
    return -(COSTS.holding * max(state[0], 0) + COSTS.shortage * max(-state[0], 0)) * COSTS.gamma, False


def perishables(state, action, params, rng):
    demand = rng.negative_binomial(3, 0.4)
    for age in reversed(range(len(state))):
        sold = min(state[age], demand)
        state[age] -= sold
        demand -= sold
    waste = state[-1]
    state[:] = np.roll(state, 1)
    state[0] = action[0]
    return -waste - 3 * demand, False


def many_items(state, action, params, rng):
    demand = rng.poisson(MEANS)
    short = np.maximum(demand - state, 0)
    state -= demand
    state[state < 0] = 0
    state[int(action[0])] += 4
    return -(short.sum() + 0.1 * np.sum(state) + 2 * np.count_nonzero(short)), bool((state > 50).any())


def machine(state, action, params, rng):
    wear = int(abs(state[0])) % 3
    state[0] = 0 if action[0] == 1 else rng.choice(3, p=MOVES[wear])
    return (10, 6, -20)[wear] - 15 * (action[0] == 1), False


def trucks(state, action, params, rng):
    units = int(state[0]) + int(action[0])
    full, rest = divmod(units, 3)
    state[0], state[1] = rest, -(-units // 2)
    return -(100 * full + 7 * math.ceil(rest / 2) + units % -4), False


def battery(state, action, params, rng):
    power = np.clip(action[1], -state[0], 4 - state[0])
    state[0] += power * (0.9 if power > 0 else 1)
    state[1] = (state[1] + 1) % 24
    return -power * (30 + 10 * math.sin(2 * math.pi * state[1] / 24)) - float(np.float32(action[1])) ** 2, False


def trader(state, action, params, rng):
    move = int(action[0])
    if move == Move.BUY:
        state[0] += 1
    elif action[0] == Move.SELL and state[0]:
        state[0] -= 1
    state[1] = clip(state[1] * np.exp(0.1 * rng.standard_normal()), 0.5, 2)
    return round(state[0] * state[1], 2), False


def shortest_queue(state, action, params, rng):
    best, least = -1, float("inf")
    for server, length in enumerate(state):
        if length < least:
            best, least = server, length
    if best < 0:
        return 0, True
    state[best] += 1
    return -sum([length**2 for length in state]), False


def first_free(state, action, params, rng):
    free = None
    for server in range(4):
        if free is None and not state[server]:
            free = server
    if free is not None:
        state[free] = 1  # -1
    return 0, False


def events(state, action, params, rng):
    clock, arrivals = 0, []
    while True:
        clock += rng.exponential(1 / (1 + action[0]))
        if clock > 2:
            break
        arrivals.append((clock, rng.integers(3)))
    for time, kind in sorted(arrivals):
        state[kind] += time
    return len(arrivals) and arrivals[-1][0], False


def price_list(state, action, params, rng):
    prices = {0: 9.5, 1: 12.0, 2: 15.0}
    return prices[int(action[0])] * rng.binomial(10, 0.3), False


def flags(state, action, params, rng):
    choice = int(action[0])
    direction = (choice == 1) - (choice == 2)
    late = sum([level > 1 for level in state]) + (state[0] > 0) * (state[1] > 0)
    return direction + late + (choice >> 1 & 1), not direction


def exhaustive(state, action, params, rng):
    if action[0] < 2:
        price = 5
    elif action[0] >= 2:
        price = 7.5
    return price * state[0], False


def _ship(source, target, amount=1):
    moved = min(source[0], amount)
    source[0] -= moved
    target[0] += moved
    return moved, moved < amount


def depots(state, action, params, rng):
    north, south = state[:2], state[2:]
    moved, ran_out = _ship(north, south, amount=action[0]) if action[1] > 0 else _ship(south, north)
    north += south[::-1]
    return moved - ran_out, False


def _bump(values):
    values[0] += 1
    return 1.0


def order_of_work(state, action, params, rng):
    return (state * 2 + _bump(state)).sum(), False


def shelves(state, action, params, rng):
    for shelf in state.reshape(2, 2):
        shelf[0] = sum([shelf[i] for i in range(2)])
    return SEASON[int(action[0]) - 1, -1], False


def drifting_price(state, action, params, rng):
    params[0] *= 1.01
    return params[0] / state[0], False


def service_level(state, action, params, rng):
    served, asked = int(state[0]), int(action[0])
    return served / asked, False


def safety_stock(state, action, params, rng):
    state[1] += rng.normal()
    return 1.65 * math.sqrt(state[0]), False


def discount(state, action, params, rng):
    return 2 ** -int(action[0]) + 10 ** (7 * int(action[0])) / 1e21, False


def checked(state, action, params, rng):
    if state[0] < 0:
        raise ValueError(f"the stock is {state[0]}")
    if action[0] == 3:
        print("an order of", action[0])
        state[2] += 1
    assert state[1] < 4, "too much in transit"
    return 0, False


@numba.njit
def _tiered(amount):
    total = 0
    for limit, rate in ((1.0, 0.5), (2.0, 0.25)):
        total += rate * min(amount, limit)
    return total


def billing(state, action, params, rng):
    return _tiered(state[0]) + np.interp(action[1], (0.0, 1.0), (2.0, 5.0)), False


def rota(state, action, params, rng):
    staff = [0, 1, 2, 3]
    rng.shuffle(staff)
    absent = rng.choice(staff, 2, replace=False)
    state[absent] = 0
    return staff.index(int(action[0])) + rng.multinomial(5, MOVES[1])[0], any(state > 3)


def ranking(state, action, params, rng):
    for rank, job in enumerate(np.argsort(-state)):
        state[job] = rank
    return np.argmax(state), False


def counting(state, action, params, rng):
    counts = np.zeros(4, dtype=int)
    counts[int(action[0])] += state[0]
    return counts.sum() + int(BOXES32[1]) ** 2, False


def cost_list(state, action, params, rng):
    costs = [0] * 3
    if state[0] > 3:
        costs[1] += 0.5 * state[1]  # [0.0] * n
    return sum(costs), False


def cost_table(state, action, params, rng):
    costs = {0: 0, 1: 0}
    costs[1] = state[1]  # floats
    return costs[1], False


def alarms(state, action, params, rng):
    return 1.0 * ((state[0] > 0) + (state[1] > 0)), False  # int(a) + int(b)


def _is_low(level):
    return level < 1


def hidden_alarms(state, action, params, rng):
    count = 0
    if action[0] == 3:
        count = _is_low(state[0])
    return count + _is_low(state[1]), False  # int(a) + int(b)


def float_range(state, action, params, rng):
    for _ in range(action[0]):  # int()
        state[0] += 1
    return 0, False


def float_index(state, action, params, rng):
    return MEANS[action[0]], False  # int()


def single_precision(state, action, params, rng):
    return float(RATES32[int(action[0])] == 0.1), False  # float32


def narrow_numbers(state, action, params, rng):
    return BOXES32[1] * BOXES32[int(action[0])], False  # int32


def generated(state, action, params, rng):
    return sum(level for level in state if level > 0), False  # [... for ...]


def global_list(state, action, params, rng):
    return TARIFFS[int(action[0])], False  # array


def global_table(state, action, params, rng):
    return SETTINGS["price"], False  # named tuple


def forgiving(state, action, params, rng):
    try:
        return 1 / int(action[0]), False
    except ZeroDivisionError:  # Test with if
        return 0, False


def by_key(state, action, params, rng):
    return sorted([0, 1, 2], key=lambda job: state[job])[0], False  # loop


def remembering(state, action, params, rng, history=[0.0]):  # array
    return len(history), False


def shared_rows(state, action, params, rng):
    table = [[0.0] * 2] * 2  # comprehension
    table[0][0] = state[0]
    return table[1][0], False


def changing_a_table(state, action, params, rng):
    means = MEANS
    means *= 1  # keep it in state
    return means[0], False


def identity(state, action, params, rng):
    return 1.0 if (state[0] > 0) is True else 0.0, False  # ==


def by_type(state, action, params, rng):
    level = max(0, state[0])
    return float(isinstance(level, int)), False  # isinstance


def _is_own_function(value):
    return inspect.isfunction(value) and value.__module__ == __name__


ALL = [value for name, value in list(globals().items()) if name[0] != "_" and _is_own_function(value)]
