"""A loop of `act` and `observe` is `learn` turned inside out, and survives what a plant does to it."""

import copy
import io
from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import SMALL, Toy, same_state, state
from sb3_tdac import STAC, ByUpdate
from test_stac_masks import Guarded

pytestmark = pytest.mark.filterwarnings("error")

MIXED = spaces.Dict(level=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3, start=1))
HERE, THERE = np.float32([0.1, 0.2]), np.float32([0.3, -0.4])
# The environment, and the model's settings
TASKS = {
    "endless": (partial(Toy, action_space=spaces.Box(-1, 3, (2,))), {}),
    "both endings": (partial(gym.make, "CartPole-v1", max_episode_steps=14), {}),
    "both at once": (lambda: gym.wrappers.TimeLimit(Toy(ends=5, terminates=True), 5), {"gamma": 0.9}),
    "masks": (partial(Guarded, "discrete", terminates=True), {}),
    "masks and a time limit": (partial(Guarded, "multi"), {}),
    "binary masks": (partial(Guarded, "binary", terminates=True), {}),
    "held": (partial(gym.make, "CartPole-v1", max_episode_steps=14), {"action_repeat": 3}),
    "whole numbers": (partial(Toy, spaces.Discrete(4), spaces.Box(0, 9, (1,), np.int32), ends=6), {}),
    "dict": (partial(Toy, MIXED, ends=4, terminates=True), {"policy": "MultiInputPolicy"}),
    "falling rate": (partial(Toy, ends=9), {"learning_rate": ByUpdate(lambda n: 0.01 / (1 + n))}),
}


def build(env, policy="MlpPolicy", **settings):
    """From the spaces alone."""
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    return STAC(policy, None, **both, **{"seed": 0, "policy_kwargs": SMALL, **settings})


def reload(model, **options):
    model.save(file := io.BytesIO())
    return STAC.load(file, **options)


def drive(model, env, n_steps, between=lambda model: model, observation=None):
    """`between` is called after every call, and may replace the model. A last `act` lets a termination be learnt."""

    def act():
        masks = env.action_masks() if hasattr(env, "action_masks") else None
        return model.act(observation, action_masks=masks)

    observation = env.reset(seed=0)[0] if observation is None else observation
    for _ in range(n_steps):
        action, model = act(), between(model)
        observation, reward, terminated, truncated, _ = env.step(action)
        model.observe(reward, observation, terminated, truncated)
        model = between(model)
        if terminated or truncated:
            observation, _ = env.reset()
    act()
    return model


def episodes(model):
    return [(pytest.approx(episode["r"], abs=1e-5), episode["l"]) for episode in model.ep_info_buffer]


def actor(model):
    return torch.nn.utils.parameters_to_vector(model.policy.actor.parameters()).detach().clone()


def step(model, reward=1.0, **outcome):
    action = model.act(HERE)
    model.observe(reward, HERE, **outcome)
    return action


@pytest.mark.parametrize("task", TASKS)
def test_it_gives_the_run_of_learn(task, backend):
    make, settings = TASKS[task]
    settings = {"policy": "MlpPolicy", "seed": 0, "policy_kwargs": SMALL, "backend": backend, **settings}
    n_steps = 2100 if backend == "compiled" else 30
    learnt, driven = STAC(env=make(), **settings).learn(n_steps), drive(build(make(), **settings), make(), n_steps)
    assert same_state(state(learnt), state(driven))
    assert not torch.equal(actor(driven), actor(build(make(), **settings)))
    assert (driven.num_timesteps, episodes(driven)) == (n_steps, [(e["r"], e["l"]) for e in learnt.ep_info_buffer])


def test_an_image_may_have_its_channels_last():
    make = partial(Toy, spaces.Box(0, 255, (36, 40, 3), np.uint8), ends=2)
    learnt = STAC("CnnPolicy", make(), seed=0, policy_kwargs=SMALL).learn(3)
    assert same_state(state(learnt), state(drive(build(make(), "CnnPolicy"), make(), 3)))


def test_it_goes_on_where_learn_stopped_and_learn_goes_on_after_it():
    whole, model = (STAC("MlpPolicy", Toy(ends=7), seed=0).learn(n_steps) for n_steps in (30, 10))
    env = model.env.envs[0].unwrapped
    drive(model, env, 20, observation=env.seen[-1])
    assert same_state(state(model), state(whole))
    assert [length for _, length in episodes(model)] == [7] * 3, "the episode that changed hands is left out"
    assert model.learn(5, reset_num_timesteps=False).num_timesteps == model._n_updates == 35


@pytest.mark.parametrize("task", ["endless", "both endings", "masks", "held", "falling rate"])
def test_a_model_saved_between_any_two_calls_goes_on_exactly(task):
    make, settings = TASKS[task]
    plain, saved = (drive(build(make(), **settings), make(), 16, between) for between in (lambda same: same, reload))
    assert same_state(state(plain), state(saved))
    assert (saved.num_timesteps, episodes(saved)) == (16, episodes(plain))


