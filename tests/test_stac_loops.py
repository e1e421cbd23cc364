"""STAC's compiled loop gives the Python loop's run, and leaves everything round it as that one would."""

import copy
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import DOUBLE, SMALL, Each, same_state, state, weights
from sb3_tdac import STAC, ByUpdate, DivergenceError
from sb3_tdac.callbacks import AverageRewardEvalCallback
from tdac_envs import CompiledEnv

ACTIONS = {
    "box": spaces.Box(np.float32([-1, 0]), np.float32([2, 0.5])),
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "whole": spaces.Box(-1, 3, (1,), np.int64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([3, 2], start=[-1, 0]),
    "binary": spaces.MultiBinary(2),
}
ENDINGS = {
    "never": {},
    "time limit": {"limit": 17},
    "termination": {"hazard": 0.08},
    "either": {"limit": 9, "hazard": 0.1},
    "both at once": {"limit": 1, "hazard": 0.5},
}
LEVEL = spaces.Box(-5, 5, (2,))
HAZARD, FAULT_AT, FAULT, VALUE = range(4)  # the parameters
REWARD, OBSERVATION, MASK, INDEX = range(4)  # the faults


def reset(state, params, rng):
    state[0], state[1] = rng.normal(), rng.integers(0, 3)


def step(state, action, params, rng):
    """The state is a level, a weather of three kinds, and the steps of this episode."""
    state[0] = 0.7 * state[0] + 0.3 * action[0] - 0.2 * action[-1] + 0.3 * rng.normal()
    state[1], state[2] = rng.integers(0, 3), state[2] + 1
    reward = 0.1 * state[1] - state[0] ** 2
    if state[2] == params[FAULT_AT]:
        if params[FAULT] == REWARD:
            reward = params[VALUE]
        elif params[FAULT] == OBSERVATION:
            state[1] = params[VALUE]
        elif params[FAULT] == INDEX:
            reward = state[int(params[VALUE])]
    return reward, rng.random() < params[HAZARD]


def observe(state, params, out):
    out[0], out[1] = state[0], state[1]


def allowed(state, params, out):
    if not (state[2] == params[FAULT_AT] and params[FAULT] == MASK):
        for i in range(len(out)):
            out[i] = i != state[1]


def plant(actions="box", limit=None, hazard=0.0, masked=False, space=LEVEL, fault=(-1, 0, 0)):
    more = {"state_size": 3, "observe": observe, "action_mask": allowed if masked else None}
    env = CompiledEnv(reset, step, space, ACTIONS[actions], [hazard, *fault], **more)
    return TimeLimit(env, limit) if limit else env


def build(env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return STAC(policy, env, **{"seed": 0, "learning_rate": 1e-3, "policy_kwargs": SMALL | DOUBLE, **options})


def learn(model, loop, n_steps=300, callbacks=(), **options):
    """A callback of the user's own has to see every step, which only the Python loop can do."""
    model.learn(n_steps, [*callbacks, *([Each(lambda _: True)] if loop == "python" else [])], **options)
    assert model.active_loop == loop
    return model


def books(model):
    """What a user can read of the run, apart from the model's tensors."""
    found = [model.num_timesteps, *(episode[key] for episode in model.ep_info_buffer for key in "rl")]
    for env in model.env.unwrapped.envs:
        found += [*env.unwrapped.state, env.unwrapped.np_random.bit_generator.state["state"]["state"] % 1000]
        if env.has_wrapper_attr("get_total_steps"):
            found += [env.get_wrapper_attr("get_total_steps")(), *env.get_wrapper_attr("get_episode_rewards")()]
    return found


def assert_same_run(one, other):
    torch.testing.assert_close(state(one), state(other), rtol=1e-7, atol=1e-9)
    assert books(one) == pytest.approx(books(other), abs=1e-5)


def both(env, n_steps=300, **options):
    models = [learn(build(env(), **options), loop, n_steps) for loop in ("compiled", "python")]
    assert_same_run(*models)
    assert np.abs(weights(models[0]) - weights(build(env(), **options))).max() > 1e-3
    return models


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("actions", ACTIONS)
def test_every_kind_of_action_and_of_ending(actions, ending):
    compiled, _ = both(lambda: plant(actions, **ENDINGS[ending]))
    assert bool(compiled.ep_info_buffer) == (ending != "never")


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("actions", ["discrete", "multi", "binary"])
def test_masks(actions, n_envs):
    masked, _ = both(lambda: make_vec_env(lambda: plant(actions, masked=True, **ENDINGS["either"]), n_envs))
    free = learn(build(make_vec_env(lambda: plant(actions, **ENDINGS["either"]), n_envs)), "compiled")
    assert np.abs(weights(masked) - weights(free)).max() > 1e-3


def test_observations_with_categories():
    both(lambda: plant(space=spaces.Dict(level=spaces.Box(-5, 5), weather=spaces.Discrete(3)), **ENDINGS["either"]))


def test_environments_that_end_at_their_own_times():
    makers = [lambda: Monitor(plant(limit=7)), lambda: Monitor(plant(hazard=0.1)), plant]
    compiled, _ = both(lambda: DummyVecEnv(makers), 301)
    assert compiled.num_timesteps == 303


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": lambda left: 2e-3 * left, "critic_learning_rate": lambda left: np.float64(1e-3 * left**2)},
        {"learning_rate": ByUpdate(lambda n: 1e-2 / (5 + n)), "average_reward_learning_rate": ByUpdate(lambda n: 0.01)},
        {"action_repeat": 3},
        {"action_repeat": 3, "learning_rate": ByUpdate(lambda n: 1e-2 / (5 + n))},
        {"gamma": 0.9, "reset_delay": 5, "idle_reward": -1.0, "step_rule": "adagrad", "projection_radius": 0.1},
        {"normalize_observations": False, "normalize_rewards": False, "average_reward_from": "reward"},
        {"policy_kwargs": SMALL},
    ],
    ids=["schedules", "by update", "held", "held by update", "discounted", "raw", "float32"],
)
def test_settings(options, n_envs):
    both(lambda: make_vec_env(lambda: plant(**ENDINGS["either"]), n_envs), **options)


