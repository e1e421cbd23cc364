"""The benchmark still runs on the product. Its figures are not tested, and nor are the rows that need its peers."""

import pytest

from helpers import ROOT
from test_examples import script


@pytest.mark.slow
def test_it_prints_tables_and_resumes(tmp_path):
    def run(*rows):
        return script("speed.benchmark", "--smoke", "--repeats", "1", "--rows", *rows, cwd=tmp_path).splitlines()

    first = run("compiled_step", "own_loop")
    assert sum("times as fast |" in line for line in first) == 2
    others = "python_step", "predict", "widths", "tdac_step", "products", "tdc_update", "large_log", "long_run"
    more = run("compiled_step", "own_loop", *others)
    assert set(first) < set(more), "stored rows keep their figures"
    assert {line.count("|") for line in more} == {0, 5}


@pytest.mark.slow
def test_it_races_two_checkouts(tmp_path):
    printed = script("speed.checkouts", ROOT, "--smoke", "--repeats", "1", cwd=tmp_path)
    assert printed.count("times as fast |") == len(printed.splitlines()) - 2 > 5
