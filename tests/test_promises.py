"""A program written against an earlier release still runs, and one seed still gives the papers' weights."""

import json

import pytest

import promises
from helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
WEIGHTS = {path.parent.name: json.loads(path.read_text()) for path in FIXTURES.glob("*/weights.json")}


def accepts(new, old):
    """Whether every call that fitted the old arguments fits the new ones."""
    return (
        new is not None
        and new["positional"][: len(old["positional"])] == old["positional"]
        and set(new["named"]) >= set(old["named"])
        and set(new["required"]) <= set(old["required"])
    )


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/interface.json")), ids=lambda path: path.parent.name)
def test_every_released_name_and_argument_is_still_there(path):
    released, present = json.loads(path.read_text()), promises.interface()
    assert sorted(released.keys() - present.keys()) == []
    assert {name: present[name] for name, old in released.items() if old and not accepts(present[name], old)} == {}


EXACT = [run for run in promises.RUNS if run == "STAC as printed" or not run.startswith("STAC")]


@pytest.mark.parametrize(("release", "run"), [(release, run) for release in sorted(WEIGHTS) for run in EXACT])
def test_a_seed_gives_the_released_weights_after_a_thousand_steps(release, run):
    assert promises.weights(run) == pytest.approx(WEIGHTS[release][run], abs=1e-6)