def predict(model):
    model.predict(HERE)
    return model


@pytest.mark.parametrize("between", [predict, copy.deepcopy, reload], ids=["predict", "copy", "reload"])
def test_nor_does_a_prediction_or_a_copy_change_the_run(between, backend):
    make = partial(Toy, ends=2, terminates=True)
    plain, other = (drive(build(make(), backend=backend), make(), 3, each) for each in (lambda same: same, between))
    assert same_state(state(plain), state(other))


def test_a_vector_of_environments_in_the_background_changes_nothing():
    def attach(model):
        model = reload(model, env=make_vec_env(Toy, 3))
        model.set_env(make_vec_env(Toy, 3))
        return model

    trained = STAC("MlpPolicy", make_vec_env(Toy, 3), seed=0).learn(30)
    plain, attached = drive(reload(trained), Toy(), 3), drive(trained, Toy(), 3, attach)
    assert same_state(state(plain), state(attached))
    assert attached.learn(6, reset_num_timesteps=False).num_timesteps == 39


def test_after_a_restart_a_step_whose_outcome_is_lost_is_skipped():
    model = reload(drive(build(Toy()), Toy(), 5))
    step(model)
    assert model.num_timesteps == model._n_updates == 6


def test_a_termination_is_learnt_from_at_the_next_act():
    model = build(Toy())
    step(model, terminated=True)
    assert (model.num_timesteps, model._n_updates) == (1, 0)
    model.act(THERE)
    assert model._n_updates == 1


def test_tensorboard_gets_the_curves_of_learn_also_across_a_restart(tmp_path):
    def curves(run):
        events = EventAccumulator(str(tmp_path / run / "STAC_1")).Reload()
        return {key: [(one.step, one.value) for one in events.Scalars(key)] for key in events.Tags()["scalars"]}

    def restart_once(model):
        return reload(model) if model.num_timesteps == 1000 and model._turn.action is None else model

    make = partial(Toy, ends=7, terminates=True)
    STAC("MlpPolicy", make(), seed=0, policy_kwargs=SMALL, tensorboard_log=str(tmp_path / "learn")).learn(2000)
    drive(build(make(), tensorboard_log=str(tmp_path / "own")), make(), 2000, restart_once)
    expected, found = curves("learn"), curves("own")
    assert found.pop("rollout/overridden_share") == [(1000, 0), (2000, 0)]
    del expected["time/fps"], found["time/fps"]
    assert {key: sorted(points) for key, points in found.items()} == expected
    assert {"rollout/ep_rew_mean", "rollout/reward_per_step", "train/td_error_sq"} < found.keys()


BAD_ACTS = [
    ({"observation": [np.nan, 0]}, "observation with the value nan"),
    ({"observation": np.float32([0, np.inf])}, "observation with the value inf"),
    ({"observation": [0, 0, 0]}, r"shape \(3,\)"),
    ({"observation": 0.5}, r"shape \(1,\)"),
    ({"observation": [1e39, 0]}, "observation with the value 1e"),
    ({"observation": ["1", "2"]}, "not made of real numbers"),
    ({"observation": (HERE, {})}, "observation"),
    ({"observation": None}, "None"),
    ({"action_masks": [0, 0]}, "allows nothing"),
    ({"action_masks": [1, 0, 1]}, "mask of shape"),
]
BAD_OUTCOMES = [
    ({"reward": np.nan}, "reward with the value nan"),
    ({"reward": 1e39}, "reward with the value 1e"),
    ({"reward": None}, "reward with the value None"),
    ({"reward": "1"}, "reward with the value '1'"),
    ({"reward": HERE, "next_observation": 1.0}, "reward of shape"),
    ({"next_observation": [0, np.nan]}, "observation with the value nan"),
    ({"next_observation": np.zeros((2, 2))}, "observation of shape"),
    ({"terminated": 0.5}, "terminated flag"),
    ({"truncated": {}}, "truncated flag"),
    ({"action": 2}, "action with the value 2"),
    ({"action": np.nan}, "action with the value nan"),
]


def test_bad_calls_name_their_fault_and_leave_no_trace():
    def misbehave(model):
        if model._turn.action is None:
            calls = [(partial(model.act, **{"observation": HERE, **bad}), text) for bad, text in BAD_ACTS]
            calls += [(partial(model.observe, 1.0, HERE), "Call act first")]
        else:
            sound = {"reward": 1.0, "next_observation": HERE}
            calls = [(partial(model.act, HERE), "called twice")]
            calls += [(partial(model.observe, **sound | bad), text) for bad, text in BAD_OUTCOMES]
        for call, text in calls:
            with pytest.raises(ValueError, match=text):
                call()
        return model

    make = partial(Toy, ends=3, terminates=True)
    plain, tried = drive(build(make()), make(), 8), drive(build(make()), make(), 8, misbehave)
    assert same_state(state(plain), state(tried)) and episodes(plain) == episodes(tried)
    with pytest.raises(ValueError, match="Call act first"):
        build(make()).observe(1.0, HERE)


