"""TDAC as its users meet it: SB3's off-policy contract, the buffer, the goals, and what it learns."""

import copy
import io
import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, IdentityEnv, IdentityEnvBox, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import Each, Toy, same_state, state, weights
from sb3_tdac import TDAC, ByUpdate, DivergenceError, RunWarning
from sb3_tdac.tdac import MlpPolicy

ONE = spaces.Box(-1, 1, (1,))


def build(env, **arguments):
    return TDAC("MlpPolicy", env, **{"seed": 0} | arguments)


def best(model, *observation, **keywords):
    return model.predict(np.float32(observation), deterministic=True, **keywords)[0]


class Scripted(gym.Env):
    """`move(state, action, rng)` gives the next state, the reward, whether it terminates, and the info."""

    def __init__(self, move, action_space, start=0.0):
        self.move, self.action_space, self.start = move, action_space, start
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.start
        return np.float32([self.state]), {}

    def step(self, action):
        self.state, reward, terminated, info = self.move(self.state, action, self.np_random)
        return np.float32([self.state]), float(reward), bool(terminated), False, info


# SB3's own checks of an off-policy algorithm


@pytest.mark.parametrize("env", [IdentityEnv(4), IdentityEnvBox(eps=0.5)], ids=["discrete", "box"])
def test_it_learns_sb3s_identity_tasks(env):
    model = build(env, gamma=0.4).learn(1500)
    assert evaluate_policy(model, Monitor(env), n_eval_episodes=5)[0] >= 90


@pytest.mark.parametrize(
    ("arguments", "n_envs", "n_updates"),
    [
        ({}, 1, 80),
        ({}, 4, 80),
        ({"gradient_steps": 1}, 4, 20),
        ({"gradient_steps": 0}, 1, 0),
        ({"train_freq": 4, "gradient_steps": 3}, 1, 60),
        ({"train_freq": (8, "step")}, 1, 80),
        ({"train_freq": (2, "episode"), "gradient_steps": 5}, 1, 20),
        ({"action_repeat": 5}, 1, 16),
    ],
)
def test_updates_come_as_in_sac(arguments, n_envs, n_updates):
    env = DummyVecEnv([lambda: Toy(ends=10)] * n_envs)
    assert build(env, learning_starts=20, **arguments).learn(100)._n_updates == n_updates


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_freq": (1, "close")},
        {"train_freq": "1"},
        {"gradient_steps": -2},
        {"batch_size": 0},
        {"buffer_size": 2},
        {"gamma": 1},
        {"tau": 2},
        {"ent_coef": "auto_0.1"},
        {"reset_delay": 5},
        {"policy_kwargs": {"optimizer_class": torch.optim.SGD}},
        {"policy_kwargs": {"share_features_extractor": True}},
    ],
    ids=str,
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments.get("policy_kwargs", arguments)))):
        build(Toy(), **arguments)


@pytest.mark.parametrize(
    ("policy", "env", "arguments"),
    [
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36, n_channels=1), {}),
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36, n_channels=1, discrete=False), {}),
        ("MultiInputPolicy", SimpleMultiObsEnv(), {}),
        ("MlpPolicy", Toy(spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2, 2), np.float64)), {}),
        ("MlpPolicy", Toy(), {"policy_kwargs": {"dtype": torch.float64}}),
    ],
)
def test_other_observations_and_networks_learn_and_reload(policy, env, arguments, tmp_path):
    model = TDAC(policy, env, buffer_size=100, learning_starts=10, batch_size=4, seed=0, **arguments)
    first = weights(model)
    model.learn(14).save(tmp_path / "model")
    assert np.mean(weights(model) != first) > 0.2
    seen = env.reset()[0]
    action = model.predict(seen, deterministic=True)[0]
    assert env.action_space.contains(action)
    assert np.array_equal(TDAC.load(tmp_path / "model").predict(seen, deterministic=True)[0], action)