@pytest.mark.parametrize("name", [name for name in gym.registry if name.startswith("tdac/")])
def test_our_own_environments(name):
    models = [learn(build(gym.make(name, max_episode_steps=40)), loop) for loop in ("compiled", "python")]
    torch.testing.assert_close(*map(state, models), rtol=1e-7, atol=1e-9)
    assert len({str([(episode["r"], episode["l"]) for episode in model.ep_info_buffer]) for model in models}) == 1


def test_the_loops_can_take_turns_in_mid_episode():
    def env():
        return Monitor(TimeLimit(plant("discrete", limit=50, hazard=0.02, masked=True), 30))

    model = build(env())
    for loop, n_steps in zip(["compiled", "python"] * 3, [41, 7, 1, 100, 130, 21], strict=True):
        learn(model, loop, n_steps, reset_num_timesteps=False)
    assert_same_run(model, learn(build(env()), "python"))


def test_a_monitors_file_holds_the_same_episodes(tmp_path):
    for loop in ("compiled", "python"):
        learn(build(Monitor(plant(**ENDINGS["either"]), str(tmp_path / loop / "run"))), loop).env.close()
    compiled, python = (load_results(tmp_path / loop)[["r", "l"]].to_numpy() for loop in ("compiled", "python"))
    assert len(python) > 30 and compiled == pytest.approx(python, abs=1e-5)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_periodic_callbacks_run_at_their_steps_and_keep_the_compiled_loop(n_envs, tmp_path):
    def run(loop):
        evaluation = EvalCallback(make_vec_env(lambda: plant(limit=5), seed=9), None, None, 2, 37, tmp_path, verbose=0)
        average = AverageRewardEvalCallback(plant(), eval_freq=60, n_steps=20)
        callbacks = [evaluation, average, CheckpointCallback(50, tmp_path / loop)]
        model = learn(build(make_vec_env(lambda: plant(limit=17), n_envs)), loop, callbacks=callbacks)
        assert evaluation.evaluations_timesteps == list(range(37 * n_envs, 300, 37 * n_envs))
        assert [callback.n_calls for callback in callbacks] == [300 // n_envs] * 3
        saved = {path.name: state(STAC.load(path)) for path in (tmp_path / loop).iterdir()}
        assert len(saved) == 6 // n_envs
        return state(model), saved, evaluation.evaluations_results, average.history

    torch.testing.assert_close(run("compiled"), run("python"), rtol=1e-7, atol=1e-9)


def test_periodic_callbacks_run_at_their_steps_in_the_python_loop(tmp_path):
    shown = []
    checkpoints = CheckpointCallback(50, tmp_path)
    checkpoints._checkpoint_path = lambda **_: shown.append(checkpoints.locals["new_obs"]) or tmp_path / str(len(shown))
    model = build(gym.Wrapper(plant())).learn(170, checkpoints)
    assert (model.active_loop, checkpoints.n_calls, len(shown)) == ("python", 170, 3)
    assert [STAC.load(tmp_path / name).num_timesteps for name in "123"] == [50, 100, 150]
    assert same_state(state(model), state(build(gym.Wrapper(plant())).learn(170)))


def test_an_evaluation_can_stop_the_compiled_loop():
    stop = EvalCallback(Monitor(plant(limit=5)), StopTrainingOnRewardThreshold(-1e9), eval_freq=70, verbose=0)
    assert learn(build(plant()), "compiled", callbacks=[stop]).num_timesteps == 70


def test_any_other_callback_sees_every_step(tmp_path):
    class Counting(CheckpointCallback):
        def _on_step(self):
            seen.append(self.num_timesteps)
            return True

    seen = []
    for callback in Counting(50, tmp_path), lambda names, _: seen.append(names["self"].num_timesteps) or True:
        seen.clear()
        assert build(plant()).learn(20, callback).active_loop == "python"
        assert seen == list(range(1, 21))


def test_tensorboard_gets_the_same_curves(tmp_path):
    def curves(loop):
        model = learn(build(plant(**ENDINGS["either"]), tensorboard_log=tmp_path), loop, 250, log_interval=100)
        events = EventAccumulator(model.logger.dir).Reload()
        tags = set(events.Tags()["scalars"]) - {"time/fps"}
        return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}

    compiled = curves("compiled")
    assert {"rollout/ep_rew_mean", "rollout/reward_per_step", "train/td_error_sq"} <= compiled.keys()
    assert [step for step, _ in compiled["train/average_reward"]] == [100, 200, 250]
    torch.testing.assert_close(compiled, curves("python"), rtol=1e-5, atol=1e-7)


