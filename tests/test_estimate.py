import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal

from helpers import SKEWED, UNIFORM, Toy, garnet
from sb3_tdac import TD, TDRC, FixedPolicy, Transitions

MDP = garnet(n_features=None).unwrapped.mdp


def estimate(behavior, n_rows, seed=0, updates=30_000, **options):
    model = TDRC("LinearPolicy", None, gamma=0.8, target_policy=SKEWED, seed=seed, **options)
    return model.learn_from(Transitions.from_mdp(MDP, behavior, n_rows, seed=seed), updates).estimate(MDP.features[0])


@pytest.mark.parametrize("action_values", [False, True])
def test_the_interval_covers_the_truth_and_is_not_idly_wide(action_values):
    found, truth = (
        [estimate(UNIFORM, 2000, seed, action_values=action_values) for seed in range(40)],
        MDP.values(SKEWED, 0.8)[0],
    )
    assert sum(e.interval[0] <= truth <= e.interval[1] for e in found) >= 34
    assert np.mean([e.interval[1] - e.interval[0] for e in found]) < 2 * 3.92 * np.std([e.value for e in found])
    assert not any(e.warnings for e in found)


def test_the_interval_follows_a_target_that_no_feature_can_tell_from_a_coin():
    """Each of 700 shops has its own best action, which pays 0.2 more. The network only learns the mean."""
    generator = np.random.default_rng(0)
    traits, best = generator.normal(size=(700, 8)).astype(np.float32), generator.integers(2, size=700)
    shops, actions, ended = generator.integers(700, size=6000), generator.integers(2, size=6000), np.ones(6000, bool)
    rewards = 0.2 * (actions == best[shops]) + 0.5 * generator.normal(size=6000)
    seen = {"observations": traits[shops], "next_observations": traits[shops]}
    log = Transitions(**seen, actions=actions, rewards=rewards, terminations=ended, truncations=~ended)
    table = FixedPolicy(lambda x: best[torch.cdist(x, torch.as_tensor(traits)).argmin(1).numpy()])
    found = TDRC("LinearPolicy", None, action_values=True, target_policy=table, seed=0).learn_from(log).estimate(traits)
    assert 0.2 < found.interval[1] < 0.25 and [warning.kind for warning in found.warnings] == ["not_converged"]


def test_it_warns_of_absent_actions_few_rows_and_no_convergence():
    assert "rare or absent" in estimate(np.tile([1, 0], (5, 1)), 2000, action_values=True).warnings[0]
    with pytest.warns(UserWarning, match="ratios have mean"):
        assert estimate(np.tile([1, 0], (5, 1)), 2000).warnings[0].kind == "unsupported"
    assert any("effective sample size" in warning for warning in estimate(UNIFORM, 60).warnings)
    early = estimate(UNIFORM, 2000, updates=10)
    assert "not converged" in early.warnings[-1] and early.interval[1] > MDP.values(SKEWED, 0.8)[0]
    assert TD("LinearPolicy", garnet()).estimate([0.5]).interval == (-np.inf, np.inf)


def test_continuous_action_values_average_over_the_target_and_notice_unlogged_actions():
    def gaussian(mean):
        return FixedPolicy(lambda observations: Normal(torch.full((len(observations), 1), mean), 0.1))

    env = Toy(action_space=spaces.Box(-2, 2, (1,), np.float32))
    log = Transitions.collect(env, gaussian(0.5), 2000, seed=0)
    near, far = (
        TDRC("MlpPolicy", None, gamma=0.5, action_values=True, target_policy=gaussian(m), seed=0) for m in (0.55, -1.5)
    )
    found = near.learn_from(log, 20_000).estimate(log.observations[:50])
    assert found.value == pytest.approx(1.1, rel=0.03) and not found.warnings
    assert near.predict_values(np.zeros(2), np.array([0.4])) == pytest.approx(0.95, abs=0.05)
    assert "rare or absent" in far.learn_from(log).estimate(log.observations[:50]).warnings[0]
    assert "start observations lie outside" in near.estimate(np.array([9, 9])).warnings[0]
    with pytest.raises(ValueError, match="NaN"):
        near.estimate(np.array([np.nan, 0]))
