"""`Transitions.from_dataframe`: a table as people have it gives the clean table's log, or an error that says why."""

import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from helpers import ROOT
from sb3_tdac import Transitions, evaluate_policies
from sb3_tdac.logs.frames import from_frame, to_frame
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.rules import Rule
from sb3_tdac.logs.transitions import provenance_of

CSV = """customer,week,spend,plan,member,offer,margin,churned,p
ann,2024-01-01,10.5,basic,no,none,1.5,no,0.5
ann,2024-01-08,11.0,basic,no,call,-2.0,no,0.25
ann,2024-01-15,12.5,premium,yes,none,3.0,yes,0.5
bob,2024-01-08,20.0,premium,yes,discount,4.0,no,0.25
bob,2024-01-15,21.0,premium,yes,none,5.0,no,0.5
bob,2024-01-22,22.0,basic,no,call,6.0,no,0.25
cat,2024-01-22,30.0,basic,no,none,7.0,yes,0.5
"""
ROLES = {"observation": ["spend", "plan", "member"], "action": "offer", "reward": "margin", "episode": "customer"}
ROLES |= {"time": "week", "terminated": "churned", "propensity": "p"}
FIELDS = "observations actions rewards next_observations terminations truncations behavior_log_probs".split()  # noqa: SIM905


def clean():
    return pd.read_csv(io.StringIO(CSV))


def read(table, **roles):
    return Transitions.from_dataframe(table, **ROLES | roles)


def edited(column, row, value):
    table = clean().astype({column: object})
    table.loc[row, column] = value
    return table


def dated(form):
    return lambda table: table.assign(week=pd.to_datetime(table.week).dt.strftime(form))


def same_rows(log, other):
    return all(np.array_equal(getattr(log, name), getattr(other, name)) for name in FIELDS)


def test_rows_become_the_transitions_that_one_would_write_by_hand():
    log = read(clean())
    assert log.observations.tolist() == [
        *([10.5, 1, 0, 0], [11, 1, 0, 0], [12.5, 0, 1, 1]),
        *([20, 0, 1, 1], [21, 0, 1, 1], [30, 1, 0, 0]),
    ]
    assert log.next_observations[:, 0].tolist() == [11, 12.5, 12.5, 21, 22, 30]
    assert log.actions.tolist() == [2, 0, 2, 1, 2, 2] and log.action_space == spaces.Discrete(3)
    assert log.rewards.tolist() == [1.5, -2, 3, 4, 5, 7]
    assert log.terminations.tolist() == [0, 0, 1, 0, 0, 1] and log.truncations.tolist() == [0, 0, 0, 0, 1, 0]
    assert log.episode_ids.tolist() == ["ann", "ann", "ann", "bob", "bob", "cat"]
    assert np.exp(log.behavior_log_probs) == pytest.approx([0.5, 0.25, 0.5, 0.25, 0.5, 0.5])


