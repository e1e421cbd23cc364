"""``find_policy`` on logs, judged on the systems that made them."""

import itertools
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from plants import VALVE, follower, lag, lag_log, log_of
from sb3_tdac import STAC, Transitions, evaluate_policies, find_policy
from sb3_tdac.evaluation.intervals.units import Noise
from sb3_tdac.evaluation.scores import Mean
from sb3_tdac.fitting.dataset import Dataset
from sb3_tdac.search.judges import Level, Votes
from test_export_c import Compiled

VALVES = spaces.Box(0, 1, (2,))


def search(log, seconds=2, **more):
    return find_policy(log, seconds=seconds, workers=1, **more)


def cost(policy, **settings):
    return -np.mean([row[2] for row in lag(3000, policy=policy, seed=9, **settings)])


def controller(model):
    state = [None]

    def control(seen):
        action, state[0] = model.predict(seen, state[0], np.array([state[0] is None]), deterministic=True)
        return action

    return control


def kinds(found):
    return [doubt.kind for doubt in found.result.warnings]


@pytest.mark.slow
def test_a_plant_with_dead_time_gets_a_better_controller_that_remembers(tmp_path):
    found = search(lag_log(4000, delay=2, gain=0.9, noise=0.15), 5)
    before, after = cost(lambda seen: -0.9 * seen, delay=2), cost(controller(found.model), delay=2)
    assert found.result.verdict == "better" and found.model.history == 2 and after < 0.9 * before
    assert found.result.value == pytest.approx(-after, rel=0.25)
    assert found.report["logged, without noise"].value == pytest.approx(-before, rel=0.3)
    assert "by simulators" in " ".join(str(found).split()) and not hasattr(found, "policy")
    found.plot(tmp_path / "policy.png")
    found.model.save(tmp_path / "model")
    assert STAC.load(tmp_path / "model").history == 2


@pytest.mark.slow
def test_a_tight_loop_gets_a_linear_controller_that_is_an_ordinary_model(tmp_path):
    """A gain of 2 leaves no error at all, and the logged one is 1."""
    found = search(log_of(follower(3000, "steps", gain=1, noise=0.2), action_space=VALVE), 5)
    before, after = (
        -np.mean([row[2] for row in follower(5000, "steps", policy=policy, seed=9)])
        for policy in (lambda seen: [seen[1] - seen[0]], controller(found.model))
    )
    assert after < before / 30 and "No run beat a linear controller" in " ".join(str(found).split())
    found.model.save(tmp_path / "model")
    loaded, seen = STAC.load(tmp_path / "model"), np.float32([0.1, 0.15])
    assert controller(loaded)(seen) == controller(found.model)(seen) == pytest.approx(0.1, abs=0.015)
    if shutil.which("cc"):
        assert Compiled(loaded, tmp_path).step(seen) == pytest.approx(controller(loaded)(seen), abs=1e-5)
    loaded.export(tmp_path / "model.onnx")
    for _ in range(50):
        loaded.observe(-float(loaded.act(seen)[0] ** 2), seen)
    assert loaded.num_timesteps == found.model.num_timesteps + 50


def test_a_log_without_noise_gets_advice_and_a_copy_of_its_rule():
    found = search(lag_log(600, gain=0.8, noise=0), 60)
    assert (found.result.verdict, kinds(found), found.n_steps) == ("unclear", ["no_exploration"], 0)
    assert abs(found.result.gain) < 0.002
    assert "standard deviation of about 0.1" in found.result.warnings[0] and found.plot()
    assert found.model.predict(np.float32([0.2]), deterministic=True)[0] == pytest.approx(-0.16, abs=0.02)


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (lambda: lag_log(2000, load=1, sees_load=0.8, noise=0.05), "hidden_cause"),
        (lambda: lag_log(25, noise=1), "few_rows"),
    ],
)
def test_a_trap_is_never_better(log, kind):
    found = search(log(), 1)
    assert found.result.verdict == "unclear" and kind in kinds(found)


def test_only_taking_the_noise_away_is_not_better():
    """The logged gain is the best there is."""
    found = search(lag_log(3000, gain=2, noise=0.3))
    assert found.result.verdict == "unclear" and found.report["logged, without noise"].verdict == "better"
    assert found.result.gain_interval[0] > 0 and "Take the noise out" in " ".join(str(found).split())


@pytest.mark.parametrize("disagreement", [0.01, 0.2, 1.0])
def test_a_gain_is_as_uncertain_as_the_cost_that_it_is_a_share_of(disagreement):
    """The policy saves half of a cost of 5. The log knows that cost to within 1, however its simulators agree."""
    rng, n_held = np.random.default_rng(0), 0
    for _ in range(400):
        levels = -5 + rng.normal() + disagreement * rng.normal(size=12)
        gains = [Mean(-level / 2, np.array([1.0, -1.0]), np.ones(2), 0.0) for level in levels]
        low, high = Votes(gains, 0, level=Level(levels, Noise(1.0, 50))).interval()
        n_held += low <= 2.5 <= high
    assert 370 <= n_held <= 396


