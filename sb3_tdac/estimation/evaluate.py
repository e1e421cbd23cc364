"""``evaluate_policies``."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sb3_tdac.core.errors import check_choice, check_range
from sb3_tdac.estimation.candidates import Candidates
from sb3_tdac.estimation.report import Report
from sb3_tdac.estimation.rows import LogRows
from sb3_tdac.estimation.verdicts import judge
from sb3_tdac.fixed.policy import FixedPolicy
from sb3_tdac.intervals.actions import Target, action_coder, read_target
from sb3_tdac.intervals.assess import assess
from sb3_tdac.intervals.fixed_point import Problem
from sb3_tdac.intervals.support import Names
from sb3_tdac.intervals.units import Units
from sb3_tdac.logs.transitions import Transitions


def evaluate_policies(
    log: Transitions,
    policies: Mapping[str, Any],
    *,
    gamma: float | None = None,
    metric: str = "discounted",
    baseline: str | None = None,
    seed: int | None = 0,
) -> Report:
    """
    Estimate from a log what each candidate policy would earn, and whether that is better than the present policy.

    :param policies: The candidates by name: trained models, :class:`~sb3_tdac.FixedPolicy` objects, tables or
        functions. With a log from ``Transitions.from_dataframe``, a function takes a DataFrame of the observation
        columns, and returns actions as the table has them, or a DataFrame of probabilities with those as its columns.
    :param gamma: The discount, 0.99 unless given.
    :param metric: ``"discounted"`` is the mean discounted return from each episode's first observation.
        ``"reward_per_step"`` is the long-run average, in which a new episode follows each termination.
    :param baseline: The name of the policy that gains are measured against; by default, whatever made the log.
    :param seed: Seeds the split of the log into folds, and the choice of features.
    :return: For each name, a result with ``value``, ``interval``, ``gain``, ``gain_interval``, ``verdict``,
        ``effective_rows`` and ``warnings``. It prints as a table, and has a ``plot`` method.
    """
    _check_arguments(log, policies, baseline)
    discount, generator, fixed = _discount(gamma, metric, log), np.random.default_rng(seed), {}
    for name, policy in policies.items():
        with _blaming(name):
            fixed[name] = policy if isinstance(policy, FixedPolicy) else FixedPolicy(policy)
    rows = LogRows(log, list(fixed.values()))
    candidates = Candidates(rows)
    problem, targets, names = _pose(candidates, fixed, discount, generator)
    with tqdm(desc="Evaluating", total=0, unit=" rows", unit_scale=True, leave=False, delay=1) as bar:
        *found, logged = assess(problem, [*targets, None], names, generator, bar)
    results = judge(problem, dict(zip(policies, found, strict=True)), logged, baseline, rows.warnings())
    return Report(results, logged, baseline, _heading(problem, len(log)), candidates.notes)


def _check_arguments(log: Transitions, policies: Mapping[str, Any], baseline: str | None) -> None:
    if not isinstance(log, Transitions):
        raise TypeError(
            f"The log is a {type(log).__name__}. Make a Transitions of it, with Transitions.from_dataframe."
        )
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies is a {type(policies).__name__}. Name them in a dict, such as {{'thrifty': rule}}.")
    if not policies:
        raise ValueError("policies is empty, so there is nothing to evaluate. Give at least one.")
    if baseline is not None and baseline not in list(policies):
        raise ValueError(
            f"baseline is {baseline!r}, which names no policy. Use one of {list(policies)}, or leave it out."
        )


def _discount(gamma: float | None, metric: str, log: Transitions) -> float | None:
    check_choice("metric", metric, ("discounted", "reward_per_step"))
    if metric == "reward_per_step":
        if gamma is not None:
            raise ValueError(f"gamma is {gamma!r}, but reward per step has no discount. Leave out gamma or metric.")
        return None
    gamma = check_range("gamma", 0.99 if gamma is None else gamma, 0, 1)
    if gamma == 1 and not log.terminations.any():
        raise ValueError("gamma is 1 and no episode terminates, so returns are endless. Use metric='reward_per_step'.")
    return gamma


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This concerns the policy {name!r}.")
        raise


def _pose(
    candidates: Candidates, policies: dict[str, FixedPolicy], gamma: float | None, generator: np.random.Generator
) -> tuple[Problem, list[Target], Names]:
    rows, laws, targets = candidates.rows, {}, []
    for name, policy in policies.items():
        with _blaming(name):
            laws[name] = candidates.add(name, policy)
    sample, ordered = rows.sample(), not any(isinstance(label, str) for label in candidates.labels)
    actions = action_coder(candidates.action_space, sample.actions, ordered, generator)
    seed = generator.integers(2**63)  # With the same draws, two copies of a random policy are worth the same.
    for name in policies:
        with _blaming(name):
            targets.append(read_target(actions, sample, laws[name], np.random.default_rng(seed)))
    names = Names(rows.layout.entry_names if rows.layout else (), candidates.labels)
    return Problem(sample, actions, Units(sample.episodes, generator), gamma), targets, names


def _heading(problem: Problem, n_logged: int) -> tuple[str, str]:
    """What the values are, and what they rest on."""
    n_rows, n_starts, units = len(problem.sample.rewards), len(problem.sample.starts), problem.units
    starts = (
        "every logged observation" if n_starts == n_rows else f"the first observation of {_count(n_starts, 'episode')}"
    )
    metric = "Reward per step" if problem.gamma is None else f"Discounted value (gamma {problem.gamma:g})"
    basis = "in the long run" if problem.gamma is None else f"from {starts}"
    independent = _count(units.count, "episode") if units.are_episodes else f"{units.count} stretches of time"
    left_out = f" {n_logged - n_rows:,} rows that only cross an automatic reset are left out." * (n_rows < n_logged)
    return metric, f"{basis}.\n{n_rows:,} transitions, in {independent} that count as independent.{left_out}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
