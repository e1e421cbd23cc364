"""`evaluate_policies` against problems whose answers are known exactly."""

import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import PPO

from helpers import ROOT, SKEWED, UNIFORM, Toy, garnet
from sb3_tdac import FixedPolicy, Transitions, evaluate_policies

sys.path.append(str(ROOT))
from scripts.decisions import problems as decision_problems

METRICS = {"discounted": {"gamma": 0.8}, "per step": {"metric": "reward_per_step"}}


def near(truth, value, interval):
    """Within 1.7 half-widths, or 3.3 standard errors."""
    return abs(value - truth) <= 0.85 * (interval[1] - interval[0])


def offers(n_rows=3000, seed=0, effect=1.0, spread=0.0):
    """States are drawn afresh each week. A call earns `effect` from premium customers, and costs it with the others."""
    generator, customer = np.random.default_rng(seed), np.arange(n_rows) // 30
    table = pd.DataFrame({"customer": customer, "week": np.arange(n_rows) % 30, "spend": generator.random(n_rows)})
    for name, labels in {"plan": ["basic", "premium"], "member": ["no", "yes"], "offer": ["call", "none"]}.items():
        table[name] = generator.choice(labels, n_rows)
    noise = generator.normal(size=n_rows) + spread * generator.normal(size=n_rows)[customer]
    return table.assign(margin=10 + effect * (table.offer == "call") * np.where(table.plan == "basic", -1, 1) + noise)


def read(table, observation=("spend", "plan"), **roles):
    return Transitions.from_dataframe(table, observation, "offer", "margin", episode="customer", time="week", **roles)


def premium(table):
    return np.where(table["plan"] == "premium", "call", "none")


def basic(table):
    return np.where(table["plan"] == "basic", "call", "none")


def per_step(log, **policies):
    return evaluate_policies(log, policies, metric="reward_per_step")


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
@pytest.mark.parametrize("make", [decision_problems.garnet, decision_problems.Regulator, decision_problems.lost_sales])
def test_values_and_gains_match_the_exact_ones(make, metric):
    problem = make()
    truth, report = (
        problem.truth(metric.get("gamma")),
        evaluate_policies(problem.log(5000, 1), problem.policies(), **metric),
    )
    for name, found in report.items():
        assert near(truth[name], found.value, found.interval) and not found.warnings
        assert near(truth[name] - truth[None], found.gain, found.gain_interval)
    assert any(found.verdict != "unclear" for found in report.values())


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_the_width_is_near_the_least_possible(metric):
    problem = decision_problems.garnet()
    report = evaluate_policies(problem.log(10_000, 1), problem.policies(), **metric)
    for name, errors in problem.efficient_errors(metric.get("gamma"), 10_000).items():
        ratios = np.ptp([report[name].interval, report[name].gain_interval], axis=1) / (3.92 * np.array(errors))
        assert ratios.min() > 0.7 and ratios.max() < 1.4


def test_a_termination_ends_the_return_and_restarts_the_long_run():
    """An episode pays 1 and then 5 if continued, or 2 and ends at once."""
    generator, rows = np.random.default_rng(0), []
    for episode in range(200):
        long = generator.random() < 0.5
        rows += [(episode, "first", "go", 1, False), (episode, "second", "stop", 5, True)] * long
        rows += [(episode, "first", "stop", 2, True)] * (not long)
    table = pd.DataFrame(rows, columns=["episode", "stage", "choice", "pay", "ended"])
    log = Transitions.from_dataframe(table, "stage", "choice", "pay", episode="episode", terminated="ended")
    policies = {"long": lambda table: np.where(table.stage == "first", "go", "stop"), "short": lambda table: "stop"}
    for arguments, values in [({"gamma": 0.5}, [3.5, 2]), ({"gamma": 1}, [6, 2]), (METRICS["per step"], [3, 2])]:
        report = evaluate_policies(log, policies, baseline="short", **arguments)
        assert [found.value for found in report.values()] == pytest.approx(values, abs=0.01)
        assert report["long"].gain == pytest.approx(values[0] - values[1], abs=0.01)