def test_sb3s_callbacks_wrappers_and_logs_work(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2))
    model = build(env, tensorboard_log=str(tmp_path))
    evaluation = EvalCallback(VecNormalize(make_vec_env("Pendulum-v1")), eval_freq=200, n_eval_episodes=1, verbose=0)
    model.learn(400, [evaluation, CheckpointCallback(200, str(tmp_path), save_replay_buffer=True)])
    assert np.isfinite(evaluation.last_mean_reward)
    fresh = build("Pendulum-v1")
    fresh.load_replay_buffer(tmp_path / "rl_model_replay_buffer_400_steps.pkl")
    assert fresh.replay_buffer.size() == 400
    assert b"train/td_error_sq" in next((tmp_path / "TDAC_1").iterdir()).read_bytes()


def test_the_policy_saves_alone(tmp_path):
    model = build("Pendulum-v1").learn(300)
    model.policy.save(tmp_path / "policy")
    assert best(MlpPolicy.load(tmp_path / "policy"), 1, 0, 0) == best(model, 1, 0, 0)


def test_a_rate_of_zero_changes_nothing_and_a_schedule_is_followed():
    for rate in (0.0, lambda _: 0.0, ByUpdate(lambda _: 0.0)):
        model = build("tdac/Pendulum-v0", learning_rate=rate)
        first = weights(model)
        assert weights(model.learn(300)) == pytest.approx(first, abs=0)


# One run, however it is driven


@pytest.mark.parametrize("arguments", [{}, {"history": 2, "action_repeat": 3}, {"buffer_size": 150}], ids=str)
def test_with_its_buffer_a_loaded_model_goes_on_exactly(arguments, tmp_path):
    whole = build(make_vec_env("CartPole-v1", 2, seed=0), **arguments).learn(800)
    env = make_vec_env("CartPole-v1", 2, seed=0)
    half = build(env, **arguments).learn(410)
    half.save(tmp_path / "model")
    half.save_replay_buffer(tmp_path / "buffer")
    loaded = TDAC.load(tmp_path / "model", env, force_reset=False)
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert same_state(state(loaded.learn(390, reset_num_timesteps=False)), state(whole))


def test_the_compiled_loop_the_python_loop_and_a_users_own_agree():
    compiled = build("tdac/CartPole-v0").learn(600)
    python = build("tdac/CartPole-v0").learn(600, Each(lambda _: None))
    assert (compiled.active_loop, python.active_loop) == ("compiled", "python")
    assert same_state(state(compiled), state(python))
    env = gym.make("tdac/CartPole-v0")
    own = build(None, observation_space=env.observation_space, action_space=env.action_space)
    seen = env.reset(seed=0)[0]
    for _ in range(600):
        seen, reward, terminated, truncated, _ = env.step(own.act(seen))
        own.observe(reward, seen, terminated, truncated)
        if terminated or truncated:
            seen = env.reset()[0]
    assert np.array_equal(weights(own), weights(python))


def test_an_overridden_action_is_stored_as_it_was_done():
    model = build(None, observation_space=ONE, action_space=ONE)
    model.act([0.5])
    model.observe(2.0, [0.25], action=[0.75])
    rows = model.replay_buffer.rows
    assert (rows.observations[1:3, 0].tolist(), rows.actions[1, 0], rows.outcomes[1]["reward"]) == (
        [0.5, 0.25],
        0.75,
        2,
    )


def test_without_its_buffer_a_loaded_model_keeps_its_level(tmp_path):
    def score(model):
        return evaluate_policy(model, make_vec_env("tdac/Pendulum-v0", 20, seed=0), 20)[0]

    model = build("tdac/Pendulum-v0").learn(6000)
    model.save(tmp_path / "model")
    level, loaded = score(model), TDAC.load(tmp_path / "model", gym.make("tdac/Pendulum-v0"), seed=1)
    assert level > -220
    for _ in range(3):
        assert score(loaded.learn(500)) > level - 40


# The buffer


def test_memory_follows_the_rows_stored():
    psutil = pytest.importorskip("psutil")
    env = Toy(spaces.Box(-1, 1, (500,)))
    build(env).learn(10)
    before = psutil.Process().memory_info().rss
    model = build(env, buffer_size=1_000_000).learn(10)
    twin, file = copy.deepcopy(model), io.BytesIO()
    twin.save_replay_buffer(file)
    assert twin.replay_buffer.size() == 10
    assert psutil.Process().memory_info().rss - before < 100e6
    assert file.tell() < 50e3


