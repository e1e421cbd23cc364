"""Every kind of model that the docs list as a policy: trained by its library, saved, loaded, and held to `predict`."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from helpers import Toy
from sb3_tdac import STAC, TD, FixedPolicy, RunWarning, Transitions
from sb3_tdac.policies.policy import BoundPolicy

N = 4000
PENDULUM, CARTPOLE = "Pendulum-v1", "CartPole-v1"


def train(algo, env, policy="MlpPolicy", steps=128, seed=0, **options):
    """Long enough for gradient steps."""
    if issubclass(algo, OffPolicyAlgorithm):
        options = {"buffer_size": 500, "learning_starts": 32, "train_freq": 32, "batch_size": 32, **options}
    elif algo is ARS:
        options = {"n_delta": 1, "zero_policy": False, **options}
    elif algo is not STAC:
        options = {"n_steps": 64, **({} if algo is A2C else {"batch_size": 64}), **options}
    if policy != "LinearPolicy" and isinstance(policy, str):
        options["policy_kwargs"] = {"net_arch": [16], **options.get("policy_kwargs", {})}
    return algo(policy, env, seed=seed, **options).learn(steps)


@pytest.fixture
def reload(tmp_path):
    def through_a_file(model, **arguments):
        model.save(tmp_path / "model")
        return type(model).load(tmp_path / "model", **arguments)

    return through_a_file


def act(policy, model, observations):
    bound = BoundPolicy(policy, model.observation_space, model.action_space, None)
    return bound.act(observations, np.random.default_rng(0))


MODELS = [
    *[(algo, PENDULUM, {}) for algo in (PPO, A2C, TRPO, SAC, TQC, CrossQ, TD3, DDPG, ARS, STAC)],
    *[(algo, CARTPOLE, {}) for algo in (PPO, ARS, STAC)],
    *[(algo, CARTPOLE, {"exploration_final_eps": 0.3}) for algo in (DQN, QRDQN)],
    (ARS, PENDULUM, {"policy": "LinearPolicy"}),
    (ARS, PENDULUM, {"policy": "LinearPolicy", "policy_kwargs": {"with_bias": True, "squash_output": True}}),
    *[(algo, PENDULUM, {"use_sde": True}) for algo in (PPO, A2C, SAC, TQC)],
    (PPO, PENDULUM, {"use_sde": True, "policy_kwargs": {"squash_output": True, "full_std": False, "use_expln": True}}),
]


@pytest.mark.parametrize(("algo", "env", "options"), MODELS, ids=lambda value: getattr(value, "__name__", None))
def test_a_trained_model_acts_as_its_predict(algo, env, options, reload):
    live = train(algo, env, **options)
    model = reload(live)
    for source in (live, model):
        log = Transitions.collect(env, FixedPolicy(source, deterministic=True), 5, seed=0)
        assert log.actions == pytest.approx(live.predict(log.observations, deterministic=True)[0], abs=1e-5)
    point = np.tile(log.observations[-1], (N, 1))
    if model.use_sde:
        model.policy.reset_noise(N)
    n_calls = 400 if algo in (DQN, QRDQN) else 1  # They explore with a whole batch or not at all.
    own = np.concatenate([model.predict(part)[0] for part in np.split(point, n_calls)]).ravel()
    ours = act(model, model, point).ravel()
    assert stats.wasserstein_distance(own, ours) <= (0.2 if n_calls > 1 else 0.08) * own.std() + 1e-5
    target = FixedPolicy(model, deterministic=True)
    evaluator = TD("LinearPolicy", None, target_policy=target, action_values=True, backend="torch")
    evaluator = reload(evaluator.learn_from(log))
    assert evaluator.predict(log.observations)[0] == pytest.approx(log.actions, abs=1e-5)


class OwnPolicy(ActorCriticPolicy):
    def __init__(self, observes, acts, *args, **kwargs):
        super().__init__(observes, acts, *args, net_arch=[5], **kwargs)


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_policy_class_that_fixes_its_own_arguments(use_sde, reload):
    model, points = reload(train(PPO, PENDULUM, OwnPolicy, use_sde=use_sde)), np.float32([[1, 0, 5], [0, -1, -3]])
    assert act(FixedPolicy(model, True), model, points) == pytest.approx(model.predict(points, deterministic=True)[0])


def test_a_trained_recurrent_model_is_refused(reload):
    model = reload(
        train(RecurrentPPO, CARTPOLE, "MlpLstmPolicy", 64, n_epochs=1, policy_kwargs={"lstm_hidden_size": 4})
    )
    with pytest.raises(ValueError, match="recurrent"):
        FixedPolicy(model)


@pytest.mark.parametrize("with_env", [False, True])
@pytest.mark.parametrize(("algo", "env"), [(PPO, CARTPOLE), (ARS, PENDULUM), (STAC, PENDULUM), (SAC, PENDULUM)])
def test_forgotten_statistics_are_noticed_and_given_ones_applied(algo, env, with_env, reload, tmp_path):
    venv = VecNormalize(make_vec_env(env), norm_reward=False)
    model = reload(train(algo, venv), env=gym.make(env) if with_env else None)
    with pytest.warns(RunWarning, match="vec_normalize="):
        FixedPolicy(model)
    venv.save(tmp_path / "statistics")
    policy = FixedPolicy(model, True, vec_normalize=VecNormalize.load(tmp_path / "statistics", make_vec_env(env)))
    log = Transitions.collect(env, policy, 10, seed=0)
    expected = model.predict(venv.normalize_obs(log.observations), deterministic=True)[0]
    assert log.actions == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("algo", "env"), [(SAC, PENDULUM), (DQN, CARTPOLE), (PPO, CARTPOLE), (STAC, CARTPOLE)])
def test_only_a_loaded_model_whose_file_leaves_doubt_is_asked_for_statistics(algo, env, reload):
    live, raw = train(algo, env), VecNormalize(make_vec_env(env), norm_obs=False)
    with warnings.catch_warnings(action="error"):
        FixedPolicy(live), FixedPolicy(reload(live), vec_normalize=raw)
    with warnings.catch_warnings(record=True, action="always") as caught:
        log = Transitions.collect(env, FixedPolicy(reload(live), deterministic=True), 20, seed=0)
    assert [one.message.kind for one in caught] == ["normalization"] * (algo in (SAC, DQN))
    assert log.actions == pytest.approx(live.predict(log.observations, deterministic=True)[0], abs=1e-5)


GRID, PAIR = spaces.Box(1, 9, (2, 3), np.float32), spaces.Box(-5, -1, (2,), np.float32)


@pytest.mark.parametrize(
    ("space", "order", "keys"),
    [(PAIR, None, None), (GRID, "first", None), (GRID, "last", None), (spaces.Dict(a=GRID, b=PAIR), None, ["b"])],
)
def test_frames_stacked_outside_vec_normalize(space, order, keys, reload):
    """The model acts in its own wrappers, and the frozen one on the raw frames of the same episodes."""
    inner = VecNormalize(DummyVecEnv([lambda: Toy(space, spaces.Box(-9, 9), ends=4)]), norm_obs_keys=keys)
    env = VecFrameStack(inner, 3, order)
    model = reload(train(PPO, env, "MultiInputPolicy" if keys else "MlpPolicy", learning_rate=0.01))
    inner.training, expected = False, []
    env.seed(1)
    observation = env.reset()
    for _ in range(12):
        expected.append(model.predict(observation, deterministic=True)[0])
        observation = env.step(expected[-1])[0]
    log = Transitions.collect(env, FixedPolicy(model, True, vec_normalize=inner), 12, seed=1)
    assert log.actions == pytest.approx(np.concatenate(expected), abs=1e-5)


def test_a_real_frame_of_zeros_gets_a_warning():
    model = train(A2C, VecFrameStack(VecNormalize(make_vec_env(CARTPOLE)), 2))
    with pytest.warns(UserWarning, match="looks like the padding"):
        act(model, model, np.float32([[1, 1, 0, 1, 0, 0, 0, 0]]))
