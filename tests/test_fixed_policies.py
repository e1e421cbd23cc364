import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import distributions as td

from helpers import SKEWED, SMALL, UNIFORM, Toy, garnet
from sb3_tdac import STAC, TD, TDC, ByUpdate, FixedPolicy, Transitions
from sb3_tdac.policies.policy import BoundPolicy
from tdac_envs import FiniteMDP, FiniteMDPEnv

BOX, POINT, N = spaces.Box(-0.5, 1.5, (1,), np.float32), np.float32([0.3, -0.6]), 20_000


def trained(algo, action_space, **options):
    """Random weights stand for training."""
    buffer = {"buffer_size": 1} if algo in (SAC, TQC, TD3, DQN, QRDQN) else {}
    model = algo("MlpPolicy", Toy(action_space=action_space), seed=0, policy_kwargs=dict(SMALL), **buffer, **options)
    for parameter in model.policy.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.exploration_rate = 0.3 * (algo in (DQN, QRDQN))
    return model


def law(policy, space, n_rows):
    return BoundPolicy(policy, Toy().observation_space, space, None)(np.tile(POINT, (n_rows, 1)))


def assert_frequencies(samples, policy, space):
    """The shares on each bound and in ten bins, against the policy's masses and its integrated density."""
    (low,), (high,) = space.low, space.high
    grid = low + (high - low) * (np.arange(10_000) + 0.5) / 10_000
    bins = np.exp(law(policy, space, 10_000).log_prob(grid[:, None])).reshape(10, -1).mean(1) * (high - low) / 10
    expected = [*np.exp(law(policy, space, 2).log_prob(np.array([[low], [high]]))), *bins]
    inside = np.histogram(samples[(samples > low) & (samples < high)], 10, (low, high))[0]
    assert np.array([(samples == low).sum(), (samples == high).sum(), *inside]) / N == pytest.approx(
        expected, abs=0.015
    )


@pytest.mark.parametrize("algo", [PPO, A2C, TRPO, SAC, TQC, STAC])
def test_continuous_probabilities_match_the_models_own_predict(algo):
    model = trained(algo, BOX)
    assert_frequencies(model.predict(np.tile(POINT, (N, 1)))[0], model, BOX)
    assert_frequencies(law(model, BOX, N).sample(np.random.default_rng(0).random((N, 2))), model, BOX)


@pytest.mark.parametrize("algo", [PPO, SAC])
def test_state_dependent_exploration_has_its_marginal_distribution(algo):
    model = trained(algo, BOX, use_sde=True)
    model.policy.reset_noise(N)
    assert_frequencies(model.predict(np.tile(POINT, (N, 1)))[0], model, BOX)


@pytest.mark.parametrize("algo", [PPO, A2C, TRPO, DQN, QRDQN, STAC])
def test_discrete_probabilities_match_the_models_own_predict(algo):
    model = trained(algo, spaces.Discrete(3))
    actions = np.concatenate([model.predict(np.tile(POINT, (4, 1)))[0] for _ in range(1500)])
    assert np.bincount(actions) / len(actions) == pytest.approx(law(model, spaces.Discrete(3), 1).table()[0], abs=0.04)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_joint_probabilities_match_the_models_own_predict(space):
    model = trained(PPO, space)
    actions, counts = np.unique(model.predict(np.tile(POINT, (N, 1)))[0], axis=0, return_counts=True)
    assert counts / N == pytest.approx(np.exp(law(model, space, len(counts)).log_prob(actions)), abs=0.015)


