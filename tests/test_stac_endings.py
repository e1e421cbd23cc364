"""What the idle steps after a termination pay, and the policies that follow from it."""

import numpy as np
import pytest
from gymnasium import spaces

import oracles
from helpers import Toy, same_state, state
from sb3_tdac import STAC
from tdac_envs import CompiledEnv
from test_stac_update import critic_value, literal, split


@pytest.mark.parametrize("gamma", [1.0, 0.9])
@pytest.mark.parametrize("source", ["reward", "td_error"])
def test_idle_steps_that_pay_a_number_by_hand(gamma, source, backend):
    env = Toy(reward=lambda step, _: float(step), ends=1, terminates=True)
    model = literal(env, backend, gamma=gamma, reset_delay=3, idle_reward=-0.7, average_reward_from=source)
    critic, eta = split(model)[1], 0.0
    model.learn(2)
    for step in range(2):
        here, there = (critic_value(env.seen[index]) for index in (2 * step, 2 * step + 2))
        rewards = np.array([step + 1, -0.7, -0.7, -0.7])
        delta = (rewards - eta) @ gamma ** np.arange(4) + gamma**4 * there(critic) - here(critic)
        critic = critic + 0.2 * delta * oracles.jacobian(here, critic)
        eta += 0.05 * ((rewards - eta).sum() if source == "reward" else delta)
    assert split(model)[1] == pytest.approx(critic)
    assert model.average_reward == pytest.approx(eta)


@pytest.mark.parametrize(
    ("ordinary", "last", "same_as"),
    [
        (1, 1, {"idle_reward": 0}),
        (-1, 0, {"idle_reward": 0}),
        (1, -2, {"idle_reward": 0}),
        (-1, -9, {"reset_delay": 0}),
        (1, 9, {"reset_delay": 0}),
    ],
    ids=["a fall", "a goal among costs", "a fine among gains", "a fine among costs", "a prize among gains"],
)
def test_auto_pays_nothing_unless_that_would_undo_a_fine_or_a_prize(ordinary, last, same_as, backend):
    def run(**options):
        env = Toy(reward=lambda step, _: ordinary if step % 10 else last, ends=10, terminates=True)
        return state(literal(env, backend, average_reward_from="reward", **{"reset_delay": 4, **options}).learn(30))

    assert same_state(run(idle_reward="auto"), run(**same_as))
    assert not same_state(run(idle_reward="auto"), run(idle_reward=0.5))


def test_a_time_limit_has_no_idle_steps(backend):
    runs = [literal(Toy(ends=3), backend, reset_delay=delay, idle_reward=-5).learn(10) for delay in (0, 4)]
    assert same_state(*map(state, runs))


def reset(state, params, rng):
    state[0] = rng.random()


def step(state, action, params, rng):
    """Action 1 may end the episode."""
    state[0] = rng.random()
    ends = action[0] == 1 and rng.random() < 0.2
    return params[1] if ends else params[0] + 0.1 * rng.normal(), ends


@pytest.mark.parametrize(
    ("ordinary", "last", "idle_reward", "best"),
    [
        (1, 1, "auto", 0),
        (-1, -1, "auto", 1),
        (-1, -10, "auto", 0),
        (1, 10, "auto", 1),
        (-1, -10, 0, 1),
        (-1, -1, -3, 0),
        (1, 1, 3, 1),
    ],
)
def test_it_seeks_a_goal_and_avoids_a_failure_whatever_the_rewards_sign(ordinary, last, idle_reward, best):
    env = CompiledEnv(reset, step, spaces.Box(0, 1), spaces.Discrete(2), [ordinary, last])
    model = STAC("MlpPolicy", env, 1e-4, reset_delay=100, idle_reward=idle_reward, seed=0).learn(20_000)
    assert np.mean(model.predict(np.linspace(0, 1, 200)[:, None])[0] == best) > 0.8


@pytest.mark.parametrize("value", ["Auto", None, np.nan, np.inf, [0, 1]], ids=str)
def test_anything_else_is_refused(value):
    with pytest.raises(ValueError, match="idle_reward"):
        STAC("MlpPolicy", Toy(), idle_reward=value)
