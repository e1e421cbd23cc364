import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import Toy, weights
from sb3_tdac import STAC, evaluate_average_reward
from sb3_tdac.callbacks import AverageRewardEvalCallback
from tdac_envs import FiniteMDP, FiniteMDPEnv


def test_the_interval_covers_the_exact_answer_on_a_sticky_chain():
    # An interval that took the steps for independent would be a third as wide, and cover about half the time.
    env = FiniteMDPEnv(FiniteMDP([[[0.9, 0.1]], [[0.1, 0.9]]], [[0], [1]]))
    intervals = np.array([evaluate_average_reward(lambda _: 0, env, 1000, seed=seed).interval for seed in range(150)])
    assert 0.89 <= np.mean((intervals[:, 0] < 0.5) & (intervals[:, 1] > 0.5)) <= 0.99


@pytest.mark.parametrize(("terminates", "expected"), [(True, 2 * 5 / (5 + 15)), (False, 2)])
def test_only_terminations_are_charged_and_rewards_are_raw(terminates, expected):
    env = VecNormalize(make_vec_env(lambda: Toy(reward=lambda *_: 2.0, ends=5, terminates=terminates), 2))
    assert evaluate_average_reward(lambda _: 0, env, 100, reset_delay=15).mean == pytest.approx(expected)
    assert env.training and env.obs_rms.count < 1


@pytest.mark.parametrize("algo", [STAC, A2C])
def test_the_callback_saves_the_best_model_and_leaves_the_run_alone(algo, tmp_path):
    callback = AverageRewardEvalCallback("CartPole-v1", 100, 150, per="auto", best_model_save_path=tmp_path / "best")
    model = algo("MlpPolicy", "CartPole-v1", seed=0).learn(300, callback)
    scores = np.nan_to_num(callback.history["eval/reward_per_episode"], nan=500)  # Until a pole falls, there is none.
    assert callback.history["timesteps"] == [0, 100, 200, 300]
    assert algo.load(tmp_path / "best" / "best_model").num_timesteps == 100 * np.argmax(scores)
    assert (weights(model) == weights(algo("MlpPolicy", "CartPole-v1", seed=0).learn(300))).all()


def test_the_training_environment_is_refused_for_evaluation():
    env = Toy()
    with pytest.raises(ValueError, match="Make a second one"):
        STAC("MlpPolicy", env).learn(1, AverageRewardEvalCallback(env))