SAME = {
    "shuffled": lambda t: t.sample(frac=1, random_state=0),
    "all text": lambda t: t.astype(str),
    "objects": lambda t: t.astype(object),
    "nullable": lambda t: t.convert_dtypes(),
    "categories": lambda t: t.astype(dict.fromkeys(["customer", "week", "plan", "member", "offer"], "category")),
    "indexed": lambda t: t.set_index(["customer", "week"]),
    "repeated rows": lambda t: pd.concat([t, t.iloc[[1, 2, 6]]]),
    "empty rows": lambda t: t.reindex([0, 1, 99, 2, 3, 4, 5, 6, 98]),
    "blank rows": lambda t: pd.concat([t, pd.DataFrame([[" "] * 9], columns=t.columns)]),
    "headers": lambda t: t.rename(columns=lambda name: f" {name.upper()} "),
    "label case": lambda t: t.assign(plan=[" Basic", "basic", "PREMIUM", "premium ", "premium.", "basic", "BASIC"]),
    "action case": lambda t: t.assign(offer=["None", "CALL", "none", "discount\xa0", " none", "call", "none"]),
    "booleans": lambda t: t.assign(member=t.member == "yes", churned=t.churned == "yes"),
    "ones": lambda t: t.assign(member=1 * (t.member == "yes"), churned=1.0 * (t.churned == "yes")),
    "mixed flags": lambda t: t.assign(churned=["N", "false", "TRUE", 0, "No", False, "y"]),
    "minus sign": lambda t: edited("margin", 1, " −2.0"),
    "last row only observes": lambda t: t.mask(np.outer(t.index == 5, t.columns.isin(["offer", "margin", "p"]))),
    "timestamps": lambda t: t.assign(week=pd.to_datetime(t.week).dt.tz_localize("Europe/Paris")),
    "date objects": lambda t: t.assign(week=pd.to_datetime(t.week).dt.date),
    "periods": lambda t: t.assign(week=pd.to_datetime(t.week).dt.to_period("W")),
    "week numbers as text": lambda t: t.assign(week=["8", "9", "10", "9", "10", "11", "11"]),
    "months": lambda t: t.assign(
        week=[f"01/{m}" for m in ["11/23", "12/23", "01/24", "12/23", "01/24", *["02/24"] * 2]]
    ),
    **{form: dated(form) for form in ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%Y%m%d", "%G-W%V"]},
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_another_way_to_write_the_table_gives_the_same_log(change):
    assert same_rows(read(change(clean())), read(clean()))


@pytest.mark.parametrize(
    ("column", "row", "value", "cause"),
    [
        ("spend", 4, np.nan, "missing value"),
        ("spend", 4, "n/a", "not a plain number"),
        ("spend", 4, "1,234", "thousands="),
        ("spend", 4, np.inf, "infinity"),
        ("spend", 4, [1, 2], "more than one value"),
        ("plan", 5, " ", "missing value"),
        ("member", 3, None, "missing value"),
        ("offer", 1, None, "keep_default_na"),
        ("margin", 2, np.nan, "missing value"),
        ("margin", 2, "$3", "not a plain number"),
        ("customer", 3, None, "missing value"),
        ("churned", 3, "maybe", "neither yes nor no"),
        ("churned", 3, "yes", "has later rows"),
        ("p", 0, 0, "cannot be the probability"),
        ("p", 0, 50, "percentage"),
        ("week", 4, "soon", "neither a number nor a date"),
        ("week", 5, "2024-02-05", "gap in time"),
        ("week", 5, "2024-01-15", "repeats row 4"),
    ],
)
def test_a_bad_cell_gets_an_error_with_its_column_row_and_cause(column, row, value, cause):
    table = clean().astype({column: object})
    table.at[row, column] = value
    with pytest.raises(ValueError, match=f"Column '{column}' is .* at row {row}, .*{cause}"):
        read(table)


def test_what_could_be_misread_is_refused():
    with pytest.raises(ValueError, match=r"'week'.*either the day or the month"):
        read(clean().assign(week=[f"{d}/2024" for d in ["01/02", "02/01", "03/01", "01/02", "02/01", *["03/01"] * 2]]))
    with pytest.raises(ValueError, match=r"'spend' is '10,5' at row 0.*decimal="):
        read(clean().assign(spend=lambda t: t.spend.astype(str).str.replace(".", ",")))
    with pytest.raises(ValueError, match=r"no column 'spend'.*sep="):
        read(pd.read_csv(io.StringIO(CSV.replace(",", ";"))))
    with pytest.raises(ValueError, match="not known until the action is chosen"):
        read(clean(), observation=["spend", "margin"])
    with pytest.raises(ValueError, match="no transitions"):
        read(clean().drop_duplicates("customer").assign(churned=False))
    with pytest.raises(ValueError, match="seem to end at once"):
        read(clean().drop_duplicates("customer"))
    with pytest.raises(ValueError, match="no rows"):
        read(clean()[:0])
    with pytest.raises(ValueError, match="300 different labels"):
        Transitions.from_dataframe(pd.DataFrame({"id": [f"c{i}" for i in range(300)], "a": 0, "r": 1}), "id", "a", "r")
    with pytest.raises(TypeError, match="read_csv"):
        read("table.csv")
    with pytest.warns(UserWarning, match="stop before the table's last week"):
        read(clean().drop(2), terminated=None)


def test_a_gap_is_skipped_or_joined_as_the_caller_says():
    table = edited("week", 5, "2024-02-05")
    assert read(table, gaps="skip").rewards.tolist() == [1.5, -2, 3, 4, 7]
    assert same_rows(read(table, gaps="join"), read(clean()))


def test_numbers_are_a_list_of_actions_if_few_and_amounts_if_many():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"x": 0, "r": 1, "few": np.tile([0.3, 0.1 + 0.2, 0, 5], 25), "many": generator.random(100)})
    few, many, both = (
        Transitions.from_dataframe(table, "x", action, "r") for action in ("few", "many", ["many", "few"])
    )
    assert few.action_space == spaces.Discrete(3) and few.actions[:4].tolist() == [1, 1, 0, 2]
    assert many.action_space.shape == (1,) and np.array_equal(both.actions, table[["many", "few"]][:-1])


