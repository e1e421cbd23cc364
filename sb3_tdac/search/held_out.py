"""The verdict on a policy that was found from a log, by rows that took no part in the search."""

from typing import Any

import numpy as np

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.goal import STEP
from sb3_tdac.evaluation.evaluate import evaluate_policies
from sb3_tdac.evaluation.report import Report
from sb3_tdac.policies.policy import FixedPolicy
from sb3_tdac.search.found import FOUND
from sb3_tdac.search.judges import Judges
from sb3_tdac.stac import STAC

FEWEST_ROWS, MOST_ROWS = 100, 40_000  # that are held out
LONG = 1000  # held-out rows of one history, whose stretches are then long enough for evaluate_policies
BY_ROWS = "evaluate_policies"
BY_SIMULATORS = "simulators that were fitted apart, whose disagreement is in the interval"
ABOUT_SIMULATORS = "poor_fit", "memory"  # doubts that the rows themselves may overcome


def verdict(
    judges: Judges, held: np.ndarray, model: STAC, table_policy: Any, doubts: list[Doubt]
) -> tuple[Report, str]:
    """
    The rows speak if they have no warning. The simulators do if there is one, or if a single history is too short for
    a verdict and does not contradict them.
    """
    if len(held) < FEWEST_ROWS:
        text = f"Only {len(held)} rows could be held out, too few to judge by. Log {10 * FEWEST_ROWS:,} steps or more."
        doubts = [Doubt(text, "few_rows"), *(doubt for doubt in doubts if doubt.kind == "no_exploration")]
    is_long = judges.simulator.tape.has_many_episodes or len(held) >= LONG
    may_ask = is_long and all(doubt.kind in ABOUT_SIMULATORS for doubt in doubts)
    direct = _by_rows(judges, held[:MOST_ROWS], model, table_policy) if may_ask else None
    if direct is None:
        return judges.report(doubts), BY_SIMULATORS
    result = direct[FOUND]
    report = judges.report([*doubts, *(doubt for doubt in result.warnings if doubt.kind == "propensities")])
    low, high = result.gain_interval
    is_short = result.verdict == "unclear" and not judges.simulator.tape.has_many_episodes
    if result.warnings or (is_short and low <= report[FOUND].gain <= high):
        return report, BY_SIMULATORS
    return (report, BY_SIMULATORS) if result.verdict == "better" and not judges.beats_steady() else (direct, BY_ROWS)


def _by_rows(judges: Judges, held: np.ndarray, model: STAC, table_policy: Any) -> Report | None:
    """``None`` for a task or a policy that :func:`evaluate_policies` does not take."""
    aim, part = judges.aim, judges.simulator.tape.part(held)
    is_plain = not aim.goal.names and (aim.gamma is not None or aim.goal.per == STEP)
    if model.history or model.action_repeat > 1 or not is_plain or (aim.gamma == 1 and not part.terminations.any()):
        return None
    metric: dict[str, Any] = {"metric": "reward_per_step"} if aim.gamma is None else {"gamma": aim.gamma}
    policy = table_policy if table_policy and part.action_masks is None else FixedPolicy(model, deterministic=True)
    seed = int(judges.simulator.rng.integers(2**31))
    return evaluate_policies(part, {FOUND: policy}, **metric, seed=seed, progress_bar=False)
