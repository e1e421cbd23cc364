"""What a user changes in STAC is honoured from the next step on, or refused. It is never ignored."""

import copy
import pickle

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import FloatSchedule
from torch import nn
from torch.nn.utils import parameters_to_vector

from helpers import DOUBLE, SMALL, Each, Toy, same_state, state, weights
from sb3_tdac import STAC

pytestmark = pytest.mark.filterwarnings("ignore:Using the torch backend")
CHANGES = {
    "learning_rate": 0.0,
    "critic_learning_rate": 1e-2,
    "average_reward_learning_rate": 0.5,
    "average_reward_from": "reward",
    "projection_radius": 1e-3,
    "gamma": 0.5,
    "reset_delay": 1,
    "idle_reward": -3.0,
    "trace_decay": 0.1,
    "ent_coef": 2.0,
    "step_rule": "sgd",
}


def build(**options):
    env = Toy(reward=lambda step, action: step % 3 + float(action), ends=4, terminates=True)
    return STAC("MlpPolicy", env, **{"seed": 0, "reset_delay": 0.5, "policy_kwargs": SMALL | DOUBLE, **options})


def at(step, change):
    return Each(lambda callback: callback.num_timesteps != step or change(callback.model) or True)


def actor(model):
    return parameters_to_vector(model.policy.actor.parameters()).detach().clone()


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_counts_from_the_next_step_however_it_is_changed(name, backend, tmp_path):
    by_callback = build(backend=backend).learn(20, at(10, lambda model: setattr(model, name, CHANGES[name])))
    between = build(backend=backend).learn(10)
    between.save(tmp_path / "model")
    loaded = STAC.load(tmp_path / "model", copy.deepcopy(between.env), force_reset=False, **{name: CHANGES[name]})
    setattr(between, name, CHANGES[name])
    for model in between, loaded:
        assert same_state(state(model.learn(10, reset_num_timesteps=False)), state(by_callback))
    assert not same_state(state(by_callback), state(build(backend=backend).learn(20)))
    assert not same_state(state(by_callback), state(build(backend=backend, **{name: CHANGES[name]}).learn(20)))


def test_a_bad_value_from_a_callback_is_refused_before_the_next_step():
    model = build()
    with pytest.raises(ValueError, match="trace_decay is 2"):
        model.learn(20, at(5, lambda model: setattr(model, "trace_decay", 2)))
    assert same_state(state(model), state(build().learn(5)))


@pytest.mark.parametrize(("name", "value"), [("normalize_rewards", False), ("normalize_observations", False)])
def test_what_the_weights_were_made_for_cannot_change(name, value, tmp_path):
    model = build().learn(5)
    model.save(tmp_path / "model")
    for change in (
        lambda: setattr(model, name, value),
        lambda: STAC.load(tmp_path / "model", **{name: value}),
        lambda: STAC.load(tmp_path / "model", custom_objects={name: value}),
    ):
        with pytest.raises(ValueError, match=f"{name} is True.*build a new model"):
            change()


def test_other_networks_in_load_are_refused(tmp_path):
    build().save(tmp_path / "model")
    with pytest.raises(ValueError, match="do not fit"):
        STAC.load(tmp_path / "model", policy_kwargs={"net_arch": [9]})


@pytest.mark.parametrize("schedule", [lambda _: 0.0, FloatSchedule(0.0)], ids=["function", "FloatSchedule"])
def test_a_replaced_lr_schedule_is_the_actors_rate(schedule, tmp_path):
    half = build().learn(10)
    stopped = build().learn(20, at(10, lambda model: setattr(model, "lr_schedule", schedule)))
    half.save(tmp_path / "model")
    loaded = STAC.load(tmp_path / "model", Toy(), custom_objects={"lr_schedule": schedule}).learn(10)
    assert torch.equal(actor(stopped), actor(half)) and torch.equal(actor(loaded), actor(half))