def test_a_buffer_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GB.*Use buffer_size="):
        build(Toy(), buffer_size=10**12)


def test_a_smaller_buffer_keeps_the_latest_rows_and_a_wrong_file_changes_nothing(tmp_path):
    model = build(Toy(reward=lambda step, _: float(step))).learn(100)
    model.save_replay_buffer(tmp_path / "buffer")
    small = build(Toy(), buffer_size=30)
    small.load_replay_buffer(tmp_path / "buffer")
    model.buffer_size = 30
    for one in (small, model.learn(0, reset_num_timesteps=False)):
        outcomes = one.replay_buffer.rows.outcomes
        assert sorted(outcomes["reward"][outcomes["successor"] > 0]) == list(range(72, 101))
    with pytest.raises(ValueError, match="widths"):
        build(Toy(ONE)).load_replay_buffer(tmp_path / "buffer")
    (tmp_path / "cut.pkl").write_bytes((tmp_path / "buffer.pkl").read_bytes()[:900])
    with pytest.raises(ValueError, match="cut off"):
        small.load_replay_buffer(tmp_path / "cut")
    assert small.replay_buffer.size() == 29


def test_a_bad_step_never_enters_the_buffer(backend):
    model = build(Toy(reward=lambda step, _: math.nan if step == 15 else 1.0), learning_starts=10, backend=backend)
    with pytest.raises(ValueError, match="step 15"):
        model.learn(20)
    assert model.replay_buffer.size() == 14
    assert np.isfinite(weights(model.learn(5))).all()
    assert model.replay_buffer.size() == 19


def test_a_rate_far_too_high_leaves_a_model_that_saves(backend, tmp_path):
    model = build("Pendulum-v1", learning_rate=1e12, learning_starts=10, backend=backend)
    with pytest.raises(DivergenceError, match="Lower learning_rate"):
        model.learn(100)
    model.save(tmp_path / "model")
    assert np.isfinite(weights(TDAC.load(tmp_path / "model"))).all()


# What is maximised


def wait_or_harvest(age, action, _):
    """Harvesting at once pays 5 in one step, and waiting pays 15 in ten."""
    return age + 1, (15 if age >= 9 else 5) * action, action == 1 or age >= 9, {}


def test_auto_counts_per_episode_from_the_first_termination_and_step_does_not(tmp_path):
    model = build(Scripted(wait_or_harvest, spaces.Discrete(2)))
    assert model.goal.per == "step"
    model.learn(6000).save(tmp_path / "model")
    assert (best(model, 0), best(model, 9)) == (0, 1)
    assert TDAC.load(tmp_path / "model").goal.per == "episode"
    hasty = build(Scripted(wait_or_harvest, spaces.Discrete(2)), per="step").learn(3000)
    assert (best(hasty, 0), hasty.goal.per) == (1, "step")


def test_a_policy_that_seeks_a_costly_ending_is_named():
    def run_or_trip(_, action, rng):
        return rng.random(), -5 if action else -1, action == 1, {}

    with pytest.warns(RunWarning, match="per='step'"):
        assert best(build(Scripted(run_or_trip, spaces.Discrete(2))).learn(2000), 0.5) == 1
    assert best(build(Scripted(run_or_trip, spaces.Discrete(2)), per="step").learn(2000), 0.5) == 0


def test_per_a_duration_prefers_the_better_rate():
    def job(_, action, rng):
        return rng.random(), (3, 2)[action] + rng.normal(0, 0.1), False, {"hours": (6, 1)[action]}

    model = build(Scripted(job, spaces.Discrete(2)), per="hours").learn(2000)
    assert best(model, 0.5) == 1
    assert 1.3 < model.average_reward < 2.05


def test_a_limit_is_met_at_little_loss():
    def burn(_, action, rng):
        return rng.random(), action[0] + rng.normal(0, 0.05), False, {"fuel": action[0] ** 2}

    means = []
    for seed in range(3):
        model = build(Scripted(burn, spaces.Box(0.1, 1, (1,))), limits={"fuel": 0.25}, seed=seed).learn(30_000)
        actions = model.predict(np.linspace(0, 1, 50, dtype=np.float32)[:, None], deterministic=True)[0]
        assert np.mean(actions**2) < 0.255
        means.append(actions.mean())
    assert np.median(means) > 0.42


