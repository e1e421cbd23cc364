"""The TDC family's compiled loop gives the Python loop's run."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import SKEWED, UNIFORM, Each, garnet, random_mdp, random_policy, same_state, state, weights
from sb3_tdac import GTD2, TD, TDC, TDRC, ByUpdate, DivergenceError, FixedPolicy
from sb3_tdac.callbacks import GradientNormCallback
from tdac_envs import CompiledEnv, FiniteMDP, FiniteMDPEnv

MDP = random_mdp(0, n_states=6, n_actions=3)
TARGET, BEHAVIOR = random_policy(1, MDP), random_policy(2, MDP)


def episodic():
    return gym.wrappers.TimeLimit(FiniteMDPEnv(MDP), 4)


def _reset(state, params, rng):
    state[0] = 1


def _step(state, action, params, rng):
    state[0] = 1 + (state[0] + action[0] + (rng.random() < 0.5)) % 3
    return state[0] + 0.1 * action[0], False


def _mask(state, params, out):
    for action in range(3):
        out[action] = action != state[0] - 1


def ring():
    """States 1 to 3 and actions -1 to 1. Each state forbids one action."""
    return CompiledEnv(_reset, _step, spaces.Discrete(3, start=1), spaces.Discrete(3, start=-1), action_mask=_mask)


def both(make_env, rule=TDC, n_envs=1, n_steps=240, **options):
    """Any wrapper of the user's keeps a run in the Python loop."""
    models = []
    for wrapper in (None, gym.Wrapper):
        env = make_vec_env(make_env, n_envs, wrapper_class=wrapper)
        model = rule("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **options)
        models.append(model.learn(n_steps, log_interval=50))
    fast, slow = models
    assert (fast.active_loop, slow.active_loop) == ("compiled", "python")
    assert same_state(state(fast), state(slow)) and fast.num_timesteps == slow.num_timesteps
    assert [(one["r"], one["l"]) for one in fast.ep_info_buffer] == [
        (one["r"], one["l"]) for one in slow.ep_info_buffer
    ]
    return fast, slow


@pytest.mark.parametrize("rule", [TD, TDC, GTD2, TDRC])
@pytest.mark.parametrize(("n_envs", "action_values"), [(1, False), (3, True)])
def test_every_rule_across_terminations_and_time_limits(rule, n_envs, action_values):
    both(episodic, rule, n_envs, action_values=action_values, target_policy=TARGET, behavior_policy=BEHAVIOR)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_policy": TARGET},
        {"target_policy": TARGET, "behavior_policy": FixedPolicy(BEHAVIOR, deterministic=True, epsilon=0.3)},
        {"behavior_policy": FixedPolicy(BEHAVIOR, epsilon=0.3), "learning_rate": lambda left: 0.01 * left},
        {"target_policy": TARGET, "behavior_policy": BEHAVIOR, "trace_decay": 0.7},
        {"target_policy": TARGET, "behavior_policy": BEHAVIOR, "per": "step"},
        {"learning_rate": ByUpdate(lambda n: 0.1 / (n + 1))},
    ],
)
def test_policies_and_schedules(options):
    both(episodic, n_envs=2, **options)


@pytest.mark.parametrize("name", ["tdac/Baird-v0", "tdac/RandomWalk-v0", "tdac/AccessControl-v0"])
def test_our_own_environments(name):
    both(lambda: gym.make(name), behavior_policy=random_policy(0, gym.make(name).unwrapped.mdp))


@pytest.mark.parametrize("greedy", [False, True])
def test_masks_and_spaces_that_do_not_start_at_0(greedy):
    behavior = FixedPolicy(BEHAVIOR[:3], deterministic=greedy, epsilon=0.2)
    both(ring, n_envs=2, target_policy=TARGET[:3], behavior_policy=behavior)


def test_a_table_that_a_mask_leaves_no_action_gets_the_python_loops_message():
    model = TDC("LinearPolicy", ring(), behavior_policy=np.eye(3))
    with pytest.raises(ValueError, match=r"only actions that the mask \[0 1 1\] forbids"):
        model.learn(5)
    assert model.active_loop == "compiled"


def test_both_keep_the_same_rows_for_an_interval():
    fast, slow = both(episodic, TDRC, 2, gamma=0.5, target_policy=TARGET, behavior_policy=BEHAVIOR)
    assert fast.estimate(MDP.features[:1]) == slow.estimate(MDP.features[:1])


def test_the_loops_can_take_turns_and_a_run_resumes_exactly(tmp_path):
    def build():
        return TDC("LinearPolicy", episodic(), 0.01, target_policy=TARGET, behavior_policy=BEHAVIOR, seed=0)

    model = build().learn(33).learn(33, Each(lambda _: True), reset_num_timesteps=False)
    assert model.active_loop == "python"
    model.save(tmp_path / "model")
    resumed = TDC.load(tmp_path / "model", model.env, force_reset=False).learn(34, reset_num_timesteps=False)
    assert resumed.active_loop == "compiled" and (weights(resumed) == weights(build().learn(100))).all()


def test_periodic_callbacks_keep_the_compiled_loop():
    fast, slow = GradientNormCallback(30), GradientNormCallback(30)
    assert TDC("LinearPolicy", garnet(), seed=0).learn(100, fast).active_loop == "compiled"
    TDC("LinearPolicy", garnet(), seed=0).learn(100, [slow, Each(lambda _: True)])
    assert fast.history == slow.history


def test_divergence_stops_both_at_one_step():
    def message(callback):
        model = TD("LinearPolicy", garnet(), 1e4, seed=0)
        with pytest.raises(DivergenceError) as caught:
            model.learn(500, callback)
        return str(caught.value), weights(model).tolist()

    assert message(None) == message(Each(lambda _: True))


def test_a_state_that_the_table_lacks_is_refused():
    other = FiniteMDP(MDP.transitions, MDP.rewards, MDP.features[:, ::-1], terminal=MDP.terminal)
    envs = iter([FiniteMDPEnv(MDP), FiniteMDPEnv(other)])
    with pytest.raises(ValueError, match="no state's features"):
        TDC("LinearPolicy", make_vec_env(lambda: next(envs), 2), behavior_policy=BEHAVIOR).learn(10)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (garnet, {"target_policy": FixedPolicy(lambda _: torch.distributions.Categorical(torch.ones(2)))}),
        (garnet, {"target_policy": SKEWED, "behavior_policy": UNIFORM, "backend": "torch"}),
        (lambda: VecNormalize(make_vec_env(garnet)), {"target_policy": SKEWED}),
        (lambda: "tdac/LQR-v0", {}),
    ],
)
def test_all_else_runs_in_the_python_loop(env, options):
    assert TDC("LinearPolicy", env(), **options).learn(3).active_loop == "python"
