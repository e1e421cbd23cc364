"""Whatever a user changes in a model of the TDC family is honoured from the next step on, or refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C
from torch import nn

from helpers import DOUBLE, SKEWED, UNIFORM, Each, Toy, garnet, weights
from sb3_tdac import TDC, TDRC, Transitions

LOG = Transitions.from_mdp(garnet().unwrapped.mdp, UNIFORM, 60, seed=0)
OTHER = SKEWED[::-1]
CHANGES = {
    "learning_rate": 0.003,
    "lr_schedule": lambda _: 0.003,
    "aux_learning_rate": 0.002,
    "gamma": 0.2,
    "projection_radius": 0.01,
    "step_rule": "sgd",
    "aux_regularization": 5.0,
    "target_policy": OTHER,
}


def build(rule=TDRC, **options):
    options = {"gamma": 0.8, "target_policy": SKEWED, "behavior_policy": UNIFORM, "seed": 0} | options
    return rule("MlpPolicy", garnet(), 0.02, policy_kwargs={"net_arch": [4], **DOUBLE}, **options)


def at(step, change):
    return Each(lambda callback: (callback.num_timesteps == step and change(callback.model), True)[1])


@pytest.fixture(params=["live", "log"])
def train(request):
    def run(model, n, callback=None):
        if request.param == "live":
            return model.learn(n, callback, reset_num_timesteps=False)
        return model.learn_from(LOG, n, callback=callback, reset_num_timesteps=False)

    return run


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_counts_from_the_next_step_however_it_is_changed(train, name, tmp_path):
    def change(model):
        setattr(model, name, CHANGES[name])

    between = train(build(), 20)
    between.save(tmp_path / "model")
    env = copy.deepcopy(between.env)
    change(between)
    expected = weights(train(between, 20))
    assert (weights(train(build(), 40, at(20, change))) == expected).all()
    loaded = TDRC.load(tmp_path / "model", env, force_reset=False, custom_objects={name: CHANGES[name]})
    assert (weights(train(loaded, 20)) == expected).all()
    assert (weights(train(build(), 40)) != expected).any()


def test_the_behaviour_can_change_in_mid_run():
    env = Toy(spaces.Discrete(5))
    model = TDC("LinearPolicy", env, behavior_policy=np.tile([1, 0], (5, 1)))
    model.learn(6, at(3, lambda model: setattr(model, "behavior_policy", np.tile([0, 1], (5, 1)))))
    assert env.actions == [0, 0, 0, 1, 1, 1]


@pytest.mark.filterwarnings("ignore:Using the torch backend")
def test_a_callback_that_holds_the_network_sees_and_changes_the_present_weights(train):
    model, seen = build(), []
    network = model.policy.value_net

    def freeze(_):
        network.requires_grad_(False)
        seen.append(nn.utils.parameters_to_vector(network.parameters()).numpy())

    train(model, 20, at(10, freeze))
    assert (seen[0] == weights(train(build(), 10))).all() and (seen[0] == weights(model)).all()


@pytest.mark.filterwarnings("ignore:Using the torch backend")
def test_a_hook_on_the_network_runs_and_one_on_its_view_gets_a_warning(train):
    model, calls = build(), []
    train(model, 8, at(5, lambda _: model.policy.network.register_forward_hook(lambda *_: calls.append(1))))
    assert len(calls) == 2 * 3
    with pytest.warns(UserWarning, match=r"Put it on policy\.network"):
        model.policy.value_net.register_forward_hook(print)
    with pytest.raises(ValueError, match="value_net_class"):
        model.policy.value_net = nn.Linear(1, 1)


def test_a_replaced_policy_is_used_and_a_network_of_another_size_refused(train):
    model, spare = build(), build(seed=1).policy
    before = spare.parameters_to_vector()
    train(model, 6, at(3, lambda model: setattr(model, "policy", spare)))
    assert model.policy is spare and (weights(model) != before).any()
    spare.network.layers[-1] = nn.Linear(4, 2).double()
    with pytest.raises(ValueError, match="changed size"):
        train(model, 1)


def test_an_edited_reward_is_refused():
    with pytest.raises(ValueError, match="TransformReward"):
        build().learn(3, Each(lambda callback: callback.locals["rewards"].fill(7)))


@pytest.mark.parametrize("name", ["action_values", "normalize_observations", "normalize_rewards", "center_rewards"])
def test_what_the_weights_were_made_for_cannot_change(name, tmp_path):
    model = build(TDC, center_rewards=False).learn(3)
    model.save(tmp_path / "model")
    for change in (lambda: setattr(model, name, True), lambda: TDC.load(tmp_path / "model", **{name: True})):
        with pytest.raises(ValueError, match=f"{name} is False"):
            change()


def test_a_table_is_copied_when_it_is_set(tmp_path):
    table, state = np.tile([1.0, 0.0], (5, 1)), LOG.observations[0]
    model = build(target_policy=table).learn(3)
    table[:] = [0, 1]
    model.save(tmp_path / "model")
    assert model.predict(state)[0] == TDRC.load(tmp_path / "model").predict(state)[0] == 0
    with pytest.raises(ValueError, match="read-only"):
        model.target_policy[:] = table
    model.target_policy = table
    assert model.predict(state)[0] == 1


def test_setting_a_model_again_takes_up_what_it_has_learnt():
    agent, state = A2C("MlpPolicy", garnet(), seed=0), LOG.observations[0]
    model = build(target_policy=agent, behavior_policy=agent)
    first = model.predict(state, deterministic=True)[0]
    with torch.no_grad():
        agent.policy.action_net.bias[1 - first] += 5
    assert model.predict(state, deterministic=True)[0] == first
    model.target_policy = agent
    assert model.predict(state, deterministic=True)[0] == 1 - first


def test_a_new_target_in_load_leaves_the_behaviour_alone(tmp_path):
    build(behavior_policy=SKEWED).save(tmp_path / "model")
    loaded = TDRC.load(tmp_path / "model", target_policy=OTHER)
    assert (loaded.target_policy == OTHER).all() and (loaded.behavior_policy == SKEWED).all()


def test_a_log_without_probabilities_needs_the_behaviour_throughout():
    bare = copy.copy(LOG)
    bare.behavior_log_probs = None
    with pytest.raises(ValueError, match="no behavior_log_probs"):
        build().learn_from(bare, 9, callback=at(4, lambda model: setattr(model, "behavior_policy", None)))


def test_a_new_seed_counts_from_the_next_row():
    between = build().learn_from(LOG, 10)
    between.set_random_seed(5)
    between.learn_from(LOG, 10, reset_num_timesteps=False)
    within = build().learn_from(LOG, 20, callback=at(10, lambda model: model.set_random_seed(5)))
    assert (weights(within) == weights(between)).all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_on_as_the_original_would(train, clone):
    model = train(build(), 10)
    model._logger = None  # SB3's holds the standard output.
    twin = clone(model)
    assert (weights(train(twin, 10)) == weights(train(model, 10))).all()


def test_ratios_whose_mean_is_not_one_get_a_warning():
    log = Transitions.from_mdp(garnet().unwrapped.mdp, np.tile([1, 0], (5, 1)), 500, seed=0)
    with pytest.warns(UserWarning, match="ratios have mean 0.5"):
        build(target_policy=UNIFORM, behavior_policy=None).learn_from(log)
