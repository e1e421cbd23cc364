import gymnasium as gym
import numpy as np
import pytest

import tdac_envs  # noqa: F401


def swing_up(observation, rng):
    """Pumps the pendulum to its top speed, with torques beyond the bounds too."""
    return np.float32([np.sign(observation[2]) * rng.uniform(-1, 4)])


def balance(observation, rng):
    """Lasts to the time limit in some episodes, and falls or leaves the track in others."""
    return int(observation @ [0, 0.05, 1, 0.3] + rng.normal(0, 0.2) > 0)


@pytest.mark.parametrize(
    ("name", "policy", "endings"),
    [("Pendulum", swing_up, {(False, True)}), ("CartPole", balance, {(False, True), (True, False)})],
)
def test_one_seed_gives_gymnasiums_trajectory(name, policy, endings):
    ours, theirs, rng, seen = gym.make(f"tdac/{name}-v0"), gym.make(f"{name}-v1"), np.random.default_rng(0), set()
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.spec.reward_threshold == theirs.spec.reward_threshold
    assert ours.unwrapped._obstacle() is None
    for seed in (3, *[None] * 19):
        observation, result = ours.reset(seed=seed)[0], [False] * 4
        assert (observation == theirs.reset(seed=seed)[0]).all()
        while not any(result[2:4]):
            action = policy(observation, rng)
            result, expected = ours.step(action), theirs.step(action)
            observation = result[0]
            assert observation.dtype == np.float32 and np.allclose(observation, expected[0], 0, 1e-6)
            assert abs(result[1] - expected[1]) < 1e-8 and result[2:] == expected[2:]
        seen.add(result[2:4])
    assert seen >= endings