def test_the_progress_bar_reaches_the_end(capsys):
    learn(build(plant()), "compiled", 5000, progress_bar=True)
    assert "5,000/5,000" in "".join(capsys.readouterr())


@pytest.mark.parametrize("way", ["again", "file", "deepcopy", "pickle"])
@pytest.mark.parametrize("options", [{}, {"action_repeat": 4}], ids=["plain", "held"])
def test_a_run_resumes_exactly(way, options, tmp_path):
    def start(n_steps):
        return learn(build(plant("multi", masked=not options, limit=40, hazard=0.01), **options), "compiled", n_steps)

    model = start(123)
    if way == "file":
        model.save(tmp_path / "model")
        model = STAC.load(tmp_path / "model", model.env, force_reset=False)
    elif way != "again":
        original, before = model, state(model)
        model = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    learn(model, "compiled", 177, reset_num_timesteps=False)
    assert same_state(state(model), state(whole := start(300)))
    assert books(model) == pytest.approx(books(whole), abs=1e-5)
    if way in ("deepcopy", "pickle"):
        assert same_state(state(original), before)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no timer signals")
@pytest.mark.parametrize("seconds", [0.013, 0.05, 0.11])
def test_ctrl_c_stops_a_run_that_would_take_hours_and_leaves_a_usable_model(seconds, tmp_path):
    model = learn(build(plant(limit=17)), "compiled")
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            model.learn(10**10, log_interval=10**9, reset_num_timesteps=False)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    n_steps = model.num_timesteps
    assert n_steps == model._n_updates < 10**7
    model.save(tmp_path / "model")
    assert learn(model, "compiled", 50, reset_num_timesteps=False)._n_updates == n_steps + 50


