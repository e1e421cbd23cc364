"""What people do with A2C out of habit works here, or gets a message that names the way out."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from helpers import SMALL, Toy, weights
from sb3_tdac import STAC, TDRC, Transitions, evaluate_average_reward

LEARNERS = pytest.mark.parametrize("algo", [STAC, TDRC])
USERS = {
    "STAC": lambda env: STAC("MlpPolicy", env),
    "TDRC": lambda env: TDRC("MlpPolicy", env),
    "set_env": lambda env: STAC("MlpPolicy", "CartPole-v1").set_env(env),
    "collect": lambda env: Transitions.collect(env, None, 5),
    "evaluate": lambda env: evaluate_average_reward(lambda _: 0, env, 5),
}


class Features(BaseFeaturesExtractor):
    def __init__(self, space, last=nn.Tanh):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Linear(2, 4), last())

    def forward(self, observations):
        return self.layers(observations)


@LEARNERS
def test_the_features_extractor_is_the_one_that_learns(algo):
    model = algo("MlpPolicy", Toy(), seed=0, policy_kwargs={"features_extractor_class": Features})
    before = model.policy.features_extractor(torch.ones(1, 2))
    after = model.learn(10).policy.features_extractor(torch.ones(1, 2))
    assert after.shape == model.policy.extract_features(torch.ones(1, 2)).shape == (1, 4) and (after != before).all()
    with pytest.raises(ValueError, match="would have no effect"):
        model.policy.features_extractor = Features(model.observation_space)


@LEARNERS
@pytest.mark.parametrize(("layer", "name"), [(nn.Dropout, "Dropout"), (lambda: nn.BatchNorm1d(4), "BatchNorm")])
def test_layers_that_need_training_mode_get_a_warning(algo, layer, name):
    extractor = {"features_extractor_class": Features, "features_extractor_kwargs": {"last": layer}}
    with pytest.warns(UserWarning, match=f"has {name}.*LayerNorm"):
        algo("MlpPolicy", Toy(), policy_kwargs=extractor).learn(2)


@LEARNERS
def test_every_entry_of_a_state_dict_can_be_averaged_or_perturbed(algo):
    models = [algo("MlpPolicy", "Pendulum-v1", seed=seed, policy_kwargs=SMALL).learn(30 + seed) for seed in (0, 1)]
    mean, (one, other) = np.mean(list(map(weights, models)), 0), (model.policy.state_dict() for model in models)
    models[0].policy.load_state_dict({name: torch.stack([one[name], other[name]]).mean(0) for name in one})
    assert weights(models[0]) == pytest.approx(mean)
    torch.manual_seed(0)
    models[1].policy.load_state_dict({name: value + 1e-3 * torch.randn_like(value) for name, value in other.items()})
    for model in models:
        assert np.abs(weights(model) - weights(model.learn(30))).max() < 0.5


@pytest.mark.parametrize("user", USERS)
def test_a_gymnasium_vector_names_sb3s(user):
    with pytest.raises(ValueError, match="make_vec_env"):
        USERS[user](gym.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize(
    ("observations", "actions", "way_out"),
    [
        (spaces.Tuple([spaces.Discrete(2)] * 2), None, "FlattenObservation"),
        (spaces.Dict(inner=spaces.Dict(x=spaces.Discrete(2))), None, "FlattenObservation"),
        (spaces.Sequence(spaces.Discrete(2)), None, "TransformObservation"),
        (None, spaces.Dict(x=spaces.Dict(y=spaces.Discrete(2))), "TransformAction"),
        (None, spaces.Tuple([spaces.Text(2)]), "TransformAction"),
    ],
)
def test_a_space_that_is_not_supported_names_the_wrapper(user, observations, actions, way_out):
    env = Toy()
    env.observation_space = env.observation_space if observations is None else observations
    env.action_space = actions or env.action_space
    with pytest.raises(ValueError, match=way_out):
        USERS[user](env)


@LEARNERS
def test_a_grid_of_categories_names_the_wrapper_that_makes_it_work(algo):
    env = Toy(spaces.MultiDiscrete([[2, 3], [3, 2]]))
    with pytest.raises(ValueError, match="FlattenObservation"):
        algo("MlpPolicy", env)
    assert algo("MlpPolicy", gym.wrappers.FlattenObservation(env)).learn(3).num_timesteps == 3


def test_vec_normalize_gets_a_warning_only_where_it_would_shrink_the_rewards(recwarn):
    def learn(**options):
        STAC("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1"), **options)).learn(2)
        return [warning for warning in recwarn if "norm_reward=False" in str(warning.message)]

    assert not learn() and not learn(gamma=1.0, norm_reward=False)
    assert len(learn(gamma=1.0)) == 1