def churning(n_customers, seed):
    """Each week pays 1 and ends the episode with probability 0.2. The log cuts each customer off after 1 to 4 weeks."""
    generator = np.random.default_rng(seed)
    lives, seen = generator.geometric(0.2, n_customers), generator.integers(1, 5, n_customers)
    rows = [
        (c, 4 - seen[c] + t, t, t + 1 == lives[c]) for c in range(n_customers) for t in range(min(lives[c], seen[c]))
    ]
    table = pd.DataFrame(rows, columns=["customer", "week", "tenure", "churned"])
    return table.assign(x=0, offer="none", margin=1.0)


@pytest.mark.parametrize("time", ["week", "tenure", None])
def test_cut_off_episodes_do_not_make_terminations_seem_common(time):
    """Counting every termination, but only the other rows that have a successor, would give 2.8."""
    log = read(churning(6000, 0), observation="x", time=time, propensity=None)
    found = evaluate_policies(log, {"none": lambda table: "none"}, gamma=0.9)["none"]
    assert found.value == pytest.approx(1 / (1 - 0.9 * 0.8), rel=0.04) and not found.warnings


def seen_by_a_rule(log):
    frames = []
    evaluate_policies(log, {"spy": lambda table: frames.append(table) or "call"}, gamma=0.5)
    return frames[-1]


def longer():
    return pd.concat([clean().assign(customer=lambda t, copy=copy: t.customer + str(copy)) for copy in range(3)])


def test_labels_and_results_survive_saving(tmp_path):
    log = read(longer().replace({"plan": {"basic": "基本"}}))
    log.save(tmp_path / "log")
    loaded = Transitions.load(tmp_path / "log")
    assert same_rows(loaded, log) and np.array_equal(loaded.episode_ids, log.episode_ids)
    assert set(seen_by_a_rule(loaded).plan) == {"基本", "premium"}
    rule = {"rule": lambda table: np.where(table.plan == "基本", "call", "none")}
    assert evaluate_policies(loaded, rule)["rule"] == evaluate_policies(log, rule)["rule"]


def test_stored_logs_of_each_format_open(tmp_path):
    stored = Transitions.load(ROOT / "tests/fixtures/0.2.0/table.npz")
    assert same_rows(stored, read(longer()))
    assert seen_by_a_rule(stored).iloc[0].to_dict() == {"spend": 10.5, "plan": "basic", "member": "no"}
    stored.save(tmp_path / "new.npz")
    assert json.loads(str(np.load(tmp_path / "new.npz")["header"]))["format_version"] == 3
    rule = {"rule": lambda table: np.where(table.plan == "basic", "call", "none")}
    reports = [evaluate_policies(log, rule) for log in (stored, Transitions.load(tmp_path / "new.npz"), read(longer()))]
    assert reports[0]["rule"] == reports[1]["rule"] == reports[2]["rule"]


