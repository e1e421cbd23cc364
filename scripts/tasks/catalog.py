"""The scoreboard's tasks. The floor and the reference of each are measured once, and kept in ``anchors.json``."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np

from scripts.tasks import operations, plants, stock, third_party
from scripts.tasks.scoring import Solver, built_in_solver, finite_solver

# No default may be chosen by a task of these families.
HELD_OUT = {"haulage", "stopping", "servers", "cash", "repairs", "storage", "bakery", "chance", "arms"}
PER_STEP, PER_EPISODE = {"per": "step"}, {"per": "episode"}


@dataclass(frozen=True)
class Task:
    """
    :param steps: The budget of STAC and PPO.
    :param replay_steps: That of TDAC, SAC and DQN.
    :param seconds: That of the search.
    :param per: What the score counts reward per: ``"step"``, ``"episode"``, or a duration in ``info``.
    :param arguments: All that a learner is told: ``per``, ``limits`` or ``history``.
    :param solver: Makes the exact solver, whose optimum is the reference. Without one a policy is simulated.
    :param copies: The environments of that simulation.
    :param length: The steps of each, or its episodes if ``per`` is ``"episode"`` or ``by_episodes`` is set.
    :param make_test: Makes them, if they differ from the training environment.
    :param rules: The first is the search's baseline. With no solver and no ``best_known``, the best is the reference.
    :param best_known: A reference: the optimum, or about the best score seen on the test's own seeds.
    :param target: The value at which a run with ``--to-target`` stops.
    :param lesson: The steps for which a learner first imitates the first rule.
    :param is_quick: Whether it is in the quick tier.
    """

    name: str
    family: str
    make: Callable[[], gym.Env]
    steps: int = 100_000
    replay_steps: int = 20_000
    seconds: int = 15
    per: str = "step"
    arguments: dict[str, Any] = field(default_factory=dict)
    solver: Callable[[], Solver] | None = None
    copies: int = 20
    length: int = 500
    by_episodes: bool = False
    make_test: Callable[[], gym.Env] | None = None
    rules: tuple[Callable[..., Any], ...] = ()
    best_known: float | None = None
    target: float | None = None
    lesson: int = 0
    is_quick: bool = False

    def budget(self, learner: str) -> int:
        if learner == "search":
            return self.seconds
        return self.steps if learner in ("stac", "ppo") else self.replay_steps

    @property
    def is_held_out(self) -> bool:
        return self.family in HELD_OUT

    @property
    def limit(self) -> tuple[str | None, float]:
        """The name of the limited number, and the most that it may average."""
        return next(iter(self.arguments.get("limits", {None: np.inf}).items()))


def _quick(name: str, family: str, make: Callable[[], gym.Env], **fields: Any) -> Task:
    """A compiled task. A learner is told its unit, unless that is the step."""
    if fields.get("per", "step") != "step":
        fields.setdefault("arguments", {"per": fields["per"]})
    return Task(name, family, make, is_quick=True, **fields)


def _episodic(name: str, family: str, make: Any, best_known: float, **fields: Any) -> Task:
    """Scored by its return. A learner is told nothing, as when it stands in for PPO or SAC."""
    if isinstance(make, str):
        make = partial(gym.make, make)
    return Task(name, family, make, per="episode", best_known=best_known, **{"length": 1} | fields)


def _blackjack() -> gym.Env:
    return gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))


def _control() -> Iterator[Task]:
    swing = {"replay_steps": 10_000, "copies": 50, "target": -250}
    yield _episodic("pendulum", "pendulum", "tdac/Pendulum-v0", -150, is_quick=True, **swing)
    yield _episodic("gym-pendulum", "pendulum", "Pendulum-v1", -150, **swing)
    blind = {"steps": 200_000, "arguments": {"history": 3}, "is_quick": True}
    yield _episodic("blind-pendulum", "pendulum", plants.blind_pendulum, -150, **blind)
    yield _episodic("cartpole", "cartpole", "tdac/CartPole-v0", 500, target=475, is_quick=True)
    yield _episodic("gym-cartpole", "cartpole", "CartPole-v1", 500, target=475)
    yield _episodic("acrobot", "acrobot", "Acrobot-v1", -80, steps=300_000, replay_steps=50_000, target=-100)
    long = {"steps": 300_000, "replay_steps": 200_000, "seconds": 30}
    yield _episodic("car", "car", plants.mountain_car, -105, replay_steps=200_000, is_quick=True)
    yield _episodic("gym-car", "car", "MountainCar-v0", -105, target=-130, **long)
    yield _episodic("gym-car-continuous", "car", "MountainCarContinuous-v0", 94, target=90, copies=10, **long)
    yield _episodic("taxi", "mazes", "Taxi-v4", 7.9, target=0, copies=50, **long)
    yield _episodic("cliff", "mazes", partial(gym.make, "CliffWalking-v1", max_episode_steps=200), -13, copies=1)
    yield _episodic("toll-exit", "mazes", plants.toll_exit, -14, steps=30_000, copies=1, is_quick=True)
    landing = {"steps": 500_000, "replay_steps": 60_000, "target": 200}
    yield _episodic("lander", "lander", "LunarLander-v3", 250, **landing)
    yield _episodic("lander-continuous", "lander", "LunarLanderContinuous-v3", 250, **landing)
    running = {"steps": 1_000_000, "replay_steps": 100_000, "seconds": 120, "copies": 10}
    yield _episodic("hopper", "locomotion", "Hopper-v5", 3300, target=3000, **running)
    yield _episodic("half-cheetah", "locomotion", "HalfCheetah-v5", 7500, target=7000, **running)
    yield _episodic("swimmer", "locomotion", "Swimmer-v5", 340, **running)
    yield _episodic("inverted-pendulum", "arms", "InvertedPendulum-v5", 1000, copies=10)
    yield _episodic("double-pendulum", "arms", "InvertedDoublePendulum-v5", 9360, copies=10)
    yield _episodic("reacher", "arms", "Reacher-v5", -3.75, copies=50)
    yield _episodic("lake", "chance", "FrozenLake-v1", 0.74, length=25)
    yield _episodic("large-lake", "chance", "FrozenLake8x8-v1", 0.9, steps=300_000, replay_steps=50_000, length=10)
    yield _episodic("blackjack", "chance", _blackjack, -0.043, copies=100, length=100)


def _processes() -> Iterator[Task]:
    good, bad = (plants.pid(*gains) for gains in plants.PIDS.values())
    oven = _quick("oven", "oven", plants.oven, rules=(bad, good))
    yield oven
    live = {"steps": 200_000, "replay_steps": 10_000, "lesson": 5000, "is_quick": False}
    yield replace(oven, name="oven-after-bad-pid", **live)
    yield replace(oven, name="oven-after-good-pid", rules=(good,), **live)
    yield _quick("tank", "processes", plants.tank, steps=50_000, arguments=PER_STEP, best_known=-1.003)
    noise = 0.01 * sum(0.98 ** (2 * age) for age in range(4))
    yield _quick("pipe", "processes", plants.pipe, arguments={"history": 3}, best_known=-noise)
    regulator = partial(gym.make, "tdac/LQR-v0")
    yield _quick("lqr", "processes", regulator, best_known=regulator().unwrapped.optimal_average_reward())


@cache
def _best_base_stock(lead_time: int, penalty: int) -> Any:
    return gym.make("tdac/LostSales-v0", lead_time=lead_time, penalty=penalty).unwrapped.best_base_stock()


def _lost_sales(name: str, lead_time: int, penalty: int, **fields: Any) -> Task:
    def base_stock(seen: np.ndarray) -> Any:
        return _best_base_stock(lead_time, penalty)(seen)

    make = partial(gym.make, "tdac/LostSales-v0", lead_time=lead_time, penalty=penalty)
    fields |= {"solver": partial(built_in_solver, make), "rules": (base_stock,), "replay_steps": 40_000, "seconds": 30}
    return Task(name, "lost-sales", make, **fields)


def _stock() -> Iterator[Task]:
    yield _lost_sales("lost-sales", 2, 4, steps=250_000, is_quick=True)
    for penalty, lead_time in itertools.product((4, 9, 19, 39), (1, 2, 3, 4)):
        yield _lost_sales(f"lost-sales-p{penalty}-l{lead_time}", lead_time, penalty, steps=7_000_000)
    amounts = partial(_quick, family="amounts", steps=150_000, replay_steps=100_000)
    for suffix, dtype in ("", np.int64), ("-floats", np.float32):
        orders = partial(stock.wide_orders, 5000, dtype)
        yield amounts(f"orders-to-5000{suffix}", make=orders, solver=stock.wide_orders_solver)
        charged = partial(stock.fixed_charge, dtype)
        yield amounts(f"fixed-charge{suffix}", make=charged, solver=stock.fixed_charge_solver)
    yield amounts("signed-transfers", make=stock.transfers, solver=stock.transfers_solver)
    limits = {"limits": {"short": stock.MOST_SHORT}}
    yield _quick("fill-rate", "items", stock.fill_rate, steps=300_000, arguments=limits, solver=stock.fill_rate_solver)
    for kind, as_box in ("box", True), ("choices", False):
        make = partial(stock.joint_replenishment, as_box)
        truck = Task(f"ten-items-{kind}", "items", make, steps=1_000_000, rules=(stock.truck_rule,))
        yield truck
        yield replace(truck, name=f"{truck.name}-after-rule", steps=200_000, lesson=20_000)
    for name, is_scaled in ("300-items", False), ("300-items-scaled", True):
        make, solver = partial(stock.many_skus, is_scaled), partial(stock.many_skus_solver, is_scaled)
        yield Task(name, "items", make, steps=2_500_000, replay_steps=100_000, solver=solver)


def _first_class(jobs: np.ndarray, action_masks: np.ndarray) -> int:
    return int(action_masks[1])


def _operations() -> Iterator[Task]:
    for load in "IL", "BL", "IM", "BM", "IH", "BH":
        make = partial(gym.make, "tdac/CrissCross-v0", load=load)
        seconds = 60 if "H" in load else 15
        solved = {"solver": partial(built_in_solver, make), "rules": (_first_class,), "replay_steps": 100_000}
        solved |= {"copies": 1, "length": 100_000}  # for the floor, since the queues take long to fill
        yield Task(f"criss-cross-{load}", "queues", make, steps=250_000 * seconds, seconds=seconds, **solved)
        if load == "IM":
            yield _quick("criss-cross", "queues", make, **solved)
    access = partial(gym.make, "tdac/AccessControl-v0")
    yield _quick("access-control", "queues", access, solver=partial(finite_solver, access))
    yield _quick("maintenance", "timing", operations.maintenance, per="hours", solver=operations.maintenance_solver)
    once = {"per": "episode", "length": 25}
    yield _quick("pricing", "timing", operations.pricing, solver=operations.pricing_solver, **once)
    yield _quick("haulage", "haulage", operations.haulage, per="hours", solver=operations.haulage_solver)
    yield _quick("selling", "stopping", operations.selling, solver=operations.selling_solver, **once)
    yield _quick("put", "stopping", operations.put_option, solver=operations.put_solver, **once)
    limits = {"limits": {"waiting": operations.MOST_WAITING}}
    yield _quick("server", "servers", operations.server, arguments=limits, solver=operations.server_solver)
    yield _quick("server-farm", "servers", operations.servers, arguments={"limits": {"queue": 5}}, best_known=-5.05)
    yield _quick("cash-machine", "cash", operations.cash_machine, rules=(operations.top_up_rule,))
    pumps = _quick("pumps", "repairs", operations.pumps, rules=(operations.pump_rule,))
    yield pumps
    yield replace(pumps, name="pumps-after-rule", lesson=20_000, is_quick=False)
    yield _quick("machines", "repairs", operations.machines, best_known=-2.25)
    yield _quick("battery", "storage", operations.battery, best_known=2.19)
    yield _quick("reservoir", "storage", operations.reservoir, best_known=18.0)
    yield _quick("bakery", "bakery", operations.bakery, best_known=18.55)


def _third_party() -> Iterator[Task]:
    grid = {"make_test": partial(third_party.Microgrid, is_test=True), "copies": 5, "length": 4, "by_episodes": True}
    grid["rules"] = third_party.battery_first, third_party.tariff_rule
    yield Task("microgrid", "microgrid", third_party.Microgrid, 20_000, 5000, 60, **grid)
    whole = {"per": "episode", "arguments": PER_EPISODE, "length": 1, "seconds": 60}
    chain = {"rules": (third_party.echelon_base_stock,), "copies": 50}
    yield Task("supply-chain", "supply-chain", third_party.supply_chain, **whole, **chain)
    glucose = Task(
        "glucose", "glucose", third_party.Glucose, 20_000, rules=(third_party.basal_bolus,), copies=4, **whole
    )
    yield replace(glucose, seconds=120)
    yield replace(glucose, name="glucose-after-rule", steps=5000, replay_steps=5000, lesson=2400)
    calls = {"per": "minutes", "arguments": {"per": "minutes"}, "length": 3, "by_episodes": True, "seconds": 30}
    calls["rules"] = third_party.longest_queue, third_party.dearest_first
    yield Task("call-centre", "call-centre", third_party.CallCentre, 200_000, **calls)
    best = {"Cont-CC-PMSM": -0.09, "Cont-CC-PermExDc": -0.019, "Cont-CC-SynRM": -0.119, "Finite-CC-PermExDc": -0.028}
    for name in best:
        make = partial(third_party.motor, f"{name}-v0")
        tracking = {"arguments": PER_STEP, "copies": 4, "length": 1000, "best_known": best[name]}
        yield Task(f"motor-{name}", "motors", make, 20_000, 10_000, **tracking)
    yield Task("mobile", "mobile", third_party.mobile_network, 10_000, 10_000, copies=5, length=300, best_known=-0.32)


TASKS = {task.name: task for part in (_control, _processes, _stock, _operations, _third_party) for task in part()}
