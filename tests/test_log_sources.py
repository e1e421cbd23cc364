"""Logs that SB3, Minari and scripts wrote to disk, read back as `Transitions`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import SKEWED, SMALL, Toy, garnet
from sb3_tdac import Transitions

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "episode_ids")


@pytest.fixture
def stored(tmp_path):
    def through_a_file(log):
        log.save(tmp_path / "log")
        return Transitions.load(tmp_path / "log")

    return through_a_file


def assert_same(log, expected):
    for name in FIELDS:
        assert getattr(log, name) == pytest.approx(getattr(expected, name)), name


def test_columns_that_pandas_wrote(stored, tmp_path):
    expected = Transitions.collect(Toy(spaces.Discrete(4), ends=3, terminates=True), None, 10, seed=0)
    pd.DataFrame({name: getattr(expected, name) for name in FIELDS}).to_csv(tmp_path / "log.csv", index=False)
    assert_same(stored(Transitions(**pd.read_csv(tmp_path / "log.csv"))), expected)


def test_an_environment_and_its_finite_mdp_give_the_same_kind_of_log(stored):
    env = garnet()
    mdp = env.unwrapped.mdp
    for log in map(stored, (Transitions.collect(env, SKEWED, 300, 0), Transitions.from_mdp(mdp, SKEWED, 300, seed=0))):
        states = (log.observations == mdp.features.T).argmax(axis=1)
        assert log.rewards == pytest.approx(mdp.rewards[states, log.actions])
        assert np.exp(log.behavior_log_probs) == pytest.approx(SKEWED[states, log.actions])


@pytest.mark.filterwarnings("error:.*scaled_actions")
@pytest.mark.parametrize("algo", [SAC, TD3, DQN])
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.Dict(x=spaces.Box(-1, 1), y=spaces.Discrete(9))])
def test_a_saved_buffer_that_two_calls_filled_holds_their_episodes_apart(algo, space, stored, tmp_path):
    env = Toy(space, spaces.Discrete(3) if algo is DQN else spaces.Box(-2, 2), ends=20)
    venv = VecNormalize(DummyVecEnv([lambda: env]), norm_obs_keys=["x"] if isinstance(space, spaces.Dict) else None)
    policy, options = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy", {"buffer_size": 99}
    model = algo(policy, venv, train_freq=1, seed=0, policy_kwargs=dict(SMALL), **options).learn(25).learn(25)
    model.save_replay_buffer(tmp_path / "buffer")
    log = stored(Transitions.from_replay_buffer(load_from_pkl(tmp_path / "buffer")))
    assert np.bincount(log.episode_ids).tolist() == [20, 5, 15, 10]
    assert np.flatnonzero(log.truncations).tolist() == [19, 24, 39] and not log.terminations.any()
    assert log.actions == pytest.approx(np.array(env.actions), abs=1e-6)


def filled_by_hand(space, actions, folder):
    buffer = ReplayBuffer(500, spaces.Box(0, 500), space)
    for step, action in enumerate(actions):
        buffer.add(np.array([step]), np.array([step + 1]), action, np.zeros(1), np.zeros(1), [{}])
    save_to_pkl(folder / "buffer", buffer)
    return load_from_pkl(folder / "buffer")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 10), (-1, 1)])
def test_actions_that_can_only_be_the_environments_are_kept(low, high, tmp_path):
    actions = np.linspace(low, high, 200)[:, None]
    log = Transitions.from_replay_buffer(filled_by_hand(spaces.Box(low, high), actions, tmp_path))
    assert log.actions == pytest.approx(actions, abs=1e-6)


@pytest.mark.parametrize(("low", "high", "guess"), [(-0.4, 0.4, False), (0, 1, False), (-2, 2, True)])
def test_actions_of_unknown_units_get_a_warning_and_an_argument(low, high, guess, tmp_path):
    actions = np.linspace(0, 0.4, 200)[:, None]
    buffer = filled_by_hand(spaces.Box(low, high), actions, tmp_path)
    expected = {False: actions, True: np.interp(actions, [-1, 1], [low, high])}
    with pytest.warns(UserWarning, match="scaled_actions=True"):
        assert Transitions.from_replay_buffer(buffer).actions == pytest.approx(expected[guess], abs=1e-6)
    for scaled in expected:
        assert Transitions.from_replay_buffer(buffer, scaled).actions == pytest.approx(expected[scaled], abs=1e-6)


@pytest.mark.parametrize("marks_timeouts", [True, False])
def test_an_hdf5_file_in_d4rls_layout(marks_timeouts, stored, tmp_path):
    """D4RL's `qlearning_dataset` has no timeouts, so there only the jumps show where episodes end."""
    h5py = pytest.importorskip("h5py")
    expected = Transitions.collect(gym.make("CartPole-v1", max_episode_steps=15), None, 99, seed=0)
    assert expected.terminations.any() and expected.truncations.any() and not expected.truncations[-1]
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update({name: getattr(expected, name) for name in ("observations", "actions", "rewards")})
        file.update({"terminals": expected.terminations, "infos/action_log_probs": expected.behavior_log_probs})
        file.update({"timeouts": expected.truncations} if marks_timeouts else {})
        file["next_observations"] = expected.next_observations.astype(np.float64) * (1 + 1e-10)
    with h5py.File(tmp_path / "log.hdf5") as file:
        log = stored(Transitions.from_d4rl(file))
    assert_same(log, expected)
    assert log.behavior_log_probs == pytest.approx(np.log(0.5))


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def record(env):
        collector = minari.DataCollector(env)
        for seed in range(2):
            collector.reset(seed=seed)
            while not collector.step(env.action_space.sample())[3]:
                pass
        collector.create_dataset("test/toy-v0")
        return "test/toy-v0"

    return record


GOAL = spaces.Dict(kind=spaces.Discrete(3, start=1), place=spaces.Box(-1, 1, (2, 2)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "space",
    [spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)]), spaces.Dict(arm=spaces.Box(0, 1, (3,)), goal=GOAL)],
    ids=["tuple", "dict"],
)
def test_nested_minari_observations_are_what_a_model_sees_through_flatten_observation(space, minari_dataset, stored):
    env = Toy(space, ends=3)
    with pytest.warns(UserWarning, match="Minari sorts"):
        log, flat = stored(Transitions.from_minari(minari_dataset(env))), gym.wrappers.FlattenObservation(env)
    seen = np.array([flat.observation(observation) for observation in env.seen])
    assert np.array_equal(log.observations, seen[[0, 1, 2, 4, 5, 6]])
    assert np.array_equal(log.next_observations, seen[[1, 2, 3, 5, 6, 7]])
    assert log.observation_space == flat.observation_space


@pytest.mark.filterwarnings("ignore")
def test_a_flat_minari_dict_keeps_its_keys(minari_dataset, stored):
    env = Toy(GOAL, ends=3)
    log = stored(Transitions.from_minari(minari_dataset(env)))
    assert log.next_observations["kind"].tolist() == [env.seen[step]["kind"] for step in (1, 2, 3, 5, 6, 7)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "env",
    [Toy(spaces.Dict(goal=GOAL, mission=spaces.Text(5)), ends=2), Toy(None, GOAL, lambda *_: 0.0, ends=2)],
    ids=["text", "nested actions"],
)
def test_minari_spaces_that_no_log_holds_are_refused_with_the_way_out(env, minari_dataset):
    with pytest.raises(ValueError, match=r"pass those arrays to Transitions"):
        Transitions.from_minari(minari_dataset(env))