# What it learns


def test_masks_are_obeyed_and_the_best_allowed_action_is_learnt():
    class Stall(Toy):
        def action_masks(self):
            return np.array([True, self.steps % 3 > 0, self.steps % 2 > 0])

        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    model = build(Stall(action_space=spaces.Discrete(3), ends=9)).learn(2000)
    assert [best(model, 0, 0, action_masks=mask) for mask in ([1, 1, 1], [1, 1, 0], [1, 0, 0])] == [2, 1, 0]


def test_a_mixed_action_is_learnt():
    def mix(_, action, rng):
        return rng.random(), (action["valve"] == 2) - abs(math.asinh(action["dose"][0]) - 3), False, {}

    space = spaces.Dict(dose=spaces.Box(0, 5000, (1,)), valve=spaces.Discrete(3))
    action = best(build(Scripted(mix, space), gamma=0.5).learn(3000), 0.5)
    assert (action["valve"], action["dose"][0]) == (2, pytest.approx(10, rel=0.2))


@pytest.mark.parametrize("space", [spaces.Box(-900, 900, (1,)), spaces.Box(0, 5000, (1,), np.int64)], ids=str)
def test_under_a_fixed_charge_it_does_exactly_nothing_until_acting_pays(space):
    def restock(need, action, rng):
        cost = max(need - max(action[0], 0), 0) + min(abs(action[0]) / 20, 10) + 5 * (action[0] != 0)
        return 30.0 * (rng.random() < 0.5), -cost, False, {}

    model = build(Scripted(restock, space), gamma=0.5).learn(6000)
    assert best(model, 0)[0] == 0
    assert 28 < best(model, 30)[0] < 80


def test_a_policy_that_does_nothing_still_tries_an_amount_now_and_then():
    amounts = []

    def charge(state, action, rng):
        amounts.append(action[0])
        return rng.random(), rng.normal() - 10 * (action[0] != 0), False, {}

    model = build(Scripted(charge, spaces.Box(0, 100, (1,))), gamma=0.5).learn(4000)
    assert best(model, 0.5)[0] == 0
    assert 8 < (np.array(amounts[-1500:]) > 5).sum() < 75


def test_a_history_shows_what_the_reading_does_not():
    class Echo(Toy):
        def step(self, action):
            earlier = self.seen[-2][0] if len(self.seen) > 1 else 0
            return self.observe(), float(action == (earlier > 0)), False, False, {}

    model = build(Echo(ONE), history=1, gamma=0.5).learn(2000)
    for earlier in (-0.6, 0.6):
        memory = model.predict(np.float32([earlier]))[1]
        assert model.predict(np.float32([0]), memory, deterministic=True)[0] == (earlier > 0)


def test_held_draws_find_a_goal_that_noise_does_not():
    model = build("MountainCarContinuous-v0").learn(6000)
    assert evaluate_policy(model, Monitor(gym.make("MountainCarContinuous-v0")), 2)[0] > 80


def balance(seen):
    return int(seen @ [0.1, 0.5, 10, 2] > 0)


@pytest.mark.parametrize(
    ("name", "teacher"), [("tdac/LQR-v0", lambda x: np.clip(-x / 10, -1, 1)), ("tdac/CartPole-v0", balance)]
)
def test_after_imitate_it_keeps_its_teachers_level(name, teacher):
    def score(model):
        return evaluate_policy(model, make_vec_env(name, 4, seed=0), 4)[0]

    level = score(SimpleNamespace(predict=lambda seen, **_: (np.array([teacher(row) for row in seen]), None)))
    model = build(name).imitate(teacher, 3000)
    assert model.replay_buffer.size() == 3000
    for _ in range(3):
        assert score(model.learn(600)) > level - 0.1 * abs(level)


def test_a_pupil_of_a_constant_teacher_finds_a_better_amount():
    env = Toy(ONE, spaces.Box(0, 100, (1,)), lambda _, action: -abs(action[0] - 45) / 10)
    model = build(env).imitate(lambda _: np.float32([30]), 500).learn(10_000)
    assert best(model, 0)[0] == pytest.approx(45, abs=5)