def test_lasting_differences_between_customers_widen_values_but_cancel_in_gains():
    alike, unlike = (per_step(read(offers(spread=spread)), rule=premium)["rule"] for spread in (0, 3))
    assert np.ptp(unlike.interval) == pytest.approx(3.92 * 3 / 100**0.5, rel=0.3)
    assert np.ptp(alike.interval) < 0.2 * np.ptp(unlike.interval) > 0.4 * np.ptp(unlike.gain_interval)
    assert unlike.verdict == "better" and near(0.5, unlike.gain, unlike.gain_interval)


def test_the_verdict_allows_for_the_number_of_candidates():
    """The effect is set so that the gain is 2.3 of its standard errors, which is clear for one candidate, not ten."""
    null = per_step(read(offers(effect=0)), rule=premium)["rule"]
    log = read(offers(effect=2 * (2.3 / 3.97 * np.ptp(null.gain_interval) - null.gain)))
    alone, among = per_step(log, rule=premium), per_step(log, **{f"rule{i}": premium for i in range(10)})
    assert alone["rule"].verdict == "better"
    assert among["rule0"].verdict == "unclear" and among["rule0"].gain_interval[0] > 0
    assert "More data would help: about" in str(among)


def test_the_report_prints_and_plots(tmp_path):
    report = evaluate_policies(
        read(offers()), {"$premium_^$": premium, "basic": basic, "same": premium}, baseline="same"
    )
    assert [found.verdict for found in report.values()] == ["unclear", "worse", "unclear"]
    assert report["$premium_^$"].gain == 0 and near(-100, report["basic"].gain, report["basic"].gain_interval)
    assert all(word in str(report) for word in ["gamma 0.99", "Gains are over same", "worse", "It is within"])
    axes = report.plot(tmp_path / "gains.png").axes[0]
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$premium_^$", "basic"]
    assert tuple(axes.lines[3].get_xdata()) == report["basic"].gain_interval


def test_a_rule_may_answer_in_any_form():
    forms = {
        "array": premium,
        "series": lambda t: t.plan.map({"premium": "Call", "basic": " none"}),
        "sorted": lambda t: t.sort_values("spend").plan.replace({"premium": "call", "basic": "none"}),
        "list": lambda t: list(premium(t)),
        "chances": lambda t: pd.DataFrame({"none": t.plan != "premium", "call": t.plan == "premium"}),
        "likeliest": FixedPolicy(
            lambda t: {"call": 0.3 + 0.4 * (p := t.plan == "premium"), "none": 0.7 - 0.4 * p}, True
        ),
    }
    report = per_step(read(offers(1500)), **forms, exploring=FixedPolicy(premium, epsilon=0.5))
    assert np.ptp([report[name].value for name in forms]) < 1e-9
    assert near(10.5, report["array"].value, report["array"].interval)
    assert near(10.25, report["exploring"].value, report["exploring"].interval)


def test_a_rule_gets_labels_and_flags_in_the_spelling_that_it_tests_for():
    table = offers(1500).assign(member=lambda t: np.where(t.plan == "premium", "Yes", "No"))
    table["plan"] = table.plan.where(table.index % 5 == 0, " " + table.plan.str.upper())
    rules = {
        "upper": lambda t: np.where(t.plan == "PREMIUM", "call", "none"),
        "text": lambda t: np.where(t.member == "Yes", "call", "none"),
        "truth": lambda t: np.where(t.member, "call", "none"),
        "both": lambda t: np.where(t.member & (t.plan == "premium"), "call", "none"),
    }
    for found in per_step(read(table, ["plan", "member"]), lower=premium, **rules).values():
        assert found.value == pytest.approx(10.5, abs=0.12)


