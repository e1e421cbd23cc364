import json
import tracemalloc

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

import oracles
from helpers import SMALL, Toy, random_mdp, random_policy, weights
from sb3_tdac import TD, TDRC, Transitions
from sb3_tdac.logs.transitions import columns_of

COLUMNS = {
    "observations": [[0.0, 1], [1, 2], [2, 3]],
    "actions": [0, 1, 1],
    "rewards": [1.0, 0, 2],
    "next_observations": [[1.0, 2], [2, 3], [3, 4]],
    "terminations": [False, False, True],
    "truncations": [0, 0, 0],
}


class Counter(Toy):
    """Observes its step within the episode, and pays the action."""

    def observe(self):
        self.clock = 0 if self.resets != getattr(self, "episode", None) else self.clock + 1
        self.episode = self.resets
        return np.float32([self.clock / 10, 0])


def assert_follows_the_counter(log, terminates):
    assert log.next_observations[:, 0] == pytest.approx(log.observations[:, 0] + 0.1)
    assert log.rewards == pytest.approx(log.actions.reshape(len(log)), abs=1e-5)
    ends = log.next_observations[:, 0] > 0.35
    assert (
        ends.any()
        and (log.terminations == (ends & terminates)).all()
        and (log.truncations == (ends & ~log.terminations)).all()
    )


def test_lists_and_pandas_columns_give_the_same_model():
    frame = pd.DataFrame(COLUMNS, index=[7, 3, 5]).astype({"actions": "Int64", "truncations": "boolean"})
    logs = Transitions(**COLUMNS), Transitions(**{name: frame[name] for name in frame})
    first, second = (weights(TD("LinearPolicy", None, action_values=True, seed=0).learn_from(log, 9)) for log in logs)
    assert first.any() and (first == second).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0, 1]}, "actions has 2 rows but rewards has 3"),
        ({"rewards": [0, np.nan, 0]}, "rewards is nan at row 1"),
        ({"rewards": [0, 0, None]}, "rewards holds None at row 2"),
        ({"rewards": ["1", "1,5", "2"]}, "rewards holds '1,5' at row 1"),
        ({"next_observations": [[0, 0], [0, 0], [np.inf, 0]]}, "next_observations is .* at row 2"),
        ({"observations": [[0, 0], [0], [0, 0]]}, "observations changes shape at row 1"),
        ({"actions": [0, 2, 1], "action_space": spaces.Discrete(2)}, "actions is 2 at row 1, which is outside"),
        ({"actions": [0, 0, 3.0], "action_space": spaces.Box(-1, 1)}, "actions is .* at row 2, which is outside"),
        ({"terminations": [0, 2, 0]}, "terminations is 2 at row 1"),
        ({"behavior_log_probs": [0.5] * 3, "action_space": spaces.Discrete(2)}, r"row 0.*np\.log"),
        ({name: [] for name in COLUMNS}, "empty"),
    ],
)
def test_bad_columns_are_named_with_their_row(change, message):
    with pytest.raises(ValueError, match=message):
        Transitions(**COLUMNS | change)


def test_learn_from_never_guesses():
    with pytest.raises(ValueError, match="Pass behavior_policy, or use action_values=True"):
        TD("LinearPolicy", None).learn_from(Transitions(**COLUMNS))
    with pytest.raises(ValueError, match="Pass action_space"):
        TD("LinearPolicy", None, action_values=True).learn_from(Transitions(**COLUMNS | {"actions": [0.1, 0.2, 0]}))
    with pytest.raises(ValueError, match="actions is 5 at row 0"):
        TD("LinearPolicy", Toy(), action_values=True).learn_from(Transitions(**COLUMNS | {"actions": [5, 0, 0]}))


@pytest.mark.parametrize("iid", [False, True])
def test_from_mdp_follows_the_tables(iid):
    mdp = random_mdp(0)
    policy = random_policy(0, mdp)
    log = Transitions.from_mdp(mdp, policy, 50_000, iid=iid, seed=0)
    for s, a, _, chance, reward in oracles.outcomes(mdp, policy):
        assert np.mean(log.rewards == reward) == pytest.approx(chance, abs=0.006)
        assert np.exp(log.behavior_log_probs[log.rewards == reward]) == pytest.approx(policy[s, a])
    follows = (log.observations[1:] == log.next_observations[:-1]).all(1)[~log.terminations[:-1]]
    assert follows.all() != iid


