"""`evaluate_policies` on logs like real ones: detailed candidates, rare labels, wild cells, clusters, few rows."""

import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from gymnasium import spaces

from helpers import ROOT
from sb3_tdac import STAC, FixedPolicy, Transitions, evaluate_policies

sys.path.append(str(ROOT))
from scripts.decisions import problems as decision_problems

ARMS = {"all": lambda rows: 1, "none": lambda rows: 0}


def trial(n_rows, effect=0.3, seed=0):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame({"x": generator.normal(size=n_rows), "arm": generator.integers(2, size=n_rows), "p": 0.5})
    return table.assign(y=effect * table.arm + generator.normal(size=n_rows))


def one_off(table, observation="x", **roles):
    return Transitions.from_dataframe(table, observation, "arm", "y", terminated=True, **roles)


def effect(log, **options):
    return evaluate_policies(log, ARMS, baseline="none", **options)["all"]


def t_test(table):
    arms = [table.y[table.arm == arm] for arm in (1, 0)]
    return np.array(scipy.stats.ttest_ind(*arms, equal_var=False).confidence_interval())


def kinds(result):
    return [warning.kind for warning in result.warnings]


@pytest.mark.parametrize("roles", [{}, {"propensity": "p"}], ids=["fitted", "logged"])
@pytest.mark.parametrize("steps", [1, 10])
def test_a_look_up_table_that_no_feature_can_follow_gets_its_own_value(roles, steps):
    generator, table = np.random.default_rng(1), trial(6000, effect=0)
    best = generator.integers(2, size=1000)
    table["x"] = generator.integers(1000, size=6000)
    table = table.assign(y=table.y / 2 + 0.4 * (table.arm == best[table.x]), who=table.index // steps)
    table["done"] = table.index % steps == steps - 1
    log = Transitions.from_dataframe(table, "x", "arm", "y", episode="who", terminated="done", **roles)
    found = evaluate_policies(log, {"table": lambda rows: best[rows.x]}, gamma=1)["table"]
    assert found.gain / steps == pytest.approx(0.2, abs=0.04) and found.verdict == "better"


def test_a_look_up_table_of_amounts_gets_its_own_value():
    generator, table = np.random.default_rng(1), trial(4000)
    best = generator.uniform(-1, 1, 500)
    table = table.assign(x=generator.integers(500, size=4000), arm=generator.uniform(-2, 2, 4000))
    log = one_off(table.assign(y=table.y / 10 - (table.arm - best[table.x]) ** 2))
    assert evaluate_policies(log, {"table": lambda rows: best[rows.x]})["table"].value == pytest.approx(0.015, abs=0.02)


def test_random_amounts_are_weighted_by_their_densities():
    """The reward is a comb, whose teeth a kernel would blur."""
    actions, ended = np.random.default_rng(0).uniform(-1, 1, (4000, 1)), np.ones(4000, bool)
    log = Transitions(
        **dict.fromkeys(["observations", "next_observations"], np.zeros(4000)),
        **{"actions": actions, "rewards": np.cos(20 * actions), "behavior_log_probs": np.log(ended / 2)},
        **{"terminations": ended, "truncations": ~ended, "action_space": spaces.Box(-1, 1)},
    )
    report = evaluate_policies(log, {"narrow": FixedPolicy(lambda x: torch.distributions.Normal(0 * x, 0.05))})
    assert report["narrow"].value == pytest.approx(np.exp(-0.5), abs=0.05)


def test_fitted_propensities_correct_for_a_group_that_the_logger_favoured():
    problem = decision_problems.Shops(targeted=True)
    log, truth = problem.log(8000, 0), problem.truth(0)
    log.behavior_log_probs = None
    for name, found in evaluate_policies(log, problem.policies()).items():
        assert found.gain == pytest.approx(truth[name] - truth[None], abs=0.03) and not found.warnings


def test_a_small_trial_with_skewed_columns_agrees_with_a_t_test_at_any_seed():
    generator = np.random.default_rng(2)
    incomes = {f"income{i}": (generator.random(450) < 0.3) * generator.lognormal(8, 1, 450) for i in range(6)}
    log, plain = one_off(table := trial(450).assign(**incomes), ["x", *incomes]), t_test(table)
    for seed in range(4):
        assert effect(log, seed=seed).gain_interval == pytest.approx(plain, abs=0.1 * np.ptp(plain))


def test_an_a_b_test_needs_no_columns():
    found = effect(Transitions.from_dataframe(table := trial(1000), [], "arm", "y"))
    assert found.gain_interval == pytest.approx(t_test(table), abs=0.005) and found.verdict == "better"


def test_columns_that_predict_the_reward_narrow_the_interval():
    table = trial(1000).assign(y=lambda t: t.y + 3 * t.x)
    assert np.ptp(effect(one_off(table)).gain_interval) == pytest.approx(3.92 * 2 / 1000**0.5, rel=0.15)


def test_a_random_candidate_gains_from_an_effect_that_depends_on_a_column():
    log = one_off(trial(2000).assign(y=lambda t: t.y + 5 * t.x * (2 * t.arm - 1)), propensity="p")
    found = evaluate_policies(log, {"coin": lambda rows: {0: 0.5, 1: 0.5}})["coin"]
    assert np.ptp(found.interval) == pytest.approx(3.92 / 2000**0.5, rel=0.2)


@pytest.mark.parametrize("spoil", ["rare label", "wild cell"])
def test_one_odd_row_does_no_harm(spoil):
    table = trial(3000).assign(y=lambda t: t.y + 3 * t.x, who=lambda t: t.index // 10)
    table["plan"] = np.where(table.who % 2, "basic", "premium")
    odd = table.copy()
    if spoil == "rare label":
        odd.loc[odd.who == 0, "plan"] = "legacy"
    else:
        odd.loc[55, "x"] = 1e6
    plain, found = (
        effect(Transitions.from_dataframe(one, ["x", "plan"], "arm", "y", episode="who"), gamma=0.9)
        for one in (table, odd)
    )
    assert found.gain_interval == pytest.approx(plain.gain_interval, abs=0.1 * np.ptp(plain.gain_interval))
    assert found.verdict == "better"


def test_an_arm_with_no_clicks_has_a_rate_of_zero_but_is_not_known_exactly():
    found = effect(one_off(trial(2000).assign(y=lambda t: 1.0 * ((t.arm == 0) & (t.index % 50 == 0)))))
    assert found.interval[0] == 0 and found.value < 5e-4 and 2 / 1000 < found.interval[1] < 5 / 1000


@pytest.mark.parametrize("n_shops", [6, 40])
def test_a_trial_of_whole_clusters_is_as_wide_as_a_t_test_of_their_means(n_shops):
    generator, table = np.random.default_rng(3), trial(2400).assign(shop=lambda t: t.index % n_shops)
    own = generator.normal(size=(2, n_shops))
    table = table.assign(arm=table.shop % 2, x=own[0, table.shop], y=table.y + own[1, table.shop])
    found, plain = effect(one_off(table, cluster="shop")), np.ptp(t_test(table.groupby("shop").mean()))
    assert 0.8 < np.ptp(found.gain_interval) / plain < (2.5 if n_shops == 6 else 1.5) and not found.warnings


def test_a_result_does_not_depend_on_the_other_candidates():
    table = trial(1500).assign(who=lambda t: t.index // 10)
    log, rule = Transitions.from_dataframe(table, "x", "arm", "y", episode="who"), lambda rows: 1 * (rows.x > 0)
    others = {"unlogged": lambda rows: 7, "coin": lambda rows: {0: 0.5, 1: 0.5}}
    alone, among = (evaluate_policies(log, more | {"rule": rule}, gamma=0.9)["rule"] for more in ({}, others))
    assert (alone.value, alone.interval, alone.gain_interval) == (among.value, among.interval, among.gain_interval)


def test_false_propensities_get_a_warning():
    table = trial(4000).assign(arm=lambda t: 1 * (t.x + np.random.default_rng(1).normal(size=4000) > 0))
    found = effect(one_off(table.assign(y=table.y + table.x), propensity="p"))
    assert set(kinds(found)) == {"propensities"} and "plain weighting" in found.warnings[0]
    assert "average 1.7" in effect(one_off(trial(4000).assign(p=0.3), propensity="p")).warnings[0]


@pytest.mark.parametrize("world", ["smooth", "labels", "rough"])
def test_listed_numbers_are_amounts_only_to_a_graded_policy_and_while_the_ratios_agree(world):
    generator, table = np.random.default_rng(1), trial(6000, effect=0)
    table = table.assign(x=generator.integers(10, size=6000), arm=generator.integers(10, size=6000), p=0.1)
    table["y"] += (table.arm == table.x) if world == "rough" else 1 - ((table.arm - table.x) / 5) ** 2
    log = one_off(table, propensity="p", action_type="label" if world == "labels" else None)
    report = evaluate_policies(log, {"match": lambda rows: rows.x})
    assert report["match"].value == pytest.approx(1, abs=0.12)
    assert ("taken for an amount" in str(report)) == (report["match"].effective_rows > 900) == (world == "smooth")


def test_a_world_without_noise_gets_a_second_and_much_closer_fit():
    problem = decision_problems.Balance()
    found = evaluate_policies(problem.log(10_000, 0), problem.policies(), gamma=0.95)["steady"]
    assert found.value == pytest.approx(20, abs=0.1) and not found.warnings


class Sale(gym.Env):
    """Selling pays 1. Where the observation is below 0 it is forbidden, and is fined if done anyway."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        reward = float(action) * (1.0 if self.seen[0] >= 0 else -3.0)
        return self.reset()[0], reward, False, False, {}


class MaskedSale(Sale):
    def action_masks(self):
        return np.array([True, self.seen[0] >= 0])


def test_a_model_keeps_to_a_logs_masks_and_is_warned_of_if_the_log_has_none(tmp_path):
    STAC("MlpPolicy", MaskedSale(), seed=0).learn(3000).save(tmp_path / "model")
    policies = {"stac": FixedPolicy(STAC.load(tmp_path / "model"), deterministic=True)}
    masked, free = (
        evaluate_policies(Transitions.collect(env, None, 2000, seed=0), policies, metric="reward_per_step")["stac"]
        for env in (gym.wrappers.TimeLimit(MaskedSale(), 10), Sale())
    )
    assert masked.value == pytest.approx(0.5, abs=0.04) and masked.verdict == "better"
    assert kinds(free) == ["masks"] and free.verdict == "unclear"


def test_a_rule_that_knows_the_masks_is_not_held_to_one_that_was_only_lent():
    """Episodes of two steps lose every fourth mask, and near 0 the nearest logged state may have another."""
    log = Transitions.collect(gym.wrappers.TimeLimit(MaskedSale(), 2), None, 600, seed=0)
    log.next_observations[log.truncations] *= 1e-4
    found = evaluate_policies(log, {"rule": lambda x: int(x[0] >= 0)}, gamma=0)["rule"]
    assert found.value == pytest.approx(0.5, abs=0.08)


def test_a_rule_keeps_to_a_tables_masks():
    table = trial(2000).assign(phone=lambda t: t.index % 2 == 0, arm=lambda t: t.arm * t.phone)
    log = one_off(table.assign(y=table.y / 100 + table.arm), action_masks={1: "phone"})
    policies = {"coin": lambda rows: {0: 0.5, 1: 0.5}, "keen": FixedPolicy(lambda rows: {0: 0.4, 1: 0.6}, True, 0.2)}
    report = evaluate_policies(log, policies)
    assert [found.value for found in report.values()] == pytest.approx([0.25, 0.45], abs=0.01)
    with pytest.raises(ValueError, match="forbids"):
        evaluate_policies(log, ARMS)