def test_a_rule_may_choose_amounts():
    generator = np.random.default_rng(1)
    table = offers().assign(offer=generator.uniform(0, 1, 3000))
    table["margin"] = -((table.offer - table.spend) ** 2) + 0.1 * generator.normal(size=3000)
    report = per_step(read(table, "spend"), match=lambda t: t.spend, half=lambda t: 0.5, far=lambda t: t.spend + 3)
    assert [report["match"].value, report["half"].value] == pytest.approx([0, -1 / 12], abs=0.015)
    assert report["match"].verdict == "better" and "rare or absent" in report["far"].warnings[0]


def test_amounts_are_supported_only_together_as_the_log_has_them():
    generator, names = np.random.default_rng(0), ["a", "b", "c"]
    table = pd.DataFrame(generator.dirichlet([3, 3, 3], 2000), columns=names)
    log = Transitions.from_dataframe(table.assign(gain=table.a + generator.normal(0, 0.1, 2000)), [], names, "gain")
    rules = {last: lambda t, last=last: {"a": 0.5, "b": 0.25, "c": last} for last in (0.25, 0.35)}
    whole, more = evaluate_policies(log, rules).values()
    assert whole.verdict == "better" and more.verdict == "unclear" and "(0.5, 0.25, 0.35)" in more.warnings[0]


def test_a_wild_amount_does_not_blur_the_others():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"dose": generator.uniform(0, 1, 3000)})
    table["gain"] = np.cos(6 * (table.dose - 0.5)) + generator.normal(0, 0.1, 3000)
    table.loc[7, "dose"] = -9999
    with pytest.warns(match="-9999 at row 7"):
        log = Transitions.from_dataframe(table, [], "dose", "gain")
    assert evaluate_policies(log, {"half": lambda t: 0.5})["half"].value == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_a_constant_dose_is_valued_truly_over_long_and_uneven_stays():
    """One curvature in the dose for all states gave values that were four standard errors too high."""
    ward = decision_problems.Ward()
    policy, truth = {"45": ward.policies()["45"]}, ward.truth(0.99)["45"]
    results = [evaluate_policies(ward.log(30_000, seed), policy)["45"] for seed in range(3)]
    assert np.mean([found.value for found in results]) == pytest.approx(truth, abs=0.07)
    assert all(near(truth, found.value, found.interval) and not found.warnings for found in results)


def test_a_trained_model_is_matched_with_a_tables_actions():
    """It always takes its action 1, which is the number 1 in a table of numbers, or else the second label."""
    model = PPO("MlpPolicy", Toy(gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)), n_steps=64, seed=0).learn(64)
    with torch.no_grad():
        model.policy.action_net.bias[1] = 50
    table = offers(600).assign(offer=np.arange(600) % 3, margin=np.arange(600) % 3)
    labelled = per_step(read(table.assign(offer=table.offer.map(dict(enumerate("bca")))), "spend"), ppo=model)
    assert labelled["ppo"].value == pytest.approx(0, abs=0.01) and "are 'a', 'b', 'c'" in " ".join(
        str(labelled).split()
    )
    numbered = per_step(read(table.assign(offer=np.minimum(table.offer + 1, 2)), "spend"), ppo=model)
    assert numbered["ppo"].value == pytest.approx(0, abs=0.01)
    with pytest.raises(ValueError, match="cannot be matched"):
        per_step(read(offers(600), "spend"), ppo=model)


def test_a_table_of_probabilities_serves_on_a_finite_mdp():
    mdp = garnet(n_features=None).unwrapped.mdp
    found = per_step(Transitions.from_mdp(mdp, UNIFORM, 3000, seed=0), skewed=SKEWED)["skewed"]
    assert near(mdp.average_reward(SKEWED), found.value, found.interval)


def test_an_action_that_the_log_cannot_speak_for_gets_a_warning_and_no_verdict():
    table = offers(6000)
    table.loc[table.spend > 0.9, "offer"] = "none"
    rules = {
        "unlogged": lambda t: np.where(t.spend < 0.02, "gift", premium(t)),
        "hole": premium,
        "careful": lambda t: np.where(t.spend < 0.88, premium(t), "none"),
    }
    unlogged, hole, careful = per_step(read(table), **rules).values()
    assert "'gift', which the log never shows" in unlogged.warnings[0]
    assert "action 'call'" in hole.warnings[0] and "spend is at least 0.9" in hole.warnings[0]
    assert (unlogged.verdict, hole.verdict, careful.verdict, careful.warnings) == ("unclear", "unclear", "better", [])