def test_a_stored_log_of_format_3_keeps_all_that_the_format_added():
    stored = Transitions.load(ROOT / "tests/fixtures/0.3.0/table.npz")
    assert stored.action_masks.tolist() == [[a, True, True] for a in (False, True, False, False, False, False)]
    assert stored.infos["hours"].tolist() == [0, 0.5, 1, 1.5, 2, 3] and stored.autoreset == "disabled"
    assert stored.cluster_ids.tolist() == ["east"] * 3 + ["west"] * 3
    assert stored.episode_starts.tolist() == [True, False, False, True, False, True]
    plan = to_frame(provenance_of(stored).layout, stored.observations).plan
    assert plan.cat.ordered and list(plan.cat.categories) == ["premium", "basic", "legacy"] and plan[0] == "basic"


def test_text_ids_that_are_merged_get_a_warning_and_numeric_ids_are_exact():
    with pytest.warns(UserWarning, match="'Ann' and 'ann'.*count as one"):
        merged = read(clean().assign(customer=["Ann", "ann ", "ann", "bob", "bob", "bob", "cat"]))
    assert same_rows(merged, read(clean()))
    for first, step in [(1_700_000_000.25, 60), (2**60, 1)]:
        assert same_rows(read(clean().assign(customer=first + step * np.array([0, 0, 0, 1, 1, 1, 2]))), read(clean()))


def test_the_user_says_whether_a_number_is_a_label_or_an_amount():
    table = pd.DataFrame({"item": np.arange(160) % 80 + 100, "dose": np.tile([0, 5], 80), "r": 1})
    with pytest.warns(UserWarning, match="80 different whole numbers.*action_type='label'"):
        assert Transitions.from_dataframe(table, [], "item", "r").action_space.shape == (1,)
    assert Transitions.from_dataframe(table, [], "item", "r", action_type="label").action_space == spaces.Discrete(80)
    assert Transitions.from_dataframe(table, [], "dose", "r", action_type="amount").actions[:2].tolist() == [[0], [5]]
    long_ids = table.assign(item=table.item + 2**60)
    assert Transitions.from_dataframe(long_ids, [], "item", "r", action_type="label").action_space.n == 80


@pytest.mark.parametrize(("n_rows", "n_columns", "limit"), [(20_000, 10, "1,024"), (400_000, 4, "4 GB")])
def test_a_table_past_a_limit_is_refused_before_it_is_expanded(n_rows, n_columns, limit):
    labels = pd.Categorical.from_codes(np.arange(n_rows) % 250, [f"k{i}z" for i in range(250)])
    table = pd.DataFrame(dict.fromkeys(range(n_columns), labels)).assign(a=0, r=1.0)
    tracemalloc.start()
    with pytest.raises(ValueError, match=limit):
        Transitions.from_dataframe(table, list(range(n_columns)), "a", "r")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * n_rows


STAGES = pd.Series(["gold", "bronze", "silver"] * 8)
OWN_TYPES = {
    "ordered category": pd.Categorical(STAGES, ["tin", "bronze", "silver", "gold"], ordered=True),
    "intervals": pd.cut(np.arange(24) % 3, [-1, 0, 1, 2]),
    "numbered category": pd.Categorical([7, 3, 5] * 8),
    "months": pd.Categorical(pd.period_range("2024-01", periods=3, freq="M").repeat(8)),
    "dates": pd.to_datetime(["2024-01-01", "2024-02-01"] * 12).date,
    "double spaces": STAGES + "  card",
    "objects": STAGES.astype(object),
    "flags": STAGES == "gold",
    "nullable flags": (STAGES == "gold").astype("boolean"),
    "float32": np.arange(24, dtype=np.float32) / 10,
    "whole floats": np.arange(24.0),
    "uint8": np.arange(24, dtype=np.uint8),
    "nullable": pd.array(range(24), "Int64"),
}


