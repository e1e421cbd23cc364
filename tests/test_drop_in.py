"""What works with A2C works with both learners, on both backends."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from helpers import DOUBLE, SMALL, Each, Toy, garnet, weights
from sb3_tdac import STAC, TDC, TDRC

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


@pytest.fixture(params=[STAC, TDC])
def algo(request):
    return request.param


@pytest.fixture
def make(algo, backend):
    return lambda env, policy="MlpPolicy", **options: algo(policy, env, **{"seed": 0, "backend": backend, **options})


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(-2, 5, (2, 3), np.float64),
        spaces.Box(np.float32([0, 1]), np.float32([0.1, 1])),
        spaces.MultiDiscrete([2, 3], start=[-1, 4]),
        spaces.MultiBinary(3),
    ],
    ids=str,
)
def test_actions_stay_in_their_space_also_after_a_reload(make, algo, space, tmp_path):
    env = Toy(action_space=space, ends=5)
    make(env).learn(30).save(tmp_path / "model")
    model = algo.load(tmp_path / "model")
    for deterministic in (False, True):
        action, _ = model.predict(env.seen[0], deterministic=deterministic)
        assert space.contains(action) and action.dtype == space.dtype
    assert model.predict(np.stack(env.seen[:4]))[0].shape == (4, *space.shape)
    assert len(np.unique(env.actions)) > 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(-1, 1, (2, 2), np.float64),
        spaces.Box(0, 9, (2,), np.int64),
        spaces.MultiDiscrete([2, 3], start=[5, -1]),
        spaces.MultiBinary(3),
        spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Box(-1, 1, (2,)), "c": spaces.MultiBinary(2)}),
    ],
    ids=str,
)
def test_every_kind_of_observation_works_across_a_truncation(make, space):
    env = Toy(copy.deepcopy(space), ends=4)
    model = make(env, "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy")
    before = weights(model)
    assert (weights(model.learn(12)) != before).any()
    assert env.action_space.contains(model.predict(env.seen[0])[0])


@pytest.mark.parametrize("algo", [STAC, TDC, TDRC])
@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy"])
def test_images_go_to_torch(algo, policy, tmp_path):
    env = Toy(IMAGE if policy == "CnnPolicy" else spaces.Dict({"image": IMAGE, "x": spaces.Box(-1, 1, (2,))}), ends=3)
    model = algo(policy, env)
    before = weights(model)
    model.learn(4).save(tmp_path / "model")
    assert model.active_backend == "torch" and (weights(model) != before).any()
    assert env.action_space.contains(algo.load(tmp_path / "model").predict(env.seen[0])[0])


@pytest.mark.parametrize(
    ("net_arch", "actor", "critic"),
    [([], [], []), ([5, 3], [5, 3], [5, 3]), ({"pi": [4], "vf": [6, 2]}, [4], [6, 2]), ([{"vf": [7]}], [], [7])],
)
def test_each_form_of_net_arch(make, net_arch, actor, critic):
    model = make(Toy(), policy_kwargs={"net_arch": net_arch, "activation_fn": nn.ELU}).learn(5)
    widths = [layer.out_features for layer in model.policy.modules() if isinstance(layer, nn.Linear)]
    assert widths == ([*actor, 2] if isinstance(model, STAC) else []) + [*critic, 1]


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, size):
        super().__init__(observation_space, size)
        self.layer = nn.Linear(2, size)

    def forward(self, observations):
        return self.layer(observations)


def test_a_custom_extractor_is_trained(algo):
    extractor = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"size": 3}}
    model = algo("MlpPolicy", Toy(), policy_kwargs=extractor, seed=0)
    before = weights(model)
    assert (weights(model.learn(20))[:9] != before[:9]).all()


def test_an_optimizer_class_replaces_the_step_rule_and_is_saved(algo, tmp_path):
    def run(**network):
        rule = "adagrad" if network else "sgd"
        return algo("MlpPolicy", Toy(), 1e-3, step_rule=rule, seed=0, policy_kwargs=DOUBLE | network).learn(20)

    assert weights(run(optimizer_class=torch.optim.SGD)) == pytest.approx(weights(run()), abs=1e-6)
    run(optimizer_class=torch.optim.Adam, optimizer_kwargs={"eps": 1e-3}).save(tmp_path / "model")
    saved = algo.load(tmp_path / "model").policy.optimizer.state_dict()
    assert (saved["state"][0]["step"], saved["param_groups"][0]["eps"]) == (20, 1e-3)


def test_frozen_weights_stay(algo):
    model = algo("MlpPolicy", Toy(), seed=0, projection_radius=1e-3)
    frozen = list(model.policy.parameters())[-2].requires_grad_(False)
    before, others = frozen.clone(), weights(model)
    with pytest.warns(UserWarning, match="frozen"):
        model.learn(10)
    assert torch.equal(frozen, before) and (weights(model) != others).any()


MOVES = {
    "load_from_vector": lambda model, other: model.policy.load_from_vector(weights(other)),
    "set_parameters": lambda model, other: model.set_parameters(other.get_parameters()),
    "assign": lambda model, other: model.policy.load_state_dict(copy.deepcopy(other.policy.state_dict()), assign=True),
    "vector_to_parameters": lambda model, other: nn.utils.vector_to_parameters(
        torch.tensor(weights(other)), model.policy.parameters()
    ),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("mid_run", [False, True])
def test_learning_goes_on_from_weights_that_the_user_sets(make, move, mid_run):
    model, other = (make(Toy(), learning_rate=1e-3, seed=seed) for seed in (0, 1))
    if mid_run:
        model.learn(10, Each(lambda callback: callback.n_calls != 3 or MOVES[move](model, other)))
    else:
        MOVES[move](model, other)
        model.learn(7)
    assert 0 < np.abs(weights(model) - weights(other)).max() < 0.05


def test_a_copy_or_a_change_of_dtype_keeps_learning(make):
    model = make(Toy()).learn(5)
    twin, before = copy.deepcopy(model), weights(model)
    twin.policy.double()
    assert (weights(twin.learn(5)) != before).any() and (weights(model) == before).all()


def test_learn_1_is_one_step_and_one_update(make):
    env = Toy()
    model = make(env).learn(1)
    assert (env.steps, model.num_timesteps, model._n_updates) == (1, 1, 1)


def test_looking_at_a_model_never_changes_it(make, tmp_path):
    def look(callback):
        callback.model.predict(np.zeros(3))
        callback.model.save(tmp_path / "model")

    plain = weights(make("Pendulum-v1", policy_kwargs=SMALL).learn(6))
    assert (weights(make("Pendulum-v1", policy_kwargs=SMALL).learn(6, Each(look))) == plain).all()


def test_callbacks_get_fresh_locals_and_can_stop(make):
    seen = []
    model = make("CartPole-v1").learn(99, lambda names, _: seen.append(dict(names)) or len(seen) < 3)
    assert model.num_timesteps == model._n_updates == 3
    assert {"self", "total_timesteps", "tb_log_name", "infos"} <= seen[0].keys()
    assert not any(np.shares_memory(seen[0][key], seen[1][key]) for key in ("new_obs", "actions", "rewards", "dones"))


def test_sb3s_callbacks_and_wrappers(make, tmp_path):
    def wrapped():
        return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 2))

    evaluation = EvalCallback(wrapped(), eval_freq=10, n_eval_episodes=1, best_model_save_path=tmp_path)
    stop = StopTrainingOnMaxEpisodes(2)
    model = make(wrapped()).learn(5000, [evaluation, CheckpointCallback(10, tmp_path), stop], progress_bar=True)
    assert stop.n_episodes >= 4 and model.num_timesteps < 500 and evaluation.best_mean_reward > 5
    assert {"best_model.zip", "rl_model_20_steps.zip"} <= {path.name for path in tmp_path.iterdir()}
    assert evaluate_policy(model, wrapped(), 2)[0] > 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_subprocesses_give_the_same_run(make):
    def run(vector, **options):
        env = make_vec_env("tdac/Garnet-v0", 2, vec_env_cls=vector, vec_env_kwargs=options)
        result = weights(make(env, learning_rate=1e-3).learn(40))
        env.close()
        return result

    assert run(SubprocVecEnv, start_method="fork") == pytest.approx(run(DummyVecEnv), abs=1e-6)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_the_lean_vector_behaves_as_sb3s(name):
    ours, theirs = STAC("MlpPolicy", gym.make(name), seed=0).env, DummyVecEnv([lambda: Monitor(gym.make(name))])
    theirs.seed(0)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    for _ in range(450):
        actions = np.array([ours.action_space.sample()])
        steps = ours.step(actions), theirs.step(actions)
        for step in steps:
            step[3][0].get("episode", {}).pop("t", None)
        np.testing.assert_equal(*steps)
        assert [part.dtype for part in steps[0][:3]] == [part.dtype for part in steps[1][:3]]
    assert ours.env_is_wrapped(Monitor) == [True]
    assert ours.env_method("get_episode_rewards") == theirs.env_method("get_episode_rewards")


def test_tensorboard_gets_the_keys_also_from_a_task_that_never_ends(make, tmp_path):
    env = Toy(reward=lambda *_: 3.0)
    model = make(env, tensorboard_log=tmp_path).learn(25, log_interval=10)
    events = EventAccumulator(model.logger.dir).Reload()
    own = ["actor_grad_norm", "average_reward"] if isinstance(model, STAC) else ["aux_norm"]
    assert {"time/fps", *(f"train/{key}" for key in ["td_error_sq", "critic_grad_norm", *own])} <= set(
        events.Tags()["scalars"]
    )
    assert [(e.step, e.value) for e in events.Scalars("rollout/reward_per_step")] == [(10, 3), (20, 3), (25, 3)]
    assert env.resets == 1 and model.env.envs[0].rewards == []


def test_set_logger_set_env_and_no_dumps(make, tmp_path):
    model, env = make(Toy()), Toy(ends=2)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.set_env(env)
    model.learn(5, log_interval=None)
    assert env.steps == 5 and (tmp_path / "progress.csv").read_text() == ""
    model.learn(5)
    assert "rollout/ep_rew_mean" in (tmp_path / "progress.csv").read_text()


def test_a_policy_saves_loads_and_exports(make, tmp_path):
    policy, observations = make("Pendulum-v1").learn(20).policy, torch.randn(4, 3)
    policy.save(tmp_path / "policy")
    options = {"deterministic": True} if hasattr(policy, "actor") else {}
    expected = policy(observations, **options)
    torch.testing.assert_close(type(policy).load(tmp_path / "policy")(observations, **options), expected)
    exported = torch.export.export(policy, (torch.randn(4, 3),), options)
    torch.testing.assert_close(exported.module()(observations, **options), expected)


def test_schedules_see_fresh_progress_that_never_goes_below_zero(make):
    seen = []
    model = make(make_vec_env(garnet, 3), learning_rate=lambda left: seen.append(left) or 1e-4 * left).learn(10)
    seen.clear()
    model.learn(10)
    assert seen[0] == 1 and min(seen) == 0