@pytest.mark.parametrize("refused", [lambda model: model.observe(np.nan, HERE, True), lambda model: model.act(HERE)])
def test_a_skipped_step_ends_the_traces_and_keeps_its_episode_out_of_the_statistics(refused):
    model = drive(build(Toy()), Toy(), 5)
    before = actor(model)
    with pytest.raises(ValueError, match="skip"):
        refused(model)
    model.act(THERE)
    assert torch.equal(actor(model), before) and not state(model)["_state", "actor_traces"].any()
    model.observe(1.0, HERE, truncated=True)
    step(model, 2.0, truncated=True)
    assert (model.num_timesteps, episodes(model)) == (7, [(2, 1)])


def test_values_may_come_as_a_plant_has_them():
    plain, loose, buffer = build(Toy()), build(Toy()), np.zeros(2)
    for index in range(6):
        plain.act(HERE)
        plain.observe(float(index), THERE, index == 2, index == 4)
        buffer[:] = HERE
        action = loose.act(buffer)
        buffer[:] = THERE
        loose.observe(np.array([index]), buffer.tolist(), np.bool_(index == 2), int(index == 4), action=float(action))
    assert same_state(state(plain), state(loose))


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))], ids=["discrete", "box"])
@pytest.mark.parametrize("terminated", [False, True])
def test_an_override_teaches_the_critic_and_not_the_actor(action_space, terminated, backend):
    env = Toy(action_space=action_space)
    model = build(env, backend=backend)
    for reward in range(5):
        step(model, reward)
    action, before = model.act(HERE), state(model)
    if action.ndim:
        action[0] = 7  # in place, and out of bounds
    model.observe(50.0, THERE, terminated, action=action if action.ndim else 1 - action)
    model = reload(model)
    model.act(THERE)
    changed = {name for (part, name), value in state(model).items() if not torch.equal(value, before[part, name])}
    assert {name for name in changed if "actor" in name} == {"actor_traces"}
    assert any(name.startswith("critic.") for name in changed) and not state(model)["_state", "actor_traces"].any()
    unmoved = actor(model)
    model.observe(1.0, HERE)
    assert not torch.equal(actor(model), unmoved)


def test_an_override_of_one_step_disowns_the_whole_held_action():
    model = build(Toy(), action_repeat=3)
    before = actor(model)
    model.observe(1.0, HERE, action=1 - model.act(HERE))
    step(model, 2.0), step(model, 3.0)
    assert model._n_updates == 1 and torch.equal(actor(model), before)


def test_overrides_do_not_teach_that_the_worse_action_is_better():
    """Action 1 pays, but mostly something carries out the other action, so crediting the choice would favour 0."""
    model, rng = build(Toy(), learning_rate=3e-3), np.random.default_rng(0)
    for _ in range(3000):
        done = model.act(HERE) ^ (rng.random() < 0.7)
        model.observe(done, HERE, action=done)
    assert model.predict(np.tile(HERE, (200, 1)))[0].mean() > 0.8


def test_an_actuator_that_rounds_every_action_gets_a_warning():
    model = build(Toy(action_space=spaces.Box(-1, 1, (1,))))
    with pytest.warns(UserWarning, match="actions were overridden"):
        for _ in range(1000):
            model.observe(1.0, HERE, action=model.act(HERE).round(2))


@pytest.mark.parametrize(
    ("outcome", "text"),
    [(lambda old, new: (new, -abs(new)), "The order is"), (lambda old, new: (-abs(new), old), "that follows")],
    ids=["swapped", "stale"],
)
def test_a_slip_in_the_loops_code_gets_a_warning(outcome, text):
    model, levels = build(Toy(spaces.Box(-1, 1, (1,)))), np.random.default_rng(0).random(60).tolist()
    for old, new in pairwise(levels[:30]):  # A sensor that is read twice is no slip.
        model.act(old + 1e-3)
        model.observe(new, new)
    with pytest.warns(UserWarning, match=text):
        for old, new in pairwise(levels[30:]):
            model.act(old)
            model.observe(*outcome(old, new))


@pytest.mark.parametrize("is_under_way", [False, True])
def test_a_new_rate_holds_at_once_and_a_schedule_gets_a_warning(is_under_way):
    model = drive(build(Toy()), Toy(), 5)
    if not is_under_way:
        model.observe(1.0, HERE)
    model.learning_rate, before = lambda _: 0.0, actor(model)
    with pytest.warns(UserWarning, match="no length, so it stays at 0"):
        model.observe(1.0, HERE) if is_under_way else step(model)
    assert torch.equal(actor(model), before)


def test_a_model_that_was_trained_under_vec_normalize_gets_a_warning():
    model = reload(STAC("MlpPolicy", VecNormalize(make_vec_env(Toy))).learn(5))
    with pytest.warns(UserWarning, match="VecNormalize"):
        model.act(HERE)