@pytest.mark.parametrize("column", OWN_TYPES.values(), ids=OWN_TYPES)
def test_a_rule_gets_a_column_as_the_table_has_it_also_after_loading(column, tmp_path):
    table = pd.DataFrame({"x": column, "offer": "call", "margin": 1.0})
    log = Transitions.from_dataframe(table, "x", "offer", "margin", terminated=True)
    log.save(tmp_path / "log")
    for one in (log, Transitions.load(tmp_path / "log")):
        pd.testing.assert_frame_equal(seen_by_a_rule(one)[:24], table[["x"]])
        layout = provenance_of(one).layout
        assert np.array_equal(from_frame(layout, to_frame(layout, one.observations)), one.observations)


@pytest.mark.parametrize(
    "test",
    [
        lambda t: (t.code == "03") & (t.spend > 2),
        lambda t: t.code.isin(["03", "09"]) & (t.spend * 2 > 4),
        lambda t: (t.code == 3) & (t.spend > 2),
        lambda t: t.code.str.endswith("3") & t.spend.str.startswith("3"),
        lambda t: (t.code >= "03") & (t.spend.astype(float) > 2),
    ],
)
def test_numbers_that_were_stored_as_text_come_as_the_rule_needs_them(test):
    table = pd.DataFrame({"code": ["01", "02", "03"] * 8, "spend": ["1.5", "3.5"] * 12, "a": [0] * 12 + [1] * 12})
    log = Transitions.from_dataframe(table.assign(r=1.0), ["code", "spend"], "a", "r", terminated=True)
    chances, _ = Rule(lambda t: 1 * test(t), provenance_of(log).layout, log.observations).chances([0, 1])
    assert np.flatnonzero(chances[:, 1]).tolist() == [5, 11, 17, 23]


def test_a_table_gives_masks_infos_and_clusters(tmp_path):
    table = clean().assign(phone=["no", "yes", "no", "yes", "no", "yes", "no"], hours=range(7), shop=list("xxxyyyx"))
    read(table, action_masks={"Call": "phone"}, infos=["hours", "spend"], cluster="shop").save(tmp_path / "log")
    log = Transitions.load(tmp_path / "log")
    assert log.action_masks[:, 0].tolist() == [0, 1, 0, 1, 0, 0] and log.action_masks[:, 1:].all()
    assert log.next_action_masks[:, 0].tolist() == [1, 0, 0, 0, 1, 0]
    assert log.infos["hours"].tolist() == [0, 1, 2, 3, 4, 6] and "".join(log.cluster_ids) == "xxxyyx"
    assert log.episode_starts.tolist() == [1, 0, 0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"'phone' is 'no' at row 0.*action is 'none'"):
        read(table, action_masks={"none": "phone"})
    with pytest.raises(ValueError, match="names the action 'gift'"):
        read(table, action_masks={"gift": "phone"})
    with pytest.raises(ValueError, match=r"'plan' is 'premium' at row 2.*two clusters"):
        read(table, cluster="plan")


@pytest.mark.parametrize("space", [spaces.Box(0, 100, (1,)), spaces.Discrete(101)])
def test_a_model_learns_from_a_tables_amounts_and_not_from_their_codes(space):
    table = pd.DataFrame({"error": np.arange(21.0), "valve": np.arange(21) * 5, "reward": 0})
    log = Transitions.from_dataframe(table, "error", "valve", "reward")
    assert history_of(log, log.observation_space, space).steps.actions.ravel().tolist() == list(range(0, 100, 5))
    with pytest.raises(ValueError, match="no amounts"):
        history_of(read(clean()), spaces.Box(-99, 99, (4,)), spaces.Box(0, 100, (1,)))
