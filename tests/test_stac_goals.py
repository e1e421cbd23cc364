"""`per` and `limits`: what STAC maximises, in every loop, and what it says of numbers that it cannot use."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger

import oracles
from helpers import DOUBLE, SMALL, Each, Toy, same_state, state, weights
from sb3_tdac import STAC, Transitions
from tdac_envs import CompiledEnv
from test_stac_update import critic_value, literal, split

STATES = np.linspace(0, 1, 101, dtype=np.float32)[:, None]


class Reporting(gym.Wrapper):
    def __init__(self, env, info):
        super().__init__(env)
        self.info = info

    def step(self, action):
        return *self.env.step(action)[:4], self.info(self.unwrapped.steps)


def draw(state, params, rng):
    state[0] = rng.random()


def job(state, action, params, rng):
    """A long job pays more per step, and less per hour. It also uses as much fuel as the state says."""
    fuel, state[0] = state[0] * action[0], rng.random()
    return 1 + action[0] + 0.1 * rng.normal(), False, (1 + 3 * action[0], fuel)


def jobs():
    return CompiledEnv(draw, job, spaces.Box(0, 1, (1,)), spaces.Discrete(2), info=["hours", "fuel"])


def harvest(state, action, params, rng):
    """Waiting earns 1 a step for up to ten steps, and leaving at once earns 3: more per step, and less in all."""
    state[0] += 0.1
    return (3.0 * (state[0] < 0.15), True) if action[0] else (1.0, state[0] > params[0])


def field(limited):
    env = CompiledEnv(
        lambda state, params, rng: None, harvest, spaces.Box(0, 2, (1,)), spaces.Discrete(2), [9 if limited else 0.95]
    )
    return TimeLimit(env, 10) if limited else env


def choices(model):
    return model.predict(STATES, deterministic=True)[0]


@pytest.mark.parametrize("source", ["reward", "td_error"])
def test_durations_by_hand(source, backend):
    env = Toy(reward=lambda step, _: float(step), ends=2, terminates=True)
    timed = Reporting(env, lambda step: {"hours": 0.5 * step})
    model = literal(timed, backend, per="hours", reset_delay=7, average_reward_from=source)
    critic, eta = split(model)[1], 0.0
    model.learn(3)
    for step, (here, there) in enumerate([(0, 1), (1, 3), (3, 4)], 1):
        value, surplus = critic_value(env.seen[here]), step - eta * 0.5 * step
        delta = surplus + critic_value(env.seen[there])(critic) - value(critic)
        critic = critic + 0.2 * delta * oracles.jacobian(value, critic)
        eta += 0.05 * (surplus if source == "reward" else delta)
    assert split(model)[1] == pytest.approx(critic)
    assert model.average_reward == pytest.approx(eta)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_an_episodes_return_by_hand(gamma, backend):
    env = Toy(reward=lambda step, _: float(step), ends=2, terminates=True)
    model = literal(env, backend, per="episode", gamma=gamma, reset_delay=7)
    critic = split(model)[1]
    model.learn(3)
    for step, (here, there) in enumerate([(0, 1), (1, None), (3, 4)], 1):
        value, later = critic_value(env.seen[here]), critic_value(env.seen[there])(critic) if there else 0
        critic = critic + 0.2 * (step + gamma * later - value(critic)) * oracles.jacobian(value, critic)
    assert split(model)[1] == pytest.approx(critic)


@pytest.mark.parametrize(("per", "best", "rate"), [("step", 1, 2), ("hours", 0, 1)])
def test_the_unit_decides_which_job_is_best(per, best, rate):
    model = STAC("MlpPolicy", jobs(), per=per, seed=0).learn(30_000)
    assert model.active_loop == "compiled" and (choices(model) == best).all()
    assert model.average_reward == pytest.approx(rate, rel=0.05)


@pytest.mark.parametrize("per", ["episode", "auto"])
@pytest.mark.parametrize("limited", [False, True], ids=["it terminates", "a time limit ends it"])
def test_per_episode_maximises_the_total_and_not_the_rate(limited, per):
    total, rate = (STAC("MlpPolicy", field(limited), seed=0, **goal) for goal in ({"per": per}, {"reset_delay": 0}))
    assert [model.learn(40_000).predict([0.0], deterministic=True)[0] for model in (total, rate)] == [0, 1]
    assert total.average_reward == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_the_deterministic_policy_meets_a_limit_at_little_cost(seed):
    """Long jobs below the state x use x^2 / 2 of fuel, so a limit of 0.08 allows them 40% of the time."""
    long = choices(STAC("MlpPolicy", jobs(), limits={"fuel": 0.08}, seed=seed).learn(400_000))
    assert np.mean(long * STATES[:, 0]) <= 0.081
    assert long.mean() > 0.35


def test_the_tighter_of_two_limits_binds_and_can_be_loosened():
    model = STAC("MlpPolicy", jobs(), limits={"fuel": 0.3, "hours": 1.6}, seed=0).learn(500_000)
    assert 0.1 < choices(model).mean() <= 0.21
    model.limits["hours"] = 9.0
    assert 0.65 < choices(model.learn(400_000, reset_num_timesteps=False)).mean() < 0.79
    model.limits = {"fuel": 0.3}
    with pytest.raises(ValueError, match="Change only their values"):
        model.learn(1)


def test_a_limit_that_cannot_be_met_is_named_with_its_excess():
    with pytest.warns(UserWarning, match=r"'hours' averages 1 per step, which is 0.5 above its limit of 0.5") as caught:
        STAC("MlpPolicy", jobs(), limits={"hours": 0.5, "fuel": 1}, seed=0).learn(60_000)
    assert [warning.message.kind for warning in caught] == ["limits"]
    assert "fuel" not in str(caught[0].message)


def test_a_run_that_is_too_short_to_know_says_so():
    with pytest.warns(UserWarning, match="too short to show"):
        STAC("MlpPolicy", jobs(), limits={"fuel": 0.01}, seed=0).learn(2500)


@pytest.mark.filterwarnings("ignore::sb3_tdac.RunWarning")
@pytest.mark.parametrize(
    ("make", "goal"),
    [
        (jobs, {"per": "hours", "limits": {"fuel": 0.01}}),
        (lambda: TimeLimit(jobs(), 7), {"per": "episode", "limits": {"fuel": 0.5}}),
    ],
    ids=["per hour", "per episode"],
)
def test_every_loop_and_a_save_in_a_validation_give_one_run(make, goal):
    def build():
        return STAC("MlpPolicy", make(), seed=0, policy_kwargs=SMALL, **goal)

    compiled, watched, own, env = build().learn(13_000), build().learn(13_000, Each(lambda _: True)), build(), make()
    assert (compiled.active_loop, watched.active_loop) == ("compiled", "python")
    assert same_state(state(compiled), state(watched))

    first, file = build().learn(6500), io.BytesIO()
    first.save(file)
    resumed = STAC.load(file, first.env, force_reset=False).learn(6500, reset_num_timesteps=False)
    assert same_state(state(resumed), state(compiled))

    seen = env.reset(seed=0)[0]
    for _ in range(13_000):
        seen, reward, terminated, truncated, info = env.step(own.act(seen))
        own.observe(reward, seen, terminated, truncated, info=info)
        seen = env.reset()[0] if truncated else seen
    assert np.array_equal(weights(own), weights(compiled))


@pytest.mark.filterwarnings("ignore::sb3_tdac.RunWarning")
@pytest.mark.parametrize("options", [{}, {"optimizer_class": torch.optim.Adam}], ids=["rms", "adam"])
def test_torch_goes_through_a_validation_as_the_kernels_do(options):
    def build():
        network = SMALL | DOUBLE | options
        return STAC("MlpPolicy", jobs(), per="hours", limits={"fuel": 0.01}, seed=0, policy_kwargs=network)

    if options:
        model = build().learn(1001)
        before = state(model)[("_state", "actor_latest")]
        assert not torch.equal(state(model.learn(5))[("_state", "actor_latest")], before)
        return
    compiled = build().learn(4950)
    reference = copy.deepcopy(compiled)
    reference.backend = "torch"
    ours, theirs = (state(model.learn(150, reset_num_timesteps=False)) for model in (compiled, reference))
    assert ours[("_state", "reviews.validation.length")] > 0
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


class Dumps(KVWriter):
    def write(self, key_values, key_excluded, step=0):
        self.last = dict(key_values)


@pytest.mark.parametrize("callback", [None, Each(lambda _: True)], ids=["compiled", "python"])
def test_the_means_of_named_numbers_are_logged_per_the_goals_unit(callback):
    model, dumps = STAC("MlpPolicy", make_vec_env(jobs, 2), 0.0, per="hours", seed=0), Dumps()
    model.set_logger(Logger(None, [dumps]))
    model.learn(2000, callback)
    logged = [dumps.last[key] for key in ("info/hours", "info/fuel", "rollout/reward_per_hours")]
    assert logged == pytest.approx([2.5, 0.25 / 2.5, 1.5 / 2.5], rel=0.12)


@pytest.mark.parametrize("source", ["function", "log"])
def test_imitation_counts_the_teachers_hours(source):
    log = Transitions.collect(jobs(), lambda _: 1, 300, seed=0)
    model = STAC("MlpPolicy", jobs(), per="hours", seed=0).imitate(log if source == "log" else lambda _: 1, 300)
    assert model.average_reward == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    ("info", "fact"),
    [
        ({"hour": 1}, r"without 'hours' \(it has \['hour'\]\)"),
        ({"hours": -1.0}, "negative duration"),
        ({"hours": np.nan}, "NaN"),
        ({"hours": "2"}, "not made of real numbers"),
        ({"hours": [1, 2]}, "of shape"),
    ],
)
def test_a_bad_duration_names_the_step_and_teaches_nothing(info, fact):
    model = STAC("MlpPolicy", Reporting(Toy(), lambda step: {"hours": 1} if step < 3 else info), per="hours")
    with pytest.raises(ValueError, match=f"At step 3 .*{fact}.*Give"):
        model.learn(5)
    assert model._n_updates == 2
    model.act([0, 0])
    before = state(model)
    with pytest.raises(ValueError, match=f"observe got .*{fact}.*Call observe again"):
        model.observe(1.0, [0, 0], info=info)
    assert same_state(state(model), before)


def backwards(state, action, params, rng):
    state[0] += 1
    return 0.0, False, (3.5 - state[0],)


@pytest.mark.parametrize(("per", "message"), [("hours", "step 4 .*negative duration"), ("days", "step 1 .*'days'")])
def test_the_compiled_loop_refuses_the_same(per, message):
    env = CompiledEnv(
        lambda state, params, rng: None, backwards, spaces.Box(0, 9, (1,)), spaces.Discrete(2), info=["hours"]
    )
    with pytest.raises(ValueError, match=message):
        STAC("MlpPolicy", env, per=per).learn(10)


@pytest.mark.parametrize(
    "goal",
    [
        {"per": 3},
        {"limits": 0.3},
        {"limits": {"fuel": "0.3"}},
        {"limits": {"fuel": np.nan}},
        {"limits": {"fuel": True}},
    ],
    ids=str,
)
def test_a_goal_that_is_not_one_is_refused(goal):
    with pytest.raises(ValueError, match=r"per is|limit"):
        STAC("MlpPolicy", jobs(), **goal)


def test_per_step_warns_once_that_it_does_not_count_when_episodes_end(recwarn):
    for goal in {}, {"per": "episode"}, {"per": "step", "reset_delay": 0}, {"per": "step"}:
        STAC("MlpPolicy", field(False), **goal).learn(3000)
    assert [warning.message.kind for warning in recwarn] == ["terminations"]
