"""A model with a history is one without, on a task whose observations hold the past. Everything that runs it agrees."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor

from helpers import DOUBLE, ROOT, SMALL, Toy, same_state, state, weights
from sb3_tdac import STAC, FixedPolicy, Transitions, evaluate_average_reward, evaluate_policies, simulate_policies
from sb3_tdac.callbacks import AverageRewardEvalCallback, GradientNormCallback
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.stac import MlpPolicy
from test_own_loop import MIXED, drive, reload
from test_stac_loops import ENDINGS, both, build, plant
from test_stac_masks import Guarded
from test_stac_mixed_actions import SPACES, Mixed, shop

sys.path.append(str(ROOT))
from scripts.tasks.plants import blind_pendulum as pendulum
from scripts.tasks.plants import pipe

pytestmark = pytest.mark.filterwarnings("error")
TASKS = {
    "amounts": (partial(Toy, action_space=spaces.Box(1, 3, (2,)), ends=7), {}),
    "labels": (partial(Toy, MIXED, spaces.MultiDiscrete([2, 3], start=[4, 0]), ends=5, terminates=True), {}),
    "masks": (partial(Guarded, "binary", terminates=True), {}),
    "held": (partial(Toy, spaces.Discrete(3), ends=8), {"action_repeat": 3}),
    "per episode": (partial(Toy, ends=6), {"per": "episode"}),
    "mixed": (partial(Mixed, None, SPACES[1]), {}),
}


def leaves(space, value):
    return [(space[key], value[key]) for key in space] if isinstance(space, spaces.Dict) else [(space, value)]


def past_observation(space, then, later):
    for (part, old), (_, new) in zip(leaves(space, then), leaves(space, later), strict=True):
        yield np.float64(old) - np.float64(new) if isinstance(part, spaces.Box) else spaces.flatten(part, old)


def past_action(space, action):
    for part, value in leaves(space, space.sample() if action is None else action):
        if isinstance(part, spaces.Box):
            yield np.ravel(np.clip(0, part.low, part.high) if action is None else value)
        else:
            labels = np.eye(2)[value].ravel() if isinstance(part, spaces.MultiBinary) else spaces.flatten(part, value)
            yield labels * (action is not None)


class WithPast(gym.Wrapper):
    """The oracle: it keeps the whole episode in lists, and writes the window out as the manual describes it."""

    def __init__(self, env, k):
        super().__init__(env)
        self.k, self.observations, self.done = k, [env.observation_space.sample()] * (k + 1), [None] * k
        self.observation_space = spaces.Box(-np.inf, np.inf, self.window().shape, np.float64)

    def window(self):
        seen, space = self.observations, self.env.observation_space
        parts = [spaces.flatten(space, seen[-1])]
        for age in range(1, self.k + 1):
            parts += past_observation(space, seen[-age - 1], seen[-age])
            parts += past_action(self.action_space, self.done[-age])
        return np.concatenate(parts, dtype=np.float64)

    def reset(self, **options):
        first, info = self.env.reset(**options)
        self.observations, self.done = [first] * (self.k + 1), [None] * self.k
        return self.window(), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.observations.append(observation)
        self.done.append(action)
        return self.window(), *rest


def twins(task, n_envs=1, **options):
    make, settings = TASKS[task]
    own = build(make_vec_env(make, n_envs), history=3, **settings, **options)
    return own, build(make_vec_env(lambda: WithPast(make(), 3), n_envs), **settings, **options)


@pytest.mark.parametrize(
    ("task", "n_envs", "backend"),
    [*((task, n, "compiled") for task in TASKS for n in (1, 2)), ("labels", 2, "torch"), ("held", 1, "torch")],
)
def test_it_learns_and_predicts_as_if_the_observations_held_the_past(task, n_envs, backend):
    models = [model.learn(40, log_interval=None) for model in twins(task, n_envs, backend=backend)]
    assert np.allclose(*map(weights, models), rtol=1e-9, atol=1e-12)
    assert np.abs(weights(models[0]) - weights(twins(task)[0])).max() > 1e-3
    for model in models:
        model.policy.actor.layers[-1].weight.data *= 20
    assert evaluate_average_reward(models[0], models[0].env, 60, seed=1).mean == pytest.approx(
        evaluate_average_reward(models[1], models[1].env, 60, seed=1).mean
    )


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (partial(plant, "box", **ENDINGS["either"]), {"action_repeat": 2}),
        (lambda: make_vec_env(partial(plant, "multi", masked=True, **ENDINGS["either"]), 2), {}),
        (partial(plant, space=spaces.Dict(level=spaces.Box(-5, 5), weather=spaces.Discrete(3)), limit=9), {}),
    ],
)
def test_the_compiled_loop_gives_the_python_loops_run(env, options):
    both(env, 100, history=2, **options)


@pytest.mark.parametrize("task", ["labels", "held", "per episode"])
def test_a_loop_of_ones_own_gives_that_run_too_even_if_it_is_saved_after_every_call(task):
    make, settings = TASKS[task]
    own, plain = (drive(build(make(), history=2, **settings), make(), 10, between) for between in (reload, lambda m: m))
    oracle = drive(build(WithPast(make(), 2), **settings), WithPast(make(), 2), 10)
    assert same_state(state(own), state(plain))
    assert np.allclose(weights(own), weights(oracle), rtol=1e-9, atol=1e-12)


def test_learn_goes_on_from_a_file_in_the_middle_of_an_episode():
    whole, half = (build(plant(limit=50), history=4).learn(n) for n in (60, 30))
    resumed = reload(half, env=half.env, force_reset=False).learn(30, reset_num_timesteps=False)
    assert same_state(state(whole), state(resumed))


def test_an_override_is_remembered_as_it_was_carried_out():
    make = TASKS["amounts"][0]
    models = []
    for env, history in (make(), 2), (WithPast(make(), 2), 0):
        models.append(model := build(env, history=history))
        observation = env.reset(seed=0)[0]
        for step in range(6):
            action = model.act(observation)
            action = np.float32([1.5, 3]) if step % 2 else action
            observation, reward, *_ = env.step(action)
            model.observe(reward, observation, action=action)
    assert np.allclose(*map(weights, models), rtol=1e-9, atol=1e-12)
    env = WithPast(make(), 2)
    env.reset(seed=0)
    kept = models[0].predict(env.observations[-1])[1]
    kept[0][0] = [1.5, 3]
    window = env.step(np.float32([1.5, 3]))[0]
    assert np.array_equal(models[0].predict(env.observations[-1], kept)[1][1][0], window)


@pytest.mark.parametrize(("make", "hold"), [(partial(plant, "box", **ENDINGS["either"]), 3), (shop, 1)])
def test_scoring_runs_compiled_and_gives_what_predict_gives(make, hold):
    runner, model = EnvRunner(make(), Goal()), build(make(), history=3, action_repeat=hold).learn(500)
    player, scenarios = runner.player(model), Scenarios(5, 3, 40, True)
    assert player.chooser is not None
    compiled, player.chooser = runner.run(player, scenarios).totals, None
    assert runner.run(player, scenarios).totals == pytest.approx(compiled, rel=1e-5)


def best_possible():
    """A policy that cancels all it can leaves the noise of four steps."""
    return -0.01 * sum(0.98 ** (2 * age) for age in range(4))


@pytest.fixture(scope="module")
def trained():
    return STAC("MlpPolicy", pipe(), history=3, seed=0).learn(200_000)


def test_it_learns_to_allow_for_dead_time_which_neither_a_gain_nor_a_model_without_a_history_can(trained):
    others = {f"gain {gain}": lambda seen, gain=gain: -gain * seen for gain in (0.15, 0.2, 0.25)}
    others["none"] = STAC("MlpPolicy", pipe(), seed=0).learn(200_000)
    report = simulate_policies(pipe, {"history": trained, **others}, n_steps=40_000)
    assert trained.active_loop == "compiled"
    assert report["history"].value > 1.1 * best_possible()
    assert max(report[name].value for name in others) < 1.2 * best_possible()


def test_differences_let_it_find_a_speed_that_it_is_not_shown():
    model = STAC("MlpPolicy", pendulum(), history=3, seed=0).learn(300_000)
    assert simulate_policies(pendulum, {"model": model}, n_steps=20_000)["model"].value > -1


def test_sb3s_evaluation_the_callback_and_a_collected_log_keep_the_state(trained):
    returns = evaluate_policy(trained, make_vec_env(pipe, 4, seed=0), 12)[0]
    assert returns / 200 > 1.25 * best_possible()
    callback = AverageRewardEvalCallback(pipe(), n_steps=20_000)
    reload(trained, env=pipe()).learn(1, callback)
    assert callback.history["eval/reward_per_step"][0] > 1.15 * best_possible()
    log = Transitions.collect(pipe(), trained, 50, seed=0)
    assert log.behavior_log_probs is None and len(log) == 50


def test_imitating_a_model_a_rule_with_a_memory_or_its_log(trained, capsys):
    pupil = STAC("MlpPolicy", pipe(), history=3, seed=1).imitate(trained, 2000)
    assert simulate_policies(pipe, {"pupil": pupil}, n_steps=20_000)["pupil"].value > 1.15 * best_possible()
    seen = np.random.default_rng(0).normal(size=(1501, 1)).astype(np.float32)
    flags = np.zeros(1500, bool)
    columns = {"observations": seen[:-1], "next_observations": seen[1:], "terminations": flags, "truncations": flags}
    log = Transitions(**columns, actions=np.roll(seen[:-1], 2, axis=0).clip(-1, 1), rewards=flags * 1.0)
    pupil, kept = STAC("MlpPolicy", pipe(), history=2, seed=0).imitate(log), None
    for reading in 0.6, -0.5, 0.1:
        action, kept = pupil.predict(np.float32([reading]), kept, deterministic=True)
    assert action == pytest.approx([0.6], abs=0.1)
    shuffled = Transitions(**columns | {"next_observations": seen[1:] + 1}, actions=log.actions, rewards=log.rewards)
    with pytest.raises(ValueError, match="shows no history"):
        pupil.imitate(shuffled)


def test_a_loop_that_drops_the_state_is_told(trained):
    model, seen, kept = reload(trained), np.float32([0.3]), None
    for _ in range(5):
        kept = model.predict(seen, kept)[1]
    for _ in range(5):
        model.predict(seen, episode_start=True)
    with pytest.warns(UserWarning, match="Pass the state back") as caught:
        for _ in range(3):
            model.predict(seen)
    assert [warning.message.kind for warning in caught] == ["state"]
    with pytest.raises(ValueError, match="history of 2 environment"):
        model.predict(np.float32([[0], [1]]), kept)


def test_a_policy_saved_alone_keeps_its_history(trained, tmp_path):
    trained.policy.save(tmp_path / "policy")
    policy, kept = MlpPolicy.load(tmp_path / "policy"), trained.predict(np.float32([0.3]), episode_start=True)[1]
    found, expected = (one.predict(np.float32([0.1]), kept, deterministic=True)[0] for one in (policy, trained))
    assert found == expected


def test_whatever_would_treat_it_as_memoryless_refuses(trained):
    log = Transitions.collect(pipe(), None, 100, seed=0)
    for call in (
        lambda: FixedPolicy(trained),
        lambda: evaluate_policies(log, {"model": trained}),
        lambda: reload(trained, env=pipe()).learn(1, GradientNormCallback(eval_env=pipe())),
    ):
        with pytest.raises(ValueError, match="history=3"):
            call()
    with pytest.raises(ValueError, match="has a history"):
        trained.policy.predict_values(torch.zeros(7, 1))
    with pytest.raises(ValueError, match="cannot become 0"):
        reload(trained, history=0)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (None, {"history": -1}, "history is -1"),
        (None, {"history": 1.5}, "history is 1.5"),
        (None, {"history": 10**9}, "the limit is 10,000"),
        (spaces.Box(0, 255, (36, 36, 3), np.uint8), {"history": 1}, "VecFrameStack"),
        (MIXED, {"history": 1, "policy_kwargs": {"features_extractor_class": FlattenExtractor}}, "keys of the Dict"),
    ],
)
def test_what_cannot_have_a_history_is_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        build(Toy(space), **{"policy_kwargs": SMALL | DOUBLE, **options})