@pytest.mark.parametrize("hidden", [True, False])
def test_propensities_correct_for_a_hidden_confounder(hidden):
    """Calls cost 1, but went mostly to keen customers, who pay 4 more."""
    generator, table = np.random.default_rng(1), offers()
    keen = generator.random(3000) < 0.5
    called = generator.random(3000) < np.where(keen, 0.9, 0.1)
    table = table.assign(keen=keen, offer=np.where(called, "call", "none"), p=np.where(called == keen, 0.9, 0.1))
    table["margin"] = 10 + 4 * keen - called + generator.normal(size=3000)
    log = read(table, ["spend"] if hidden else ["spend", "keen"], propensity="p")
    found = per_step(log, always=lambda t: "call")["always"]
    assert found.verdict == "worse" and found.value == pytest.approx(11, abs=0.3) and not found.warnings


@pytest.mark.parametrize("shown", [True, False])
def test_a_delayed_effect_gets_a_warning_until_a_column_shows_it(shown):
    """A call earns 1 this week and costs 2 the next, so always calling is worth 9."""
    table = offers()
    table["called"] = table.groupby("customer").offer.shift() == "call"
    table["margin"] = 10 + (table.offer == "call") - 2 * table.called + np.random.default_rng(1).normal(size=3000)
    found = per_step(read(table, ["spend", "called"] if shown else "spend"), always=lambda t: "call")["always"]
    assert found.verdict == ("worse" if shown else "unclear") and near(9, found.value, found.interval)
    assert ["Earlier actions" in warning for warning in found.warnings] == [True] * (not shown)


def test_a_lasting_trait_that_guides_the_actions_is_noticed_without_propensities():
    generator, table = np.random.default_rng(1), offers()
    keen = (generator.random(100) < 0.5)[table.customer]
    called = generator.random(3000) < np.where(keen, 0.8, 0.2)
    table = table.assign(offer=np.where(called, "call", "none"), margin=4 * keen - called + generator.normal(size=3000))
    found = per_step(read(table), always=lambda t: "call")["always"]
    assert found.verdict == "unclear" and "lasting trait" in found.warnings[0]


def with_columns(table, count):
    columns = np.random.default_rng(1).normal(size=(count, len(table)))
    return table.assign(**{f"c{i}": column for i, column in enumerate(columns)}), [f"c{i}" for i in range(count)]


def test_a_log_that_follows_a_score_cannot_speak_for_another_threshold():
    table, names = with_columns(offers(), 4)
    table["offer"] = np.where(table[names].sum(axis=1) > 1, "call", "none")
    rules = {str(k): lambda t, k=k: np.where(t.sum(axis=1) > k, "call", "none") for k in (0.6, 1)}
    lower, same = per_step(read(table, names), **rules).values()
    assert "keeps action 'call' for certain states" in lower.warnings[0] and not same.warnings


def test_what_a_targeted_group_earns_anyway_is_not_credited_to_its_action():
    """Calls cost 0.5, and went mostly to a group that pays 4 more, which two of many columns define."""
    generator, (table, names) = np.random.default_rng(2), with_columns(offers(effect=0), 15)
    group = (table.c3 > 0) & (table.c7 > 0)
    called = generator.random(3000) < np.where(group, 0.85, 0.15)
    table = table.assign(offer=np.where(called, "call", "none"), margin=table.margin + 4 * group - called / 2)
    found = per_step(read(table, names), always=lambda t: "call")["always"]
    assert found.verdict == "worse" and near(-0.5 * (1 - called.mean()), found.gain, found.gain_interval)


