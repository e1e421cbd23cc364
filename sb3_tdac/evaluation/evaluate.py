"""``evaluate_policies``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_tdac.core.errors import Doubt, check_choice, check_flag, check_range
from sb3_tdac.evaluation.candidates import Candidates
from sb3_tdac.evaluation.groups import split
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, Names, PolicyAt, Problem
from sb3_tdac.evaluation.progress import progress
from sb3_tdac.evaluation.report import Heading, Report
from sb3_tdac.evaluation.rows import LogRows
from sb3_tdac.evaluation.verdicts import MISS, Result, Row, as_baseline, compared, judge
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.policy import as_fixed

_GRADED = "Its action rises or falls steadily with the state, so it is taken for an amount, and neighbours for alike."
_UNGRADE = " If the numbers only name things, pass action_type='label' to from_dataframe."


def evaluate_policies(
    log: Transitions,
    policies: Mapping[str, Any],
    *,
    gamma: float | None = None,
    metric: str = "discounted",
    baseline: str | None = None,
    seed: int | None = 0,
    by: str | int | None = None,
    progress_bar: bool = True,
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
    :param by: A column of the observation, or of ``infos``, whose groups are also reported apart. An episode is in
        the group of its first row.
    :param progress_bar: Whether a long call shows one, in a terminal or a notebook.
    :return: For each name, a result with ``value``, ``interval``, ``gain``, ``gain_interval``, ``verdict``,
        ``effective_rows`` and ``warnings``. It prints as a table, and has ``plot`` and ``to_frame`` methods. Its
        ``logged`` is the result of whatever made the log, and ``groups`` has a report for each group.
    """
    _check_arguments(log, policies, baseline)
    discount, shown, fixed = _discount(gamma, metric, log), check_flag("progress_bar", progress_bar), {}
    for name, policy in policies.items():
        with blaming(name):
            fixed[name] = as_fixed(policy)
    candidates = Candidates(rows := LogRows(log, list(fixed.values())))
    members = {} if by is None else split(rows, by)
    for name, policy in fixed.items():
        with blaming(name):
            candidates.add(name, policy)
    names = Names(rows.layout.entry_names if rows.layout else (), candidates.labels)
    number = int(np.random.default_rng(seed).integers(2**63))
    problem = Problem(rows.sample(), candidates.action_space, discount, number, names, rows.may_be_amounts)
    with progress(shown, (len(fixed) + 1) * (len(members) + 1), "Evaluating", " policies") as bar:
        judged, logged = _judge(problem, candidates, candidates.policies, baseline, 1, bar.update)
        groups = {
            label: _group(problem, some, candidates, baseline, len(members), bar.update)
            for label, some in members.items()
        }
    judged = {name: row._replace(notes=[*row.notes, *candidates.notes[name]]) for name, row in judged.items()}
    return Report(judged, baseline, _heading(problem, len(log)), logged, by, groups)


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
        return 0.0 if log.terminations.all() else None
    gamma = check_range("gamma", 0.99 if gamma is None else gamma, 0, 1)
    if gamma == 1 and not log.terminations.any():
        raise ValueError("gamma is 1 and no episode terminates, so returns are endless. Use metric='reward_per_step'.")
    return gamma


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This concerns the policy {name!r}.")
        raise


def _judge(
    problem: Problem,
    candidates: Candidates,
    distributions: dict[str, PolicyAt],
    baseline: str | None,
    n_reports: int,
    tick: Callable[[], object],
) -> tuple[dict[str, Row], Result]:
    """The candidates' rows, and the logged policy's result."""
    from sb3_tdac.evaluation.intervals.assess import Assessor  # scikit-learn is slow to import.

    assess, found, n_rows = Assessor(problem), {}, problem.sample.n_rows
    for name, policy_at in distributions.items():
        with blaming(name):
            one = assess(policy_at)
        found[name] = one._replace(warnings=[*candidates.warnings[name], *one.warnings])
        tick()
    logged = assess.logged()
    tick()
    # The logged policy has every row, so a candidate that has too few says so itself.
    shared = [*candidates.rows.warnings(), *(doubt for doubt in logged.warnings if doubt.kind != "few_rows")]
    rows = judge(found, logged if baseline is None else found[baseline], shared, n_rows, n_reports)
    graded = [_GRADED + _UNGRADE * bool(candidates.rows.layout)]
    rows = {name: row._replace(notes=[*row.notes, *graded * found[name].graded]) for name, row in rows.items()}
    own = [*candidates.rows.warnings(), *logged.warnings]
    if baseline is None:
        return rows, as_baseline(logged, own)
    inherited = [doubt.about(baseline, f"Of the baseline {baseline!r}: ") for doubt in found[baseline].warnings]
    return rows, compared(logged, found[baseline], own + inherited, MISS / n_reports / len(found), n_rows).result


def _group(
    whole: Problem,
    rows: np.ndarray,
    candidates: Candidates,
    baseline: str | None,
    n_groups: int,
    tick: Callable[[], object],
) -> Report:
    """The policies are asked as for the whole log, so one that ranks the rows still ranks them all."""
    sample, places = whole.sample.take(rows)
    if sample.n_rows < LEAST_ROWS or not sample.weights[sample.starts].any():
        doubt = Doubt(f"The group has {_count(sample.n_rows, 'transition')}, too few for any interval.", "few_rows")
        unknown = Result(np.nan, (-np.inf, np.inf), np.nan, (-np.inf, np.inf), "unclear", 0.0, [doubt])
        return Report(dict.fromkeys(candidates.policies, Row(unknown)), baseline, Heading("No value", ""), unknown)
    problem = replace(whole, sample=sample)
    distributions: dict[str, Any] = {
        name: lambda some, own=own: own(places[some]) for name, own in candidates.policies.items()
    }
    judged, logged = _judge(problem, candidates, distributions, baseline, n_groups, tick)
    return Report(judged, baseline, _heading(problem, sample.n_rows), logged)


def _heading(problem: Problem, n_logged: int) -> Heading:
    """What the values are, and what they rest on."""
    n_rows, n_starts, units = problem.sample.n_rows, len(problem.sample.starts), problem.units
    kind = "episode" if units.count == n_starts else "cluster"
    independent = _count(units.count, kind) if units.are_clusters else f"{units.count} stretches"
    if problem.sample.terminations.all():
        clusters = f", in {independent} that count as independent" * (units.count < n_rows)
        return Heading("Reward per decision", f"over {n_rows:,} one-off decisions{clusters}.")
    starts = (
        "every logged observation" if n_starts == n_rows else f"the first observation of {_count(n_starts, 'episode')}"
    )
    metric = "Reward per step" if problem.gamma is None else f"Discounted value (gamma {problem.gamma:g})"
    basis = "in the long run" if problem.gamma is None else f"from {starts}"
    left_out = f" {n_logged - n_rows:,} rows that only cross an automatic reset are left out." * (n_rows < n_logged)
    return Heading(metric, f"{basis}.\n{n_rows:,} transitions, in {independent} that count as independent.{left_out}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
