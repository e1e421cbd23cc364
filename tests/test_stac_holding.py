"""`action_repeat` holds each action, and makes one update for the whole hold."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import oracles
from helpers import Toy, weights
from sb3_tdac import STAC
from test_stac_update import BOX, critic_value, literal, split


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_held_actions_by_hand(backend, gamma):
    env = Toy(reward=lambda step, _: step - 2.5, ends=5)
    model = literal(env, backend, action_repeat=3, gamma=gamma)
    (actor, critic), eta = split(model), 0
    model.learn(5)
    for first, last in (0, 3), (3, 5):  # The time limit cuts the second hold short.
        assert len(set(map(int, env.actions[first:last]))) == 1
        rewards, value = np.arange(first, last) - 1.5, critic_value(env.seen[first])
        discounts = gamma ** np.arange(len(rewards))
        delta = discounts @ (rewards - eta) + gamma ** len(rewards) * critic_value(env.seen[last])(critic)
        delta -= value(critic)

        def log_prob(theta, first=first):
            return np.log(oracles.softmax(oracles.tanh_net(theta, env.seen[first], (2, 3, 2)))[env.actions[first]])

        actor = actor + 0.1 * delta * oracles.jacobian(log_prob, actor)
        critic = critic + 0.2 * delta * oracles.jacobian(value, critic)
        eta += 0.05 * (rewards - eta).sum()
    assert weights(model) == pytest.approx(np.concatenate([actor, critic]))
    assert model.average_reward == pytest.approx(eta)


def test_evaluation_holds_actions_as_training_did():
    env = Toy(action_space=BOX, ends=7)
    model = STAC("MlpPolicy", Toy(action_space=BOX), action_repeat=3, seed=0, policy_kwargs={"gate": False})
    evaluate_policy(model, make_vec_env(lambda: env), 2)
    assert (np.flatnonzero(np.diff(np.ravel(env.actions))) + 1).tolist() == [3, 6, 7, 10, 13]


def test_masks_cannot_be_held():
    with pytest.raises(ValueError, match="Use action_repeat=1"):
        STAC("MlpPolicy", "tdac/CrissCross-v0", action_repeat=2)
