"""
Other people's simulators as Gymnasium environments, with the rules that their users would run.

Each imports its package when it is made. docs/benchmarks.md says how to install them.
"""

import datetime
import math
from collections import deque
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from numpy import ndarray


def motor(name: str) -> gym.Env:
    """From gym-electric-motor, whose observation is a tuple of the state and the reference."""
    import gym_electric_motor as gem

    env = gem.make(name, visualization=())
    size = sum(part.shape[0] for part in env.observation_space)
    joined = TransformObservation(env, lambda pair: np.float32(np.concatenate(pair)), spaces.Box(-2, 2, (size,)))
    return TimeLimit(joined, 1000)


def mobile_network() -> gym.Env:
    return gym.make("mobile_env:mobile-small-central-v0")


def supply_chain() -> gym.Env:
    """gym-invmgmt's shop, depot and factory in series, for 30 periods."""
    return gym.make("gym_invmgmt:GymInvMgmt/Serial-v0", disable_env_checker=True)


def echelon_base_stock(seen: ndarray) -> ndarray:
    """Each stage orders up to a level for all the stock from there to the customer. The package has no rule."""
    backlog, on_hand, to_shop, to_depot = seen[1], seen[2:5], seen[5:9], seen[9:13]
    positions = np.cumsum(on_hand + np.array([to_shop.sum() - backlog, to_depot.sum(), 0]))
    return np.maximum(np.array([110, 200, 220]) - positions, 0)


class Microgrid(gym.Env):
    """
    A week of python-microgrid's scenario 0, a year of hourly load, sun and prices. The action is the battery's power
    as a share of its most, where -1 charges, and the grid supplies the rest. The observation is the charge, the load
    less the sun in the action's unit, the price, and the hour's sine and cosine.

    :param is_test: Whether the weeks come from the year's last quarter, in place of its first three.
    """

    MOST_POWER, WEEK, SPLIT, YEAR = 363.0, 168, 6570, 8759
    observation_space = spaces.Box(-np.inf, np.inf, (5,))

    def __init__(self, is_test: bool = False) -> None:
        vars(np).setdefault("product", np.prod)  # The package predates NumPy 2.
        import pymgrid

        self.action_space = spaces.Box(-1, 1, (1,))
        self.hours = (self.SPLIT, self.YEAR) if is_test else (0, self.SPLIT)
        self.model = pymgrid.Microgrid.from_scenario(0)
        modules = self.model.modules
        self.battery = modules.battery[0]
        self.net_loads = -modules.load[0].time_series[:, 0] - modules.pv[0].time_series[:, 0]
        self.prices = modules.grid[0].time_series[:, 0]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[ndarray, dict]:
        super().reset(seed=seed)
        first, last = self.hours
        self.model.initial_step = int(self.np_random.integers(first, last - self.WEEK - 2))
        self.model.reset()
        self.battery.soc = 0.2
        return self._observation(), {}

    def step(self, action: ndarray) -> tuple[ndarray, float, bool, bool, dict]:
        net_load = self.net_loads[self.model.current_step]
        most = min(self.battery.max_production, max(net_load, 0))
        power = float(np.clip(self.MOST_POWER * action[0], -self.battery.max_consumption, most))
        reward = self.model.step({"battery": [power], "grid": [max(net_load - power, 0.0)]}, normalized=False)[1]
        is_over = self.model.current_step - self.model.initial_step >= self.WEEK
        return self._observation(), float(reward), False, is_over, {}

    def _observation(self) -> ndarray:
        hour = self.model.current_step
        angle = hour * math.tau / 24
        load = self.net_loads[hour] / self.MOST_POWER
        return np.float32([self.battery.soc, load, self.prices[hour], math.sin(angle), math.cos(angle)])


def battery_first(seen: ndarray) -> ndarray:
    """What the package's own rule does here."""
    return np.clip(seen[1:2], -1, 1)


def tariff_rule(seen: ndarray) -> ndarray:
    """Charge at the lowest of the three prices, and discharge at the highest."""
    return np.float32([int(seen[2] > 0.5) - int(seen[2] < 0.25)])