def test_a_column_that_only_grows_is_harmless_unless_the_horizon_outlasts_the_log():
    log = read(offers().assign(tenure=lambda t: t.week), ["plan", "tenure"])
    short, long = (evaluate_policies(log, {"rule": premium}, gamma=gamma)["rule"] for gamma in (0.88, 0.99))
    assert short.interval == pytest.approx([10.5 / 0.12] * 2, abs=1.5) and not short.warnings
    assert "tenure would be above 28" in long.warnings[0] and long.value == pytest.approx(1050, rel=0.05)


def test_a_value_that_the_rewards_do_not_allow_gets_a_warning():
    table = offers().assign(offer=np.random.default_rng(1).random(3000), margin=lambda t: t.offer)
    found = per_step(read(table, "spend"), beyond=lambda t: 2.0)["beyond"]
    assert any("outside the range from" in warning for warning in found.warnings)


def test_a_policy_that_earns_the_most_that_there_is_still_gets_a_verdict():
    """A fit overshoots the edge a little, since the rewards level off there, but no value does."""
    table = offers(15_000).assign(offer=np.random.default_rng(1).random(15_000))
    log = read(table.assign(margin=(2 * table.offer).clip(upper=1)), "spend")
    results = per_step(log, **{str(a): lambda t, a=a: a for a in (0.7, 0.8, 0.9, 0.95)}).values()
    assert max(found.value for found in results) <= 1
    assert all(found.verdict == "better" and found.value == pytest.approx(1, abs=0.01) for found in results)


def coin(observations):
    return torch.distributions.Categorical(logits=torch.zeros(len(observations), 2))


def coins_value(gamma, n_envs=20_000):
    envs, generator = gym.make_vec("CartPole-v1", n_envs, "vector_entry_point"), np.random.default_rng(1)
    envs.reset(seed=1)
    fell = np.array([envs.step(generator.integers(2, size=n_envs))[2] for _ in range(150)])
    return np.mean(1 - gamma ** (fell.argmax(axis=0) + 1)) / (1 - gamma)


def test_rows_that_cross_an_automatic_reset_are_warned_of_and_left_out():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    generator, state, steps = np.random.default_rng(0), envs.reset(seed=0)[0], []
    for _ in range(1000):
        following, reward, terminated, truncated, _ = envs.step(action := generator.integers(2, size=4))
        steps.append((state, action, reward, state := following, terminated, truncated))
    names = ["observations", "actions", "rewards", "next_observations", "terminations", "truncations"]
    columns = dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))
    with pytest.warns(UserWarning, match="automatic reset"):
        log = Transitions(**columns)
    report = evaluate_policies(log, {"coin": FixedPolicy(coin)}, gamma=0.95)
    assert near(coins_value(0.95), report["coin"].value, report["coin"].interval)
    assert f"{(log.rewards == 0).sum()} rows that only cross an automatic reset are left out" in str(report)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda t: None, "returned None"),
        (lambda t: ["call"], "returned 1"),
        (lambda t: t.plan.map({"basic": "call"}), "missing .*premium"),
        (lambda t: {"call": 0.5, "none": 0.6}, "sum of 1"),
        (lambda t: np.full((len(t), 2), 0.5), "no labels"),
        (lambda t: t.spend > 0.5, "choose among"),
        (lambda t: t["margin"], "with the columns"),
    ],
)
def test_a_bad_rule_gets_an_error_with_its_name(policy, message):
    with pytest.raises((ValueError, KeyError), match=f"(?s){message}.*'mine'"):
        per_step(read(offers(300)), fine=premium, mine=policy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1.5}, "outside its range"),
        ({"gamma": 1}, "endless"),
        ({"gamma": 0.9, "metric": "reward_per_step"}, "no discount"),
        ({"metric": "mean"}, "unknown"),
        ({"baseline": "today"}, "names no policy"),
        ({"policies": {}}, "empty"),
        ({"policies": [premium]}, "dict"),
        ({"log": offers(30)}, "from_dataframe"),
        ({"log": read(offers(5))}, "too few"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate_policies(**{"log": read(offers(300)), "policies": {"rule": premium}} | arguments)