@pytest.mark.parametrize("terminates", [False, True])
def test_collect_keeps_episodes_together(terminates):
    log = Transitions.collect(DummyVecEnv([lambda: Counter(ends=4, terminates=terminates)] * 2), None, 23, seed=0)
    assert_follows_the_counter(log, terminates)
    assert len(log) == 23 and np.bincount(log.episode_ids).tolist() == [4, 4, 4, 4, 4, 3]


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("steps", [20, 50])
@pytest.mark.parametrize("algo", [SAC, DQN])
def test_a_replay_buffer_that_sb3_wrote(algo, steps, terminates):
    space = spaces.Box(1, 5, (1,), np.float32) if algo is SAC else spaces.Discrete(3)
    env = DummyVecEnv([lambda: Counter(None, space, ends=4, terminates=terminates)] * 2)
    model = algo("MlpPolicy", env, buffer_size=30, train_freq=1, policy_kwargs=dict(SMALL), seed=0).learn(steps)
    log = Transitions.from_replay_buffer(model.replay_buffer)
    assert_follows_the_counter(log, terminates)
    assert log.actions == pytest.approx(np.concatenate([one.actions[-15:] for one in env.envs]), abs=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_dataset_that_minari_wrote(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, successors = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12)), []
    for action in (lambda _: 0, lambda step: step % 2):
        env.reset(seed=0)
        for step in range(12):
            observation, _, terminated, *_ = env.step(action(step))
            successors.append(observation)
            if terminated:
                break
    env.create_dataset("test/cartpole-v0")
    log = Transitions.from_minari("test/cartpole-v0")
    assert np.array_equal(log.next_observations, successors) and (log.observations[0] == log.observations[-12]).all()
    assert (np.flatnonzero(log.terminations).tolist(), log.truncations[-1]) == ([len(log) - 13], True)
    assert TDRC("MlpPolicy", None, action_values=True).learn_from(log).num_timesteps == len(log)


def test_d4rl_never_takes_a_successor_from_another_episode():
    data = {"observations": np.arange(7.0)[:, None], "actions": np.zeros((7, 1)), "rewards": np.arange(7.0)}
    data |= {"terminals": np.arange(7) == 1, "timeouts": np.arange(7) == 4, "infos/action_log_probs": -np.arange(7.0)}
    with pytest.warns(UserWarning, match="Dropped 2 of 7"):
        log = Transitions.from_d4rl(data)
    assert log.rewards.tolist() == (-log.behavior_log_probs).tolist() == [0, 1, 2, 3, 5]
    assert log.next_observations.ravel().tolist() == [1, 1, 3, 4, 6]
    assert len(Transitions.from_d4rl(data | {"next_observations": data["observations"]})) == 7
    del data["timeouts"]
    with pytest.warns(UserWarning) as caught:
        Transitions.from_d4rl(data)
    assert "add a 'timeouts' array" in str(caught[0].message)


def test_save_and_load_keep_everything_without_pickle(tmp_path):
    parts = [("z/é", spaces.Discrete(3, start=1)), ("a", spaces.Box(-np.inf, 1, (2,))), ("m", spaces.MultiBinary(2))]
    log = Transitions.collect(Toy(spaces.Dict(parts), spaces.MultiDiscrete([2, 3]), ends=3), None, 10, seed=0)
    log.save(tmp_path / "log")
    loaded = Transitions.load(tmp_path / "log")
    np.testing.assert_equal(columns_of(loaded), columns_of(log))
    assert list(loaded.observation_space.items()) == parts and loaded.action_space == log.action_space
    members = dict(np.load(tmp_path / "log.npz", allow_pickle=False))
    np.savez(tmp_path / "new.npz", **members | {"header": json.dumps({"format_version": 99})})
    with pytest.raises(ValueError, match="newer"):
        Transitions.load(tmp_path / "new.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "log.npz").read_bytes()[:900])
    with pytest.raises(ValueError, match="cut off"):
        Transitions.load(tmp_path / "cut.npz")


def test_a_long_log_is_never_copied():
    n, model = 2_000_000, TD("LinearPolicy", Toy(), action_values=True).learn(1)
    arrays = {
        name: np.zeros(
            (n, 2) if "obs" in name else n, bool if "ions" in name[-4:] and "obs" not in name else np.float32
        )
        for name in COLUMNS
    }
    tracemalloc.start()
    model.learn_from(Transitions(**arrays), 20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * sum(array.nbytes for array in arrays.values())