WEATHER = spaces.Dict(level=spaces.Box(-5, 5), weather=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("fault", "space", "error", "message"),
    [
        ((40, REWARD, np.nan), LEVEL, ValueError, "step 40 .* a reward with the value nan"),
        ((40, REWARD, 1e39), LEVEL, ValueError, "step 40 .* a reward with the value 1e"),
        ((40, OBSERVATION, np.inf), LEVEL, ValueError, "step 40 .* an observation with the value inf"),
        ((40, OBSERVATION, 3), WEATHER, ValueError, r"step 40 .*'weather'.* value 3"),
        ((40, OBSERVATION, -1), WEATHER, ValueError, r"step 40 .*'weather'.* value -1"),
        ((40, OBSERVATION, 0.5), WEATHER, ValueError, r"step 40 .*'weather'.* value 0.5"),
        ((39, MASK, 0), LEVEL, ValueError, "step 40 .* mask that allows nothing"),
        ((40, INDEX, 3), LEVEL, IndexError, "index"),
    ],
)
def test_a_fault_gets_one_message_and_nothing_is_learnt_from_it(fault, space, error, message):
    before = learn(build(plant("discrete", masked=True, space=space)), "compiled", 39)
    messages = set()
    for loop in ("compiled", "python"):
        model = build(plant("discrete", masked=True, space=space, fault=fault))
        with pytest.raises(error, match=message) as caught:
            learn(model, loop)
        assert model.active_loop == loop and same_state(state(model), state(before))
        assert learn(model, loop, 30, reset_num_timesteps=False)._n_updates == 69
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_divergence_stops_both_at_one_step():
    def diverged(loop):
        model = build(plant(), critic_learning_rate=1e4, step_rule="sgd")
        with pytest.raises(DivergenceError) as caught:
            learn(model, loop)
        assert np.isfinite(weights(model)).all()
        return str(caught.value), weights(model).tolist()

    assert diverged("compiled") == diverged("python")


class Bonus(TimeLimit):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 7.0, *rest


class Generous(CompiledEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 7.0, *rest


def patched():
    env = plant()
    env.step = lambda action: (CompiledEnv.step(env, action)[0], 7.0, False, False, {})
    return env


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.TransformReward(plant(), lambda _: 7.0),
        lambda: Bonus(plant(), 10),
        lambda: Generous(reset, step, LEVEL, ACTIONS["box"], [0, -1], state_size=3, observe=observe),
        patched,
        lambda: DummyVecEnv([lambda: Bonus(plant(), 10)]),
    ],
    ids=["wrapper", "subclass of a known wrapper", "subclass of the environment", "patched", "in a vector"],
)
def test_whatever_else_changes_a_step_is_honoured_in_the_python_loop(env, capsys):
    model = build(env(), verbose=1, average_reward_from="reward", average_reward_learning_rate=0.5, reset_delay=0)
    model.learn(30)
    assert model.active_loop == "python" and "Using the Python loop, because" in capsys.readouterr().out
    assert model.average_reward == pytest.approx(7)


@pytest.mark.parametrize("wrapper", [VecNormalize, VecMonitor])
def test_a_vector_wrapper_is_honoured_in_the_python_loop(wrapper):
    env = wrapper(DummyVecEnv([lambda: plant(limit=10)]))
    assert build(env).learn(50).active_loop == "python"
    assert env.episode_count == 5 if wrapper is VecMonitor else env.obs_rms.count > 50


def test_the_torch_backend_runs_in_the_python_loop_and_agrees():
    reference = build(plant(**ENDINGS["either"]), backend="torch").learn(40)
    assert reference.active_loop == "python"
    assert weights(reference) == pytest.approx(weights(learn(build(plant(**ENDINGS["either"])), "compiled", 40)))
