"""``fit_simulator`` on logs as plants give them: step tests, charges on moves, long dead times and wild cells."""

import warnings

import numpy as np
import pandas as pd
import pytest

from plants import VALVE, lag, lag_log, log_of
from sb3_tdac import Transitions, fit_simulator
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.fitting.dynamics import Dynamics, is_test_signal
from sb3_tdac.fitting.free_run import DenseModel, FreeRuns

pytestmark = pytest.mark.filterwarnings("error::sb3_tdac.RunWarning")


def playing(signal):
    actions = iter(signal)
    return lambda seen: [next(actions)]


def oven(powers):
    """A slow body, and a sensor that lags behind it."""
    body, sensor, readings = 0.0, 0.0, []
    for power in powers:
        readings.append(21 + sensor)
        body += (0.6 * power - body) / 140
        sensor += (body - sensor) / 20
    return np.array(readings)


def step_test(seed):
    rng = np.random.default_rng(seed)
    powers = np.repeat(rng.uniform(0, 100, 40), 30)
    return pd.DataFrame({"heat": oven(powers) + 0.1 * rng.normal(size=1200), "power": powers, "reward": 0.0})


def as_log(table):
    return Transitions.from_dataframe(table, "heat", "power", "reward", action_type="amount")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_slow_plants_step_test_gives_a_simulator_that_follows_it_for_hundreds_of_steps(seed):
    """Each step changes the reading by about as much as the sensor's noise."""
    table = step_test(seed)
    env, runs = fit_simulator(as_log(table[:600]), seed=seed), []
    for run in range(30):
        env.reset(seed=run, options={"after": as_log(table[:600])})
        runs.append([env.step([power])[0][0] for power in table.power[599:-1]])
    assert np.sqrt(np.mean((np.mean(runs, axis=0) - oven(table.power)[600:]) ** 2)) < 0.7
    assert "100 steps" in str(env)


def test_the_slopes_of_a_free_run_are_its_finite_differences():
    rng = np.random.default_rng(0)
    table = step_test(0)[:200].assign(other=rng.normal(size=200))
    data = Dataset(Transitions.from_dataframe(table, ["heat", "other"], "power", "reward", action_type="amount"), [])
    dynamics = Dynamics(data, data.rows, 1, 0, rng)
    model = DenseModel(dynamics, dynamics.inexact_amounts())
    curve, runs = model.flat.grown(2, rng.normal(size=(9, 99)), rng), FreeRuns(model, np.ones(199), 8)
    start, direction = 0.02 * rng.normal(size=(2, *curve.weights.shape))

    def run(shift):
        return runs.run(curve._replace(weights=curve.weights + start + shift), with_slopes=True)

    nudged = (run(-1e-5 * direction)[1] - run(1e-5 * direction)[1]) / 2e-5
    assert np.allclose(direction.ravel() @ run(0)[0], nudged, atol=1e-6)


def thermostat():
    valve = [0.5]

    def switch(seen):
        if abs(seen[0]) > 0.3:
            valve[0] = -0.5 * np.sign(seen[0])
        return valve

    return switch


def operator():
    rng, moves = np.random.default_rng(0), [0.0]

    def glance(seen):
        if abs(seen[0]) > 0.2 and rng.random() < 0.1:
            moves.append(-0.5 * seen[0])
        return [sum(moves)]

    return glance


SIGNALS = {
    "steps": lambda rng: np.repeat(rng.uniform(-1, 1, 50), 30),
    "one step": lambda rng: np.repeat([0, 0.5], [100, 1400]),
    "PRBS": lambda rng: np.repeat(rng.choice([-0.5, 0.5], 300), 5),
    "sines": lambda rng: (
        0.1 * np.sin(np.outer(range(1500), rng.uniform(0, 0.3, 9)) + rng.uniform(0, 6, 9)).sum(1).round(4)
    ),
}


@pytest.mark.parametrize("signal", SIGNALS.values(), ids=SIGNALS)
def test_signals_in_open_loop_are_known_as_such(signal):
    logs = (lag_log(1500, load=1, seed=seed, policy=playing(signal(np.random.default_rng(seed)))) for seed in range(5))
    assert all(is_test_signal(Dataset(log, []), 2) for log in logs)


@pytest.mark.parametrize("controller", [thermostat, operator])
def test_held_actions_that_answer_the_readings_are_no_test_signal(controller):
    assert not is_test_signal(Dataset(lag_log(1500, load=1, policy=controller()), []), 2)


def test_a_prbs_gets_no_warning_and_keeps_its_gain_and_dead_time():
    env = fit_simulator(lag_log(1500, delay=20, policy=playing(SIGNALS["PRBS"](np.random.default_rng(0)))))
    env.reset(seed=0)
    assert np.mean([env.step([0.3])[0][0] for _ in range(2000)][100:]) == pytest.approx(0.6, abs=0.05)
    assert env.history == 20