@pytest.mark.parametrize("algo", [PPO, SAC, TD3, STAC, DQN, QRDQN])
def test_a_deterministic_policy_is_the_models_deterministic_predict(algo, tmp_path):
    space = spaces.Discrete(3) if algo in (DQN, QRDQN) else BOX
    model, points = trained(algo, space), np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    target, expected = FixedPolicy(model, deterministic=True), model.predict(points, deterministic=True)[0]
    TD("LinearPolicy", Toy(action_space=space), target_policy=target, action_values=True).learn(5).save(tmp_path / "m")
    assert TD.load(tmp_path / "m").predict(points)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "distribution",
    [
        td.Normal(1.0, 0.7),
        td.Independent(td.Laplace(torch.zeros(1), 0.5), 1),
        td.Beta(2.0, 3.0),
        td.Uniform(0.1, 2.0),
        td.TransformedDistribution(td.Normal(0.2, 0.5), [td.TanhTransform(), td.AffineTransform(0.5, 1.0)]),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_a_functions_distribution_is_clipped_and_mixed_with_epsilon(distribution):
    torch.manual_seed(0)
    rng, policy = np.random.default_rng(0), FixedPolicy(lambda _: distribution, epsilon=0.2)
    own = distribution.sample((N,)).numpy().ravel().clip(-0.5, 1.5)
    assert_frequencies(np.where(rng.random(N) < 0.2, rng.uniform(-0.5, 1.5, N), own), policy, BOX)
    assert_frequencies(law(policy, BOX, N).sample(rng.random((N, 2))), policy, BOX)


def test_ratios_are_right_when_half_the_actions_are_clipped():
    def gaussian(mean):
        return FixedPolicy(lambda observations: td.Normal(torch.full((len(observations), 1), mean), 1.5))

    env = Toy(spaces.Discrete(1), spaces.Box(-1, 1, (1,), np.float32))
    log = Transitions.collect(env, gaussian(0.0), 8000, seed=0)
    assert np.mean(np.abs(log.actions) == 1) == pytest.approx(0.5, abs=0.03)

    def value(mean):
        running_mean = {"learning_rate": ByUpdate(lambda n: 1 / (n + 1)), "gamma": 0, "center_rewards": False}
        model = TD("LinearPolicy", None, target_policy=gaussian(mean), **running_mean)
        return model.learn_from(log, sampling="sequential").predict_values(0)[0]

    assert value(0.0) == pytest.approx(log.rewards.mean(), abs=1e-5)
    assert value(1.0) == pytest.approx(stats.norm(1, 1.5).expect(lambda a: np.clip(a, -1, 1)), abs=0.03)


def test_vec_normalize_is_applied_left_unchanged_and_asked_for(tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    model, points = A2C("MlpPolicy", env, seed=0).learn(50), np.float32([[1, 0, 5], [0, -1, -3]])
    expected, mean = model.predict(env.normalize_obs(points), deterministic=True)[0], env.obs_rms.mean.copy()
    model.save(tmp_path / "a2c")
    loaded = A2C.load(tmp_path / "a2c")
    for target in (model, FixedPolicy(loaded, vec_normalize=env)):
        TDC("LinearPolicy", "Pendulum-v1", 1e-4, target_policy=target).learn(20).save(tmp_path / "tdc")
        assert TDC.load(tmp_path / "tdc").predict(points, deterministic=True)[0] == pytest.approx(expected, abs=1e-6)
    assert (env.obs_rms.mean == mean).all()
    with pytest.warns(UserWarning, match="vec_normalize="):
        TDC("LinearPolicy", "Pendulum-v1", target_policy=loaded)


def test_a_table_finds_its_states_under_vec_normalize_and_values_stay_raw():
    env = VecNormalize(make_vec_env("tdac/Garnet-v0", env_kwargs={"max_episode_steps": 20}))
    mdp, options = env.get_attr("mdp")[0], {"target_policy": SKEWED, "behavior_policy": UNIFORM, "action_values": True}
    model = TD("MlpPolicy", env, 0.01, gamma=0.5, seed=0, **options).learn(3000)
    assert model.predict_values(env.normalize_obs(mdp.features)).mean() == pytest.approx(
        mdp.values(SKEWED, 0.5).mean(), rel=0.2
    )


@pytest.mark.parametrize(
    "form", [SKEWED, FixedPolicy(lambda o: td.Categorical(torch.as_tensor(SKEWED)[o]))], ids=["table", "function"]
)
def test_a_table_and_a_function_are_saved_with_their_evaluator(form, tmp_path):
    TD("LinearPolicy", Toy(spaces.Discrete(5)), target_policy=form, seed=0).learn(10).save(tmp_path / "model")
    actions = TD.load(tmp_path / "model").predict(np.arange(N) % 5)[0]
    assert actions.reshape(-1, 5).mean(axis=0) == pytest.approx(SKEWED[:, 1], abs=0.03)


def test_one_policy_given_is_both_and_a_table_serves_discrete_observations():
    env = Toy(spaces.Discrete(2, start=3), spaces.Discrete(2, start=-1))
    TDC("LinearPolicy", env, behavior_policy=[[1, 0], [0, 1]]).learn(30)
    assert np.array_equal(env.actions, np.array(env.seen[:-1]) - 4)


TWINS = FiniteMDPEnv(FiniteMDP(np.full((2, 2, 2), 0.5), np.zeros((2, 2)), [[1], [1]]))
NEVER = np.where(np.arange(5)[:, None] == 3, [1, 0], 0.5)


@pytest.mark.parametrize(
    ("env", "policies", "message"),
    [
        (garnet(), lambda: (UNIFORM, NEVER), "action 1 in state 3 with probability 0.5"),
        (
            Toy(),
            lambda: (FixedPolicy(None), FixedPolicy(lambda o: np.zeros(len(o)))),
            "action 1 in the state observed as",
        ),
        (TWINS, lambda: (np.eye(2), None), "States 0 and 1 have the same features"),
        (Toy(), lambda: (UNIFORM, None), "as a function"),
        (Toy(), lambda: (FixedPolicy(lambda _: td.Categorical(torch.ones(3))), None), "does not describe actions"),
        (Toy(), lambda: (trained(PPO, spaces.Discrete(3)), None), "acts in Discrete"),
        (Toy(), lambda: (MaskablePPO("MlpPolicy", Toy()), None), "action masks"),
        (Toy(), lambda: (RecurrentPPO("MlpLstmPolicy", Toy()), None), "recurrent"),
        (Toy(action_space=BOX), lambda: (trained(TD3, BOX), FixedPolicy(None)), "action_values=True"),
        (Toy(action_space=BOX), lambda: (trained(PPO, BOX), FixedPolicy(None)), "on a bound itself"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(env, policies, message):
    target, behavior = policies()
    with pytest.raises(ValueError, match=message):
        TDC("LinearPolicy", env, target_policy=target, behavior_policy=behavior).learn(20)
