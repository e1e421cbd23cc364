"""TDAC's safeguards do their jobs on the cases that they were made for, and the jobs are not done without them."""

import sys
from functools import partial

import numpy as np
import pytest

from helpers import ROOT
from sb3_tdac import TDAC

sys.path.append(str(ROOT))
from scripts.ablation.benchmark import OFF, build
from scripts.ablation.cases import CASES
from scripts.tasks.catalog import TASKS

pytestmark = pytest.mark.slow


def strayed(changes, seed):
    """How far a pupil's exploring actions have come from its clone's, in states three times as far out as were seen."""
    task = TASKS["oven-after-good-pid"]
    model = build(changes, seed, task.make(), TDAC).imitate(task.rules[0], 2000)
    seen = model.replay_buffer.rows.observations[1:2000]
    far = seen.mean(0) + 3 * (seen - seen.mean(0))
    cloned = model.predict(far, deterministic=True)[0]
    return np.sqrt(np.mean((model.learn(8000).predict(far)[0] - cloned) ** 2))


def test_a_pupil_stays_near_its_clone_in_states_that_it_has_not_seen():
    offs = {}, OFF["Holding it in far states"][1], OFF["A pupil's anchor"][1]
    held, near_only, free = (np.mean([strayed(off, seed) for seed in range(4)]) for off in offs)
    assert held < 0.3
    assert held < 0.6 * min(near_only, free)


def test_the_anchor_does_not_keep_a_pupil_from_leaving_a_bad_teacher():
    case, off = OFF["Letting it follow"]
    following, frozen = (np.mean([CASES[case](partial(build, one, seed)) for seed in range(2)]) for one in ({}, off))
    assert following < 0.92 * frozen


def test_a_pupil_learns_at_less_cost_if_its_critics_see_departures_from_its_own_amounts():
    case, off = OFF["Critics that see departures"]
    seeing, blind = (np.mean([CASES[case](partial(build, one, seed)) for seed in range(3)]) for one in ({}, off))
    assert seeing < 0.9 * blind


def test_no_run_stays_at_ordering_nothing_under_a_fixed_charge():
    """The cost is the gap to the optimum in per cent, which is 180 for a run that stays there."""
    assert max(CASES["TDAC on a fixed charge"](partial(build, {}, seed)) for seed in range(100, 108)) < 30