@pytest.mark.parametrize("delay", [90, 300])
def test_it_finds_a_dead_time_beyond_the_lags_that_it_always_tries(delay):
    env = fit_simulator(lag_log(4000, delay=delay, gain=0))
    env.reset(seed=0)
    assert np.mean([env.step([0.3])[0][0] for _ in range(2000)][400:]) == pytest.approx(0.6, abs=0.05)
    assert env.history == delay


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("charge", [np.square, np.abs])
def test_a_charge_on_moving_the_actuator_is_simulated(charge, noise):
    """Both square waves have the same size, so only their moves differ in cost."""
    rows, rng = lag(3000), np.random.default_rng(0)
    moves = np.diff([row[1][0] for row in rows], prepend=0)
    rows = [(y, u, r - charge(move) + noise * rng.normal(), z) for (y, u, r, z), move in zip(rows, moves, strict=True)]
    env = fit_simulator(log_of(rows, action_space=VALVE))
    for hold in 1, 8:
        env.reset(seed=0)
        steps = [env.step([0.25 * (-1) ** (count // hold)]) for count in range(8000)]
        paid = -np.mean([reward + seen[0] ** 2 for seen, reward, *_ in steps])
        assert paid == pytest.approx(charge(0.5) / hold, abs=0.06)
    assert env.history == 1


def test_a_wild_action_is_named_and_bounds_nothing():
    rows = lag(1000)
    rows[500][1][0] = 999.0
    with pytest.warns(match="999 at row 500"):
        env = fit_simulator(log_of(rows))
    responses = []
    for valve in 0, 0.5:
        env.reset(seed=0)
        responses.append(env.step([valve])[0][0])
    assert env.action_space.high[0] <= 1 and responses[1] - responses[0] == pytest.approx(0.2, abs=0.025)


def test_a_wild_code_among_a_few_levels_is_refused():
    table = step_test(0).assign(power=lambda rows: rows.power.round(-1))
    table.loc[500, "power"] = 999
    with pytest.raises(ValueError, match="'power' is 999 in 1 row"):
        fit_simulator(Transitions.from_dataframe(table, "heat", "power", "reward"))


@pytest.mark.parametrize(
    ("draw", "inside", "outside"),
    [
        (lambda rng: rng.dirichlet([3, 3, 3], 1500).round(2), [0.5, 0.3, 0.2], [0.5, 0.3, 0.3]),
        (lambda rng: (rng.uniform(-1, 1, (1500, 1)) * [1, -1]).clip(0), [0.5, 0], [0.5, 0.5]),
    ],
    ids=["shares", "heating or cooling"],
)
def test_ordinary_amounts_in_a_new_combination_are_unsupported(draw, inside, outside):
    rng = np.random.default_rng(0)
    rows = [([0.0], action, action[0] + rng.normal(), [0.0]) for action in draw(rng)]
    env = fit_simulator(log_of(rows, autoreset="disabled"))
    env.reset(seed=0)
    assert [env.step(action)[4]["unsupported"] for action in (inside, outside)] == [0, 1]


def test_it_goes_on_after_a_log_as_if_it_had_run_through_it():
    env = fit_simulator(lag_log(1500, delay=3))
    seen, rows = env.reset(seed=0)[0], []
    for action in np.random.default_rng(0).uniform(-0.5, 0.5, (1500, 1)):
        rows.append((seen, action, 0.0, seen := env.step(action)[0]))
    ran, data = env.state.copy(), Dataset(log_of(rows), [])
    assert env.reset(seed=0, options={"after": log_of(rows)})[0] == pytest.approx(seen)
    for slot in (
        data.means_at + 1,
        data.means_at + 8,
        data.frames_at - 2,
        data.slot(1),
        data.slot(1, 2),
        data.slot(2, 3),
    ):
        assert env.state[slot] == pytest.approx(ran[slot], abs=1e-4)


def test_it_goes_on_after_another_table_by_that_tables_labels():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"fan": rng.choice(["fast", "off", "slow"], 900), "reward": 0.0})
    table["draught"] = table.fan.map({"fast": 2.5, "off": 0, "slow": 1}).shift(2, fill_value=0)
    with warnings.catch_warnings(action="ignore"):
        env = fit_simulator(Transitions.from_dataframe(table, "draught", "fan", "reward"))
    later = pd.DataFrame({"fan": ["off", "off", "slow", "off"], "draught": 0, "reward": 0})
    env.reset(options={"after": Transitions.from_dataframe(later, "draught", "fan", "reward")})
    assert env.step(0)[0][0] == pytest.approx(1, abs=0.01)
    with pytest.raises(ValueError, match="same columns"):
        env.reset(options={"after": Transitions.from_dataframe(later.assign(x=1), "x", "fan", "reward")})
