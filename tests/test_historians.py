"""A plant historian's export loads as it comes, or the message names the cause."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from sb3_tdac import Transitions, evaluate_policies
from sb3_tdac.logs.transitions import provenance_of

pytestmark = pytest.mark.filterwarnings("error::sb3_tdac.RunWarning")
START = pd.Timestamp("2025-03-14 23:55")


def plant(times):
    valve = np.random.default_rng(0).uniform(0, 100, len(times))
    return pd.DataFrame({"time": times, "counter": range(len(times)), "valve": valve, "reward": 1.0})


def read(table, **options):
    return Transitions.from_dataframe(table, "counter", "valve", "reward", time="time", **options)


def leaps(log):
    return (log.next_observations - log.observations).ravel().tolist()


@pytest.mark.parametrize(
    "form",
    [
        *("%m/%d/%Y %I:%M:%S %p", "%d-%b-%y %H:%M:%S", "%m/%d/%y %H:%M:%S", "%d.%m.%Y %H:%M:%S,%f"),
        *("%Y-%m-%d %I:%M:%S %p", "%d %b %Y, %H:%M:%S", "%b %d, %Y %I:%M:%S %p", "%d/%m/%Y %H:%M:%S +01:00"),
    ],
)
def test_stamps_are_read_across_midnight_and_noon(form):
    stamps = pd.date_range(START, periods=200, freq="5min").strftime(form)
    assert leaps(read(plant(stamps))) == [1] * 199


def test_a_spreadsheet_leaves_the_time_off_midnight():
    stamps = pd.date_range(START, periods=9, freq="1min").strftime("%m/%d/%Y %H:%M").str.removesuffix(" 00:00")
    assert leaps(read(plant(stamps))) == [1] * 8


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("most_microseconds", [1, 10**5])
def test_a_clock_change_is_named_and_its_fix_works(most_microseconds, newest_first):
    late = np.random.default_rng(0).integers(most_microseconds, size=2000)
    utc = pd.Timestamp("2025-10-25 23:00", tz="UTC") + pd.to_timedelta(10**7 * np.arange(2000) + late, "us")
    table = plant(utc.tz_convert("Europe/Berlin").tz_localize(None))
    with pytest.raises(ValueError, match="If a clock was changed"):
        read(table[::-1] if newest_first else table, gaps="skip")
    table["time"] = table.time.dt.tz_localize("Europe/Berlin", ambiguous="infer")
    assert leaps(read(table)) == [1] * 1999


@pytest.mark.parametrize("seed", range(3))
def test_jitter_is_no_gap_but_a_row_that_is_missing_among_it_is(seed):
    seconds = 10 * np.arange(3000) + np.random.default_rng(seed).uniform(-4, 4, 3000)
    table = plant(START + pd.to_timedelta(seconds, "s"))
    assert len(read(table)) == 2999
    with pytest.warns(match="dropped [2-4] of"):
        assert set(leaps(read(table.drop([500, *range(900, 950)]), gaps="skip"))) == {1}


def test_two_rates_are_named():
    mostly_slow, seldom_fast = (plant(np.where(np.arange(1000) < n, 1, 10).cumsum()) for n in (200, 50))
    with pytest.raises(ValueError, match=r"10 usual steps.*two rates"):
        read(mostly_slow)
    with pytest.warns(match=r"dropped 800 of 999 steps \(80%\).*two rates"):
        read(mostly_slow, gaps="skip")
    with pytest.warns(match="49 of 999 steps .* far shorter"):
        read(seldom_fast)


def test_rows_are_not_dropped_or_reordered_in_silence():
    table = plant(np.arange(100))
    for change, message in [
        (table[::-1], "sorted"),
        (table.iloc[[*range(40), 41, 42, 40, *range(43, 100)]], "sorted"),
        (pd.concat([table[50:], table[:50]]), "sorted"),
        (pd.concat([table[:60], table[50:]]), "10 of 110 rows repeat"),
    ]:
        with pytest.warns(match=message):
            assert leaps(read(change)) == [1] * 99


def test_a_wild_action_is_named_and_a_long_tail_is_not():
    table = plant(np.arange(3000))
    read(table.assign(valve=np.random.default_rng(0).lognormal(0, 1.5, 3000)))
    table.loc[[7, 90], "valve"] = -9999
    with pytest.warns(match="'valve' is -9999 at row 7"):
        assert len(read(table)) == 2999


def test_an_actions_label_is_spelt_as_in_the_table():
    table = pd.DataFrame({"offer": ["Offer  A", "none    "] * 5, "margin": 1.0})
    assert provenance_of(Transitions.from_dataframe(table, [], "offer", "margin")).layout.action_labels == [
        "none    ",
        "Offer  A",
    ]


def test_arrow_columns_come_back_as_categories_and_decimals(tmp_path):
    pytest.importorskip("pyarrow")
    table = plant(pd.date_range(START, periods=40, freq="10s"))
    table = table.assign(line=pd.Categorical(["b", "a"] * 20), price=[Decimal("1.25"), Decimal("2.50")] * 20)
    table = pd.read_parquet(io.BytesIO(table.to_parquet()), dtype_backend="pyarrow")
    Transitions.from_dataframe(table, ["line", "price"], "valve", "reward", time="time").save(tmp_path / "log")
    seen = []
    evaluate_policies(Transitions.load(tmp_path / "log"), {"spy": lambda rows: seen.append(rows) or 50}, gamma=0)
    assert seen[-1][:2].to_dict("list") == {"line": ["b", "a"], "price": [1.25, 2.5]}
