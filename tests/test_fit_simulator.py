"""``fit_simulator``, against the systems that made its logs."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO

from plants import VALVE, follower, lag, lag_log, log_of, place
from sb3_tdac import STAC, Transitions, fit_simulator, simulate_policies
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.checks import Accuracy
from sb3_tdac.fitting.curves import Curve, select
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.fitting.dynamics import Dynamics
from tdac_envs import CompiledEnv, fitted

pytestmark = pytest.mark.filterwarnings("error::sb3_tdac.RunWarning")


@pytest.fixture(scope="module")
def simple():
    return fit_simulator(lag_log(2000))


def steps(env, policy, n, seed=0):
    """Columns of observations, actions, rewards, next observations, endings and infos."""
    seen, rows = env.reset(seed=seed)[0], []
    for count in range(n):
        action = policy(seen)
        following, reward, ended, _, info = env.step(action)
        rows.append((seen, action, reward, following, ended, info))
        seen = env.reset()[0] if ended or count % 100 == 99 else following
    return [np.array(column) for column in zip(*rows, strict=True)]


def kinds_of(log):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env = fit_simulator(log)
    assert [str(one.message) for one in caught] == env.warnings
    return [doubt.kind for doubt in env.warnings]


def test_a_curves_slopes_are_its_finite_differences():
    rng = np.random.default_rng(0)
    curve, x = Curve(rng.normal(size=16), np.ones(16), 3, 2), rng.normal(size=(5, 3))
    up, down = (curve._replace(weights=curve.weights + sign * 1e-6 * np.eye(16))(x) for sign in (1, -1))
    assert np.allclose(curve.slopes(x)[0], (up - down) / 2e-6, atol=1e-6)


def test_it_values_other_controllers_as_the_formula_does(simple):
    """Under ``u = -k y`` the cost is the variance of a first-order process."""
    rules = {"none": lambda y: 0 * y, "firm": lambda y: -1.2 * y}
    report = simulate_policies(lambda: gym.wrappers.TimeLimit(simple, 500), rules, n_steps=100_000)
    for name, gain in ("none", 0), ("firm", 1.2):
        assert report[name].value == pytest.approx(-0.01 / (1 - (0.8 - 0.4 * gain) ** 2), rel=0.15)
    assert simple.history == 0


def test_it_is_an_ordinary_compiled_environment(simple, tmp_path):
    assert isinstance(simple, CompiledEnv) and simple.action_space == VALVE
    with warnings.catch_warnings(action="ignore"):
        check_env(copy.deepcopy(simple), skip_render_check=True)
    twin = pickle.loads(pickle.dumps(simple))
    assert np.array_equal(steps(twin, np.negative, 50)[3], steps(simple, np.negative, 50)[3])
    assert STAC("MlpPolicy", twin, backend="compiled").learn(100).active_loop == "compiled"
    assert PPO("MlpPolicy", twin, n_steps=64, n_epochs=1).learn(64).num_timesteps == 64
    assert "observation" in str(twin) and "20 steps" in str(twin)
    twin.plot(tmp_path / "fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_a_seed_gives_one_simulator(simple):
    assert np.array_equal(fit_simulator(lag_log(2000)).params, simple.params, equal_nan=True)


@pytest.mark.parametrize("delay", [3, 25])
def test_it_finds_a_dead_time(delay):
    env = fit_simulator(lag_log(2500, delay=delay, gain=0.02))
    assert env.history == delay
    responses = []
    for pulse in 0, 0.5:
        env.reset(seed=1)
        responses.append([env.step([pulse * (count == 0)])[0][0] for count in range(delay + 2)])
    assert np.subtract(*responses[::-1]) == pytest.approx([0] * delay + [0.2, 0.16], abs=0.025)


def test_units_offsets_copies_constants_and_a_wild_reading_do_no_harm():
    def shown(y, last):
        return [1e6 + 1e-2 * y[0], 7.0, 1e-9 * y[0], last]

    rows = lag(1500)
    rows = [(shown(y, rows[t - 1][1][0]), u, 1e5 * r, shown(z, u[0])) for t, (y, u, r, z) in enumerate(rows)]
    rows[700][0][2] = rows[699][3][2] = 9999.0
    env = fit_simulator(log_of(rows, observation_space=spaces.Box(-np.inf, np.inf, (4,), np.float64)))
    seen, actions, rewards, following, *_ = steps(env, lambda seen: [-2e8 * seen[2]], 3000)
    y, z = seen[:, 2] * 1e9, following[:, 2] * 1e9
    assert np.allclose((following[:, 0] - 1e6) * 100, z, atol=1e-3) and (following[:, 1] == 7).all()
    assert np.allclose(following[:, 3], actions[:, 0], atol=1e-3) and np.allclose(rewards, -1e5 * z**2, atol=30)
    assert np.std(z - 0.8 * y - 0.4 * actions[:, 0]) == pytest.approx(0.1, rel=0.1)


def test_noise_keeps_its_skew_and_a_set_point_its_rare_jumps():
    rng, y, target, rows = np.random.default_rng(0), 0.0, 0.0, []
    for _ in range(4000):
        u = rng.uniform(-1, 1)
        after = [0.5 * y + u + rng.exponential() - 1, rng.uniform(-1, 1) if rng.random() < 0.03 else target]
        rows.append(([y, target], [u], 0.0, after))
        y, target = after
    seen, _, _, following, *_ = steps(fit_simulator(log_of(rows)), lambda _: [0.0], 10_000)
    noise, jumps = following[:, 0] - 0.5 * seen[:, 0], following[:, 1] != seen[:, 1]
    assert np.quantile(noise, [0.05, 0.5, 0.99]) == pytest.approx(-np.log([0.95, 0.5, 0.01]) - 1, rel=0.15, abs=0.08)
    assert jumps.mean() == pytest.approx(0.03, abs=0.01) and following[jumps, 1].std() == pytest.approx(0.58, abs=0.1)


def set_points_under_two_controllers(rows):
    with warnings.catch_warnings(action="ignore"):
        env = fit_simulator(log_of(rows, action_space=VALVE))
    for gain in 2, 0.1:
        seen, _, _, following, *_ = steps(env, lambda seen, gain=gain: [gain * (seen[1] - seen[0])], 10_000)
        yield seen[:, 1], following[:, 1]


@pytest.mark.parametrize(("n", "seed"), [(600, 9), (600, 13), (1000, 3), (1000, 6)])
def test_a_set_point_with_a_handful_of_jumps_stays_still_whatever_the_controller(n, seed):
    """In these logs the held-out rows have one jump or none."""
    rows = follower(n, "jumps", seed=seed)
    tight, loose = (np.mean(now != then) for now, then in set_points_under_two_controllers(rows))
    assert tight == loose and 0.001 < tight < 0.02


def test_a_controller_does_not_cause_a_set_points_rough_spells():
    rows = follower(4000, "spells", noise=0.01)
    tight, loose = (np.std(then - 0.98 * now) for now, then in set_points_under_two_controllers(rows))
    assert tight == pytest.approx(loose, rel=0.05) and tight == pytest.approx(0.14, rel=0.25)


def test_inputs_that_are_large_where_the_noise_is_seldom_seem_needed():
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(2000) < 40, 30.0, 1.0)
    inputs = np.column_stack([rng.normal(size=2000), sizes[:, None] * rng.normal(size=(2000, 20))])
    chosen = select(np.ones((2000, 1)), inputs, 2 * inputs[:, 0] + sizes * rng.normal(size=2000), 1, 21)
    assert 0 in chosen and len(chosen) <= 3


def test_a_cost_never_becomes_a_profit():
    rng = np.random.default_rng(0)
    rows = [([0.0], [u], u - 0.31, [0.0]) for u in rng.uniform(0, 0.3, 500)]
    env = fit_simulator(log_of(rows, action_space=VALVE, autoreset="disabled"))
    assert max(steps(env, lambda _, u=u: [u], 5)[2].max() for u in np.linspace(0.3, 0.4, 21)) == pytest.approx(0)


def test_the_past_does_not_stand_in_for_a_bend_that_a_few_units_miss():
    data, rng = Dataset(Transitions.collect("Pendulum-v1", None, 500, seed=3), []), np.random.default_rng(3)
    assert Dynamics(data, data.split(np.arange(500), 3, rng)[0], 4, 7.2, rng).history == 0


def test_stock_stays_whole_and_orders_arrive_exactly():
    shop = gym.make("tdac/LostSales-v0", max_episode_steps=-1)
    rng, rule = np.random.default_rng(0), lambda stock: int(np.clip(16 - stock.sum(), 0, 15))
    rows = steps(shop, lambda stock: int(np.clip(rule(stock) + rng.integers(-2, 3), 0, 15)), 3000)
    _, orders, rewards, following, *_ = steps(fit_simulator(log_of(list(zip(*rows[:4], strict=True)))), rule, 10_000)
    assert (following == following.round()).all() and following.min() == 0 and (following[:, 1] == orders).all()
    assert rewards.mean() == pytest.approx(steps(shop, rule, 10_000)[2].mean(), rel=0.07)


@pytest.mark.parametrize("seed", range(4))
def test_rules_that_hold_far_less_or_more_stock_than_the_log_are_valued_sensibly(seed):
    """With no orders all demand is lost. A square in the fit would let a high stock run away."""
    shop, rng = gym.make("tdac/LostSales-v0", max_episode_steps=-1), np.random.default_rng(seed)
    rows = steps(shop, lambda stock: int(np.clip(16 - stock.sum() + round(1.5 * rng.normal()), 0, 15)), 2500, seed)
    env = fit_simulator(log_of(list(zip(*rows[:4], strict=True))))
    for level in 0, 22:
        own, true = (steps(one, lambda s, n=level: int(np.clip(n - s.sum(), 0, 5)), 4000)[2] for one in (env, shop))
        assert own.mean() == pytest.approx(true.mean(), rel=0.3)


def test_a_search_is_forgiven_new_readings_only_where_they_beat_every_logged_reward():
    """The log keeps near 0. The reward is the reading, so pushing up promises a record, and pushing down does not."""
    rows = [(y, u, z[0], z) for y, u, _, z in lag(1500, gain=2, noise=0.3)]
    model = Dynamics(Dataset(log_of(rows, action_space=VALVE), []), np.arange(1500), 2, 1, np.random.default_rng(0))
    wary = Blueprint(model)
    bold = wary.switched({fitted.BOLD_ABOVE: max(row[2] for row in rows)})
    up, down = ([steps(one.make(99), lambda _, u=u: [u], 99)[2][-1] for one in (wary, bold)] for u in (0.8, -0.8))
    assert up[1] > up[0] + 0.1 and down[1] == down[0]


def test_labels_endings_and_fines_come_as_in_a_finite_task():
    rng = np.random.default_rng(0)
    lake = gym.make("FrozenLake-v1", is_slippery=False)
    env = fit_simulator(Transitions.collect(lake, None, 6000, seed=0))
    seen, actions, rewards, following, ended, _ = steps(env, lambda _: int(rng.integers(4)), 3000)
    truth = np.array([lake.unwrapped.P[state][action][0] for state, action in zip(seen, actions, strict=True)])
    assert np.mean((ended == truth[:, 3]) & (ended | (following == truth[:, 1])) & (rewards == truth[:, 2])) > 0.98
    assert env.reset()[0] == 0


def test_masks_follow_the_state_and_a_dict_keeps_its_parts():
    rng, level, rows, masks = np.random.default_rng(0), 2, [], []
    for _ in range(1500):
        masks.append([level > 0, True, level < 4, True, True])
        action = [rng.choice(np.flatnonzero(masks[-1][:3])), rng.integers(2)]
        rows.append(({"level": level}, action, float(action[1] * level), {"level": (level := level + action[0] - 1)}))
    both = {"observation_space": spaces.Dict(level=spaces.Discrete(5)), "action_space": spaces.MultiDiscrete([3, 2])}
    env = fit_simulator(log_of(rows, action_masks=masks, **both))
    level = env.reset(seed=0)[0]["level"]
    for _ in range(200):
        assert env.action_masks().tolist() == [level > 0, True, level < 4, True, True]
        move = rng.choice(np.flatnonzero(env.action_masks()[:3]))
        seen, reward, *_ = env.step([move, 1])
        assert (seen["level"], reward) == (level + move - 1, level)
        level = seen["level"]


def test_a_tables_labels_stay_one_hot_and_its_infos_are_simulated():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shift": np.tile(["day", "late", "night"], 400), "speed": rng.uniform(1, 2, 1200)})
    table = table.assign(gain=table.speed * (table["shift"] == "day"), hours=1 / table.speed)
    env = fit_simulator(Transitions.from_dataframe(table, "shift", "speed", "gain", infos="hours"))
    seen, _, rewards, following, _, infos = steps(env, lambda _: [1.25], 50)
    assert np.array_equal(np.roll(seen, 1, axis=1), following) and np.allclose(rewards, 1.25 * seen[:, 0], atol=0.01)
    assert [info["hours"] for info in infos] == pytest.approx([0.8] * 50, abs=0.01)


def test_a_cosine_and_a_sine_stay_on_their_circle():
    env = fit_simulator(Transitions.collect("tdac/Pendulum-v0", None, 300, seed=0))
    following = steps(env, lambda seen: [np.sign(seen[2])], 300)[3]
    assert np.allclose(np.hypot(following[:, 0], following[:, 1]), 1, atol=1e-5)


def test_it_is_pessimistic_about_actions_that_the_log_never_came_near():
    """In the log, more is better. Beyond it, anything may happen."""
    rng = np.random.default_rng(0)
    rows = [([0.0], [u], u + 0.01 * rng.normal(), [0.0]) for u in rng.uniform(0, 0.3, 500)]
    env = fit_simulator(log_of(rows, action_space=VALVE, autoreset="disabled"))
    inside, outside = (steps(env, lambda _, u=u: [u], 50) for u in (0.28, 0.6))
    assert inside[2].mean() == pytest.approx(0.28, abs=0.01) and outside[2].mean() < 0.28
    assert (inside[5][0]["unsupported"], outside[5][0]["unsupported"]) == (0, 1)


def test_it_is_pessimistic_about_leaving_a_rule_that_had_no_noise():
    with pytest.warns(match="Add fresh random noise with a standard deviation of about 0.1 to 'action'"):
        env = fit_simulator(lag_log(1000, noise=0, gain=1))
    for action, is_unsupported in (-place(env, [0.1]), 0), ([0.1], 1):
        place(env, [0.1])
        assert env.step(action)[4]["unsupported"] == is_unsupported


def test_a_reward_formula_is_compiled_and_used():
    env = fit_simulator(lag_log(500), lambda seen, action, following: -abs(following[0] - 0.1) - action[0] ** 2)
    _, actions, rewards, following, *_ = steps(env, lambda seen: -0.2 * seen, 50)
    assert np.allclose(rewards, -abs(following[:, 0] - 0.1) - actions[:, 0] ** 2, atol=1e-5)
    assert STAC("MlpPolicy", pickle.loads(pickle.dumps(env))).learn(10).active_loop == "compiled"


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"load": 1}, []),
        ({"noise": 0}, ["no_exploration"]),
        ({"load": 1, "sees_load": 0.8, "noise": 0.05}, ["hidden_cause"]),
        ({"wear": 0.05}, ["memory"]),
    ],
)
def test_it_names_what_is_wrong_with_a_log(settings, kinds):
    assert kinds_of(lag_log(3000, **settings)) == kinds


@pytest.mark.parametrize(
    ("choose", "kinds"),
    [
        (lambda size, rng: rng.integers(100, size=len(size)), []),
        (lambda size, rng: rng.random(len(size)) < 0.02, []),
        (lambda size, rng: size > 0.9, ["no_exploration"]),
        (lambda size, rng: 0 * size, ["no_exploration"]),
    ],
    ids=["many labels", "a rare one", "a threshold", "only one"],
)
def test_choices_are_explored_unless_the_readings_tell_them(choose, kinds):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.random(3000), "gain": 1.0})
    table["offer"] = [f"offer {number}" for number in choose(table["size"], rng)]
    assert kinds_of(Transitions.from_dataframe(table, "size", "offer", "gain", terminated=True)) == kinds


def test_a_rule_of_whole_orders_is_no_exploration():
    shop = gym.make("tdac/LostSales-v0", max_episode_steps=-1)
    rows = steps(shop, lambda stock: int(np.clip(16 - stock.sum(), 0, 15)), 2000)
    assert kinds_of(log_of(list(zip(*rows[:4], strict=True)), action_space=shop.action_space)) == ["no_exploration"]


def test_a_controllers_own_sum_is_no_hidden_cause():
    rng, total = np.random.default_rng(1), [0.0]

    def pi(seen):
        total[0] += seen[0]
        return [-0.5 * seen[0] - 0.1 * total[0] + 0.1 * rng.normal()]

    assert kinds_of(lag_log(3000, load=1, policy=pi)) == []


@pytest.mark.parametrize(("gain", "kinds"), [(1, []), (-1, ["poor_fit"])])
def test_rows_of_a_plant_that_has_changed_are_predicted_badly(gain, kinds):
    later = [(y, [gain * u[0]], reward, z) for y, u, reward, z in lag(400, noise=1, seed=1)]
    data = Dataset(log_of(lag(400, noise=1) + later), [])
    model = Dynamics(data, np.arange(400), 2, 1, np.random.default_rng(0))
    assert [doubt.kind for doubt in Accuracy.of(model, np.arange(400, 800)).doubts()] == kinds


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: [pd.DataFrame()], TypeError, "from_dataframe"),
        (lambda: [lag_log(10)], ValueError, "10 transitions, too few"),
        (lambda: [lag_log(50), 3], TypeError, "cannot be called"),
        (lambda: [lag_log(50), lambda seen: 0], TypeError, "cannot be called"),
        (lambda: [lag_log(50), lambda seen, action: action], ValueError, "one finite number"),
        (lambda: [log_of([(np.full(200, t), [t], 0, np.full(200, t + 1)) for t in range(30)])], ValueError, "128"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fit_simulator(*arguments())