def test_weights_frozen_in_mid_run_stay_until_they_are_freed():
    half = build().learn(10)
    model = build().learn(20, at(10, lambda model: model.policy.actor.requires_grad_(False)))
    assert torch.equal(actor(model), actor(half)) and (weights(model) != weights(half)).any()
    model.policy.actor.requires_grad_(True)
    assert (actor(model.learn(10)) != actor(half)).any() and model.active_backend == "compiled"


def test_a_forward_hook_shapes_the_actions_until_it_is_removed():
    model, handles = build(), []
    env = model.env.envs[0].unwrapped

    def insist(model):
        handles.append(model.policy.actor.register_forward_hook(lambda *call: call[2] + torch.tensor([0, 50])))

    model.learn(30, at(10, insist))
    assert np.all(env.actions[10:]) and model.predict(np.zeros((30, 2)))[0].all()
    handles[0].remove()
    assert model.learn(30).active_backend == "compiled" and not np.all(env.actions[30:])
    assert not model.predict(np.zeros((30, 2)))[0].all()


def test_a_gradient_hook_is_applied():
    model = build()
    for parameter in model.policy.actor.parameters():
        parameter.register_hook(torch.zeros_like)
    assert torch.equal(actor(model.learn(10)), actor(build()))


def test_a_hook_that_learning_never_calls_gets_a_warning():
    model = build()
    model.policy.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="policy.actor"):
        model.learn(1)


def test_a_replaced_layer_is_used_and_one_of_another_size_refused():
    model = build().learn(5)
    model.predict(np.zeros(2))
    model.policy.actor.layers[-1] = layer = nn.Linear(8, 2, dtype=torch.float64)
    layer.bias.data[:] = torch.tensor([9.0, -9])
    before = layer.bias.clone()
    assert not model.predict(np.zeros((20, 2)))[0].any()
    assert (model.learn(5).policy.actor.layers[-1].bias != before).all()
    model.policy.critic.layers = nn.Sequential(nn.Linear(2, 1, dtype=torch.float64))
    with pytest.raises(ValueError, match="changed size"):
        model.learn(5)


@pytest.mark.parametrize("name", ["rewards", "new_obs", "actions", "dones"])
def test_an_edit_to_a_step_that_has_been_learnt_from_is_refused_with_the_wrapper_to_use(name):
    def edit(callback):
        callback.locals[name][:] = np.logical_not(callback.locals[name])

    with pytest.raises(ValueError, match=f"step 1 a callback changed locals\\['{name}'\\].*gymnasium.wrappers"):
        build().learn(5, Each(edit))


def test_callbacks_get_the_state_that_was_acted_in_and_the_action_as_executed():
    model, seen = build(), []
    model.learn(3, Each(lambda callback: seen.append([callback.locals[k] for k in ("obs_tensor", "clipped_actions")])))
    env = model.env.envs[0].unwrapped
    assert torch.equal(torch.cat([observation for observation, _ in seen]), torch.tensor(np.array(env.seen[:3])))
    assert [action[0] for _, action in seen] == env.actions


def test_a_callback_can_move_to_another_environment():
    other = Toy()
    model = build().learn(20, at(5, lambda model: model.set_env(other)))
    assert (other.steps, model._n_updates) == (15, 20)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_on_as_the_original_would_and_shares_nothing_with_it(clone, backend):
    model = STAC("MlpPolicy", make_vec_env("CartPole-v1", 2), seed=0, backend=backend, policy_kwargs=SMALL).learn(14)
    point = np.zeros((30, 4))
    model.predict(point)
    twin, before = clone(model), state(model)
    twin.learn(10, reset_num_timesteps=False)
    draws = twin.predict(point)[0]
    assert same_state(state(model), before) and not same_state(state(twin), before)
    assert same_state(state(model.learn(10, reset_num_timesteps=False)), state(twin))
    assert np.array_equal(model.predict(point)[0], draws)
    twin.gamma = 0.1
    assert not same_state(state(model.learn(4)), state(twin.learn(4)))
