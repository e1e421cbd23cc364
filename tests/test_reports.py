"""What a report says, and the forms in which it says it."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

from sb3_tdac import Transitions, evaluate_policies
from sb3_tdac.evaluation.report import progress

ARMS = {"all": lambda rows: 1, "none": lambda rows: 0}


def trial(n_rows=2000):
    """The offer gains 1 in the north, and nothing in the south."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"x": generator.normal(size=n_rows), "region": generator.choice(["north", "south"], n_rows)})
    table["offer"] = generator.integers(2, size=n_rows)
    return table.assign(sales=table.offer * (table.region == "north") + generator.normal(size=n_rows))


def read(table, **roles):
    return Transitions.from_dataframe(table, ["x", "region"], "offer", "sales", **roles or {"terminated": True})


def test_the_logged_row_and_the_table_can_be_read_in_code():
    report = evaluate_policies(read(table := trial()), ARMS, baseline="none")
    assert report.logged.value == pytest.approx(table.sales.mean(), abs=1e-6)
    assert np.ptp(report.logged.interval) == pytest.approx(3.92 * table.sales.sem(), rel=0.02)
    assert report.logged.gain == pytest.approx(report.logged.value - report["none"].value)
    frame, found = report.to_frame(), report["all"]
    assert frame.verdict.to_dict() == {"(logged)": "better", "all": "better", "none": "baseline"}
    assert frame.loc["all"].tolist()[:6] == [found.value, *found.interval, found.gain, *found.gain_interval]
    assert "2,000 one-off decisions" in str(report) and "gamma" not in str(report)


def test_groups_are_reported_apart_and_a_tiny_one_does_no_harm():
    table = trial()
    table.loc[:2, "region"] = "west"
    report = evaluate_policies(read(table), ARMS, baseline="none", by="region")
    north, south, west = (report.groups[label]["all"] for label in ("north", "south", "west"))
    assert [north.gain, south.gain, report["all"].gain] == pytest.approx([1, 0, 0.5], abs=0.15)
    assert [north.verdict, south.verdict, west.warnings[0].kind] == ["better", "unclear", "few_rows"]
    assert report.to_frame().loc[("north", "all"), "gain"] == north.gain and "Where region is south" in str(report)
    assert len(report.plot().axes[0].get_yticklabels()) == 4


def test_an_episode_is_in_the_group_of_its_first_row():
    """A customer's region is drawn afresh each week, so only their first week depends on the group."""
    log = read(
        trial(6000).assign(who=lambda t: t.index // 3, done=lambda t: t.index % 3 == 2),
        episode="who",
        terminated="done",
    )
    groups = evaluate_policies(log, {"all": ARMS["all"]}, gamma=1, by="region").groups
    assert [groups[label]["all"].value for label in ("north", "south")] == pytest.approx([2, 1], abs=0.25)


@pytest.mark.parametrize(("by", "message"), [("x", "qcut"), ("age", "only the columns"), (["x"], "only the columns")])
def test_a_column_that_gives_no_groups_is_refused(by, message):
    with pytest.raises(ValueError, match=message):
        evaluate_policies(read(trial(200)), ARMS, by=by)


def test_a_warning_names_its_policy_and_is_printed_once():
    policies = {"gift": lambda rows: 5, "all": ARMS["all"], "none": ARMS["none"]}
    report = pickle.loads(pickle.dumps(evaluate_policies(read(trial(400)), policies, baseline="gift")))
    assert [(warning.kind, warning.policy) for warning in report["all"].warnings] == [("unsupported", "gift")]
    assert str(report).count("Warning") == str(report).count("gift: Warning: The policy takes action 5") == 1


@pytest.mark.parametrize(("shown", "terminal"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_appears_only_if_wanted_and_watched(shown, terminal, monkeypatch):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr("sys.stderr", stream)
    with progress(shown, 2, "Evaluating", " policies") as bar:
        bar.refresh()
    assert ("Evaluating" in stream.getvalue()) == (shown and terminal)
