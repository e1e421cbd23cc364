"""Every form of policy in every call that takes one."""

import functools
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import Categorical

from helpers import Toy
from sb3_tdac import (
    STAC,
    TDAC,
    FixedPolicy,
    Transitions,
    evaluate_average_reward,
    evaluate_policies,
    find_policy,
    simulate_policies,
)
from sb3_tdac.comparison.task import make_task
from sb3_tdac.policies.policy import BoundPolicy

pytestmark = pytest.mark.filterwarnings("ignore::sb3_tdac.RunWarning")


class Clock(gym.Env):
    """Three steps, each of which pays 1 for naming the hour. The last action is always forbidden."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 0
        return self.hour, {}

    def step(self, action):
        reward, self.hour = float(action == self.hour), self.hour + 1
        return self.hour, reward, False, self.hour == 3, {}

    def action_masks(self):
        return np.array([True, True, True, False])


class Counter:
    """It is right only if it starts each episode from 0."""

    def __init__(self):
        self.count = 0

    def __call__(self, seen):
        self.count += 1
        return min(self.count - 1, 2)


class Resetting(Counter):
    def reset(self):
        self.count = 0

    def choose(self, seen):
        return self(seen)


class Threshold:
    def __call__(self, seen):
        return min(seen, 2)


MEMORYLESS = {
    "rule": lambda: lambda seen: min(seen, 2),
    "masks": lambda: lambda seen, action_masks: min(seen, action_masks.sum() - 1),
    "object": Threshold,
    "partial": lambda: functools.partial(min, 2),
    "table": lambda: np.eye(4)[[0, 1, 2, 2]],
    "FixedPolicy": lambda: FixedPolicy(lambda hours: hours.clamp(max=2)),
}
STEPPING = {
    "env": lambda: lambda seen, env: env.unwrapped.hour,
    "reset": Resetting,
    "method": lambda: Resetting().choose,
    "copied": Counter,
}


def imitated(policy):
    model = STAC("MlpPolicy", Clock(), seed=0, policy_kwargs={"net_arch": []}).imitate(policy, 150)
    return np.mean(model.predict(np.arange(3), deterministic=True)[0] == np.arange(3))


def compared(policy):
    task = make_task(Clock, "return", 4, 10)
    return task.score(policy, task.evaluation_env(), 0).value / 3


CALLS = {
    "simulate_policies": lambda policy: simulate_policies(Clock, {"a": policy, "b": policy}, n_steps=60)["b"].value,
    "evaluate_average_reward": lambda policy: evaluate_average_reward(policy, make_vec_env(Clock, 2), 60).mean,
    "collect": lambda policy: Transitions.collect(make_vec_env(Clock, 2), policy, 60).rewards.mean(),
    "compare": compared,
    "imitate": imitated,
}


def from_a_log(policy):
    log = Transitions.collect(Clock(), None, 600, seed=0)
    return evaluate_policies(log, {"it": policy}, metric="reward_per_step")["it"].value


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("form", MEMORYLESS | STEPPING)
def test_every_form_acts_rightly_wherever_an_environment_is_stepped(form, call):
    assert CALLS[call]((MEMORYLESS | STEPPING)[form]()) == 1


@pytest.mark.parametrize("form", ["env", "copied", "table"])
def test_a_search_takes_any_form_for_its_baseline(form):
    found = find_policy(Clock, baseline=(MEMORYLESS | STEPPING)[form](), n_steps=3000, workers=1)
    assert found.report["baseline"].value == 1
    assert found.plot().axes


@pytest.mark.parametrize("form", MEMORYLESS)
def test_a_log_serves_every_form_without_a_memory(form):
    assert from_a_log(MEMORYLESS[form]()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("form", "why"),
    [("env", "asks for env"), ("reset", "has a memory"), ("method", "has a memory"), ("copied", "memory")],
)
def test_a_log_says_why_it_cannot_serve_the_others(form, why):
    with pytest.raises(ValueError, match=why):
        from_a_log(STEPPING[form]())


@pytest.mark.parametrize("call", [*CALLS.values(), from_a_log], ids=[*CALLS, "evaluate_policies"])
@pytest.mark.parametrize(
    "function",
    [
        lambda hours: hours.clamp(max=2),
        lambda hours: np.zeros(len(hours)),
        lambda _: Categorical(logits=torch.zeros(4)),
    ],
)
def test_a_bare_function_of_a_batch_is_told_of_fixed_policy(function, call):
    with pytest.raises(ValueError, match=r"Pass FixedPolicy\(function\)"):
        call(function)


def test_a_controller_is_left_as_it_was_and_its_copies_draw_afresh():
    class Gambler(Counter):
        def __init__(self):
            self.count, self.rng = 0, np.random.default_rng(0)

        def __call__(self, seen):
            self.count += 1
            return self.rng.integers(3)

    gambler = Gambler()
    log = Transitions.collect(Clock(), gambler, 300)
    assert gambler.count == 0 and len(np.unique(log.actions.reshape(-1, 3), axis=0)) > 20
    assert log.behavior_log_probs is None


def test_a_controller_that_cannot_be_copied_needs_a_reset():
    plain, resetting = Counter(), Resetting()
    plain.lock = resetting.lock = threading.Lock()
    assert evaluate_average_reward(resetting, Clock(), 30).mean == 1
    with pytest.raises(TypeError, match=r"Give it a reset\(\) method"):
        evaluate_average_reward(plain, Clock(), 30)


def test_a_controller_that_holds_the_environment_and_a_default_named_env_keep_their_own():
    env = Clock()
    holder = functools.partial(lambda held, seen: held.hour, env)
    assert evaluate_average_reward(holder, env, 30).mean == 1
    assert evaluate_average_reward(lambda seen, env=(0, 1, 2): env[seen], Clock(), 30).mean == 1


def test_a_model_that_takes_no_masks_chooses_among_the_allowed_actions():
    model = DQN("MlpPolicy", Clock(), buffer_size=1, policy_kwargs={"net_arch": []})
    layer = model.q_net.q_net[0]
    layer.weight.data[:], layer.bias.data[:] = 0, layer.bias.new([0, 1, 0, 9])
    assert simulate_policies(Clock, {"it": model}, n_steps=30)["it"].value == pytest.approx(1 / 3)


def test_a_model_and_its_frozen_copy_see_alike_with_or_without_the_wrapper():
    wrapped = VecNormalize(make_vec_env("Pendulum-v1"))
    model = STAC("MlpPolicy", wrapped, seed=0, gamma=0.99).learn(300)
    means = [
        evaluate_average_reward(policy, env, 50, seed=1).mean
        for policy in (model, FixedPolicy(model, deterministic=True))
        for env in (wrapped, "Pendulum-v1")
    ]
    assert means == pytest.approx([means[0]] * 4, rel=1e-4)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 50, (2,)), spaces.Box(0, 60, (1,), np.int64), spaces.Discrete(3)], ids=str
)
@pytest.mark.parametrize("algo", [STAC, TDAC])
def test_our_learners_are_policies_like_any_other(algo, space):
    model = algo("MlpPolicy", Toy(action_space=space, ends=5, terminates=True), seed=0).learn(20)
    point = np.zeros((4000, 2), np.float32)
    bound = BoundPolicy(model, model.observation_space, space, None)
    drawn, own = bound.act(point, np.random.default_rng(0)), model.predict(point)[0]
    assert stats.wasserstein_distance(drawn.ravel(), own.ravel()) < 0.08 * own.std()
    if space.dtype == np.int64:
        actions, counts = np.unique(own.reshape(-1, 1), axis=0, return_counts=True)
        assert np.exp(bound(point[: len(counts)]).log_prob(actions)) == pytest.approx(counts / 4000, abs=0.03)
    report = simulate_policies(lambda: Toy(action_space=space, ends=5, terminates=True), {"it": model}, n_steps=50)
    assert str(report).startswith("Reward per episode")