class Glucose(gym.Env):
    """
    A day of simglucose's adult 1, in steps of three minutes. The action is insulin in units a minute, within the
    pump's own bound. The observation is the sensor's glucose, its trend, the announced meal and the insulin on board.
    A step alive earns 1 less a fiftieth of the risk index, and at least 0. The patient's death terminates.
    """

    PATIENT, MINUTES, DAY = "adult#001", 3, 480
    observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def __init__(self) -> None:
        import simglucose.simulation.env  # noqa: F401

        self.action_space = spaces.Box(0, 30, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[ndarray, dict]:
        from simglucose.actuator.pump import InsulinPump
        from simglucose.patient.t1dpatient import T1DPatient
        from simglucose.sensor.cgm import CGMSensor
        from simglucose.simulation.env import T1DSimEnv
        from simglucose.simulation.scenario_gen import RandomScenario

        super().reset(seed=seed)
        day = int(self.np_random.integers(2**31))
        meals = RandomScenario(datetime.datetime(2018, 1, 1, 6), seed=day)
        devices = CGMSensor.withName("Dexcom", seed=day), InsulinPump.withName("Insulet")
        self.model = T1DSimEnv(T1DPatient.withName(self.PATIENT), *devices, meals)
        self.readings = np.array([self.model.reset().observation.CGM, 0, 0, 0], float)
        # The equations read a pandas Series, which takes nine tenths of a step. The numbers are the same.
        self.model.patient._params = SimpleNamespace(**self.model.patient._params.to_dict())
        self.n_steps = 0
        return np.float32(self.readings), {}

    def step(self, action: ndarray) -> tuple[ndarray, float, bool, bool, dict]:
        from simglucose.controller.base import Action

        dose = float(action[0])
        sensor, _, is_dead, info = self.model.step(Action(basal=dose, bolus=0))
        glucose, trend, _, on_board = self.readings
        trend += 0.3 * (sensor.CGM - glucose - trend)
        self.readings[:] = sensor.CGM, trend, info["meal"], 0.97 * on_board + self.MINUTES * dose
        self.n_steps += 1
        reward = max(1 - float(info["risk"]) / 50, 0.0)
        in_range = float(70 <= info["bg"] <= 180)
        return np.float32(self.readings), reward, bool(is_dead), self.n_steps >= self.DAY, {"in_range": in_range}


@cache
def _basal_bolus_controller() -> Any:
    from simglucose.controller.basal_bolus_ctrller import BBController

    return BBController()


def basal_bolus(seen: ndarray) -> ndarray:
    """The package's own controller."""
    from simglucose.simulation.env import Observation

    facts = {"sample_time": Glucose.MINUTES, "patient_name": Glucose.PATIENT, "meal": float(seen[2])}
    doses = _basal_bolus_controller().policy(Observation(float(seen[0])), 0, False, **facts)
    return np.float32([doses.basal + doses.bolus])


class Kind(NamedTuple):
    """Of caller: arrivals a minute, mean minutes of work and of patience, and the costs of a minute and of a loss."""

    rate: float
    work: float
    patience: float
    waiting_cost: float
    loss_cost: float


class CallCentre(gym.Env):
    """
    A shift of eight hours in SimPy. Three kinds of caller each have a specialist, and hang up if they wait too long.
    Three generalists are a fifth slower. Whenever one is free and someone waits, the action picks a queue, or with 3
    waits for the next call. The observation is the queues, the free generalists, and which specialists are busy.
    ``info["minutes"]`` is the time until the next decision.
    """

    KINDS = Kind(0.9, 2.5, 6.0, 0.3, 4.0), Kind(0.5, 4.0, 3.0, 0.6, 12.0), Kind(0.22, 9.0, 12.0, 1.0, 25.0)
    SHIFT, WAIT = 480, 3
    observation_space = spaces.Box(0, np.inf, (7,))

    def __init__(self) -> None:
        import simpy

        self.new_clock = simpy.Environment
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[ndarray, dict]:
        super().reset(seed=seed)
        self.clock = self.new_clock()
        self.next_call = self.clock.event()
        self.queues: list[deque] = [deque() for _ in self.KINDS]
        self.questions: deque = deque()  # Several generalists may ask at one instant.
        self.busy = [False] * len(self.KINDS)
        self.n_free = 3
        self.cost = 0.0
        for index in range(len(self.KINDS)):
            for process in self._arrivals(index), self._specialist(index), self._generalist():
                self.clock.process(process)
        return self._run_to_a_decision(), {}

    def step(self, action: Any) -> tuple[ndarray, float, bool, bool, dict]:
        began, self.cost = self.clock.now, 0.0
        self.questions.popleft().succeed(int(action))
        seen = self._run_to_a_decision()
        return seen, -self.cost, False, self.clock.now >= self.SHIFT, {"minutes": self.clock.now - began}

    def action_masks(self) -> ndarray:
        return np.array([*map(bool, self.queues), True])

    def _run_to_a_decision(self) -> ndarray:
        while self.clock.now < self.SHIFT and (not self.questions or self.clock.peek() == self.clock.now):
            self.clock.step()
        return np.float32([*map(len, self.queues), self.n_free, *self.busy])

    def _arrivals(self, index: int) -> Iterator:
        kind, rng = self.KINDS[index], self.np_random
        while True:
            yield self.clock.timeout(rng.exponential(1 / kind.rate))
            self.clock.process(self._caller(index, rng.exponential(kind.patience), rng.gamma(2, kind.work / 2)))

    def _caller(self, index: int, patience: float, work: float) -> Iterator:
        kind, called, answered = self.KINDS[index], self.clock.now, self.clock.event()
        self.queues[index].append((answered, work))
        self.next_call.succeed()
        self.next_call = self.clock.event()
        yield answered | self.clock.timeout(patience)
        self.cost += kind.waiting_cost * (self.clock.now - called)
        if not answered.triggered:
            self.queues[index].remove((answered, work))
            self.cost += kind.loss_cost

    def _answer(self, index: int) -> float:
        answered, work = self.queues[index].popleft()
        answered.succeed()
        return work

    def _specialist(self, index: int) -> Iterator:
        while True:
            self.busy[index] = bool(self.queues[index])
            yield self.clock.timeout(self._answer(index)) if self.busy[index] else self.next_call

    def _generalist(self) -> Iterator:
        while True:
            choice = self.WAIT
            if any(self.queues):
                self.questions.append(self.clock.event())
                choice = yield self.questions[-1]
            if choice == self.WAIT:
                yield self.next_call
            elif self.queues[choice]:
                self.n_free -= 1
                yield self.clock.timeout(1.2 * self._answer(choice))
                self.n_free += 1


def longest_queue(seen: ndarray) -> int:
    return int(seen[:3].argmax()) if seen[:3].any() else CallCentre.WAIT


def dearest_first(seen: ndarray) -> int:
    """The best fixed priority that is known: the impatient kind, then the dear one."""
    return next((index for index in (1, 2, 0) if seen[index]), CallCentre.WAIT)
