"""Runs `evaluate_policies` on many logs of a problem, and keeps what it finds, so that the benchmarks resume."""

import contextlib
import importlib
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from sb3_tdac import evaluate_policies
from sb3_tdac.comparison.runner import Job, run_jobs
from scripts.decisions import problems
from scripts.decisions.real_logs import Sepsis

# Each with the size of a log.
PROBLEMS = {
    "lost sales": (problems.lost_sales(), 5000),
    "regulator": (problems.Regulator(), 2500),
    "subscriptions": (problems.Subscriptions(), 3000),
    "garnet": (problems.garnet(), 3000),
    "shops": (problems.Shops(), 4000),
    "targeted shops": (problems.Shops(targeted=True), 4000),
    "doses": (problems.Ward(), 15_000),
    "sepsis": (Sepsis(), 5000),
    "mistyped shops": (problems.Shops(n_wild=1), 4000),
    "balance": (problems.Balance(), 10_000),
    "useless offers": (problems.Subscriptions(effect=0, n_policies=6), 2000),
    "six offers": (problems.Subscriptions(n_policies=6), 46_000),  # which gives about 50,000 transitions
}
LOGS_PER_JOB = 10


class Case(NamedTuple):
    """
    :param logged: Whether the log keeps its propensities.
    :param times: The size of a log, over the usual one.
    :param without: The name of a mechanism that is switched off.
    """

    name: str
    metric: str = "discounted"
    logged: bool = True
    times: int = 1
    without: str = ""

    @property
    def gamma(self) -> float | None:
        return PROBLEMS[self.name][0].gamma if self.metric == "discounted" else None


def switched_off(mechanism: str) -> dict:
    """The switches import this module, so it cannot import them at its top."""
    return importlib.import_module("scripts.decisions.switches").SWITCHES[mechanism][1] if mechanism else {}


def evaluate(case: Case, seeds: range, *_: object) -> dict:
    problem, size = PROBLEMS[case.name]
    policies, truth, found = problem.policies(), problem.truth(case.gamma), []
    with contextlib.ExitStack() as stack:
        for name, value in switched_off(case.without).items():
            stack.enter_context(mock.patch(f"sb3_tdac.evaluation.intervals.{name}", value))
        for seed in seeds:
            log = problem.log(case.times * size, seed)
            log.behavior_log_probs = log.behavior_log_probs if case.logged else None
            began = time.process_time()
            report = evaluate_policies(log, policies, gamma=case.gamma, metric=case.metric, seed=seed)
            shared = {"seed": seed, "rows": len(log), "seconds": time.process_time() - began}
            for name, one in report.items():
                value = scored("value", one.value, one.interval, truth[name])
                gain = scored("gain", one.gain, one.gain_interval, truth[name] - truth[None])
                found.append(
                    shared | value | gain | {"policy": name, "verdict": one.verdict, "warned": bool(one.warnings)}
                )
    return {"found": found}


def scored(what: str, estimate: float, interval: tuple[float, float], truth: float) -> dict:
    low, high = interval
    return {
        f"{what}_error": estimate - truth,
        f"{what}_width": high - low,
        f"{what}_covered": bool(low <= truth <= high),
    }


def runs(cases: list[Case], n_logs: int, out: Path, workers: int | None) -> list[pd.DataFrame]:
    """For each case, a row for each log and candidate."""
    batches = [range(first, min(first + LOGS_PER_JOB, n_logs)) for first in range(0, n_logs, LOGS_PER_JOB)]
    jobs = [
        Job("-".join(map(str, [*case, len(seeds)])), seeds[0], partial(evaluate, case, seeds), {})
        for case in dict.fromkeys(cases)
        for seeds in batches
    ]
    done = iter(run_jobs(jobs, out, workers=workers))
    found = {case: [next(done) for _ in batches] for case in dict.fromkeys(cases)}
    if errors := [run.error for own in found.values() for run in own if run.status != "ok"]:
        raise SystemExit(errors[0])
    return [pd.DataFrame([row for run in found[case] for row in run.data["found"]]) for case in cases]


def weighting(case: Case, n_logs: int) -> pd.DataFrame:
    """The gains by importance weighting with the true propensities: self-normalised, and step by step."""
    (problem, size), found = PROBLEMS[case.name], []
    truth = problem.truth(case.gamma)
    for seed in range(n_logs):
        *steps, ratios = problem.weighted(size, seed)
        base, base_pulls = weighted_return(*steps, np.ones(len(steps[0])), case.gamma)
        for name, own in ratios.items():
            value, pulls = weighted_return(*steps, own, case.gamma)
            gain, reach = value - base, 1.96 * np.linalg.norm(pulls - base_pulls)
            found.append(
                {"policy": name} | scored("gain", gain, (gain - reach, gain + reach), truth[name] - truth[None])
            )
    return pd.DataFrame(found)


def weighted_return(episodes, rewards, ended, ratios, gamma) -> tuple[float, np.ndarray]:
    """The value and each episode's pull on it. An episode that ended goes on counting, and one that was cut off not."""
    episodes, ended = pd.factorize(np.asarray(episodes))[0], np.asarray(ended)
    steps = pd.Series(episodes).groupby(episodes).cumcount().to_numpy()
    paid, factors = np.zeros((2, episodes.max() + 1, steps.max() + 1))
    factors[episodes[ended]] = 1
    paid[episodes, steps], factors[episodes, steps] = rewards, ratios
    weights = factors.cumprod(axis=1)
    weights /= np.maximum(weights.sum(axis=0), 1e-300)
    means, discounts = (weights * paid).sum(axis=0), gamma ** np.arange(steps.max() + 1)
    return means @ discounts, (weights * (paid - means)) @ discounts


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