def test_the_search_and_the_verdict_share_no_episode():
    rows = lag(1000)
    data = Dataset(log_of(rows, action_space=VALVE, episode_ids=np.arange(1000) // 10), [])
    own, held = data.split(np.arange(1000), 3, np.random.default_rng(0))
    assert not {*own // 10} & {*held // 10} and len(own) + len(held) == 1000 and abs(len(held) - 333) < 10


def visits(n, seed):
    """A coupon pays for new visitors only. Nobody without an address can get one."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"kind": rng.choice(["new", "old", "lost"], n), "age": rng.uniform(20, 70, n)})
    table["known"] = table.age < 60
    table["offer"] = np.where(table.known & (rng.random(n) < 0.5), "coupon", "none")
    table["sent"] = 1.0 * (table.offer == "coupon")
    return table.assign(spend=table.sent * np.where(table.kind == "new", 1, -1) + rng.normal(size=n))


def test_one_off_decisions_give_a_function_of_the_tables_columns_that_keeps_to_its_masks():
    def read(table):
        columns = ["kind", "known"], "offer", "spend"
        return Transitions.from_dataframe(table, *columns, terminated=True, action_masks={"coupon": "known"})

    found, fresh = search(read(visits(3000, 0))), visits(2000, 1)
    assert found.result.verdict == "better" and "by evaluate_policies" in " ".join(str(found).split())
    assert np.array_equal(
        pickle.loads(pickle.dumps(found.policy))(fresh), np.where((fresh.kind == "new") & fresh.known, "coupon", "none")
    )
    assert evaluate_policies(read(fresh), {"found": found.policy})["found"].gain == pytest.approx(0.4, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [spaces.MultiBinary(2), spaces.MultiDiscrete([3, 2], start=[-1, 0]), spaces.Box(0, 1, (2,), np.int64), VALVES],
    ids=str,
)
def test_each_of_several_actuators_is_set_from_a_dict_of_readings(space):
    """The first pays where the light is on, and the second where the level is low."""
    rng, rows, _ = np.random.default_rng(0), [], space.seed(0)
    seen = [{"light": rng.integers(2), "level": rng.uniform(-1, 1, 1)} for _ in range(1201)]
    for now, following in itertools.pairwise(seen):
        first, second = action = space.sample()
        rows.append((now, action, first * (now["light"] - 0.5) - second * now["level"][0], following))
    readings = spaces.Dict(light=spaces.Discrete(2), level=spaces.Box(-1, 1, (1,)))
    found = search(log_of(rows, observation_space=readings, action_space=space), 4)
    first, second = controller(found.model)({"light": 1, "level": np.float32([0.8])})
    assert first > 0.8 and second < 0.2 and found.result.verdict == "better"


def test_a_table_of_several_amounts_gets_a_table_back():
    table = pd.DataFrame(np.random.default_rng(0).uniform(0, 10, (600, 3)), columns=["size", "heat", "time"])
    table["worth"] = table["heat"] - table["time"]
    found = search(Transitions.from_dataframe(table, "size", ["heat", "time"], "worth", terminated=True), 4)
    chosen = found.policy(table.tail(3))
    assert list(chosen.index) == [597, 598, 599] and (chosen["heat"] > 8).all() and (chosen["time"] < 2).all()


@pytest.mark.slow
def test_a_discount_values_keeping_a_customer():
    """Care costs 1 of a week's 3, and cuts the chance of leaving from 0.3 to 0.05. It pays only in the long run."""
    rng, weeks, left = np.random.default_rng(0), [], np.arange(1500)
    for week in range(15):
        cares = rng.random(len(left)) < 0.5
        leaves = rng.random(len(left)) < np.where(cares, 0.05, 0.3)
        columns = {"id": left, "week": week, "size": 1, "care": cares, "margin": 3 - cares, "gone": leaves}
        weeks.append(pd.DataFrame(columns))
        left = left[~leaves]
    table = pd.concat(weeks)
    log = Transitions.from_dataframe(table, "size", "care", "margin", episode="id", time="week", terminated="gone")
    for gamma, cares, value in (0.9, True, 2 / (1 - 0.9 * 0.95)), (0.2, False, 3 / (1 - 0.2 * 0.7)):
        found = search(log, gamma=gamma)
        assert found.policy(table.head(1)).tolist() == [cares] and found.result.verdict == "better"
        assert found.result.value == pytest.approx(value, rel=0.1)


@pytest.mark.slow
def test_a_limit_on_a_logged_number_is_kept():
    rng = np.random.default_rng(0)
    speeds = rng.uniform(-1, 1, 2000)
    rows = [([0.0], [speed], speed + 0.1 * rng.normal(), [0.0]) for speed in speeds]
    log = log_of(rows, action_space=VALVE, infos={"fumes": speeds + 1}, autoreset="disabled")
    found = search(log, 4, limits={"fumes": 1.5})
    assert 0.2 < found.model.predict(np.float32([0]), deterministic=True)[0][0] < 0.51


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": np.negative}, "whose baseline is the logged policy"),
        ({"per": "hours"}, "no number called 'hours'"),
        ({"per": "episode"}, "too few episodes"),
        ({"gamma": 1}, "returns are endless"),
        ({"gamma": 2}, "gamma"),
        ({"gamma": 0.9, "per": "episode"}, "no discount"),
    ],
)
def test_what_a_log_cannot_answer_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_policy(lag_log(100), **arguments)


def test_a_simulator_takes_no_gamma_and_a_table_is_no_log():
    with pytest.raises(ValueError, match="without a discount"):
        find_policy("tdac/Pendulum-v0", gamma=0.9)
    with pytest.raises(TypeError, match="from_dataframe"):
        find_policy(visits(50, 0))


def test_a_short_log_of_a_plant_with_a_long_dead_time_gets_a_policy_that_sees_it():
    rng, level, rows = np.random.default_rng(0), 0.0, []
    valves = rng.uniform(-1, 1, (450, 1))
    for valve, arriving in zip(valves[12:], valves, strict=False):
        following = 0.5 * level + arriving[0] + 0.01 * rng.normal()
        rows.append(([level], valve, -(following**2), [following]))
        level = following
    assert search(log_of(rows)).model.history == 12
