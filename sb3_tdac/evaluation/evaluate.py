"""``evaluate_policies``."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.errors import Doubt, check_choice, check_flag, check_range
from sb3_tdac.evaluation.candidates import Candidates, LogRows
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, Names, PolicyAt, Problem
from sb3_tdac.evaluation.report import Heading, Report, counted, progress
from sb3_tdac.evaluation.verdicts import ALPHA, Finding, Row, blaming, check_policies, judge, unknown
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.policy import as_fixed

_GRADED = "Its action rises or falls steadily with the state, so it is taken for an amount, and neighbours for alike."
_UNGRADE = " If the numbers only name things, pass action_type='label' to from_dataframe."

MOST_GROUPS = 64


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
    if not isinstance(log, Transitions):
        raise TypeError(
            f"The log is a {type(log).__name__}. Make a Transitions of it, with Transitions.from_dataframe."
        )
    check_policies(policies, baseline)
    discount = _discount(gamma, metric, log)
    shown = check_flag("progress_bar", progress_bar)
    fixed = {}
    for name, policy in policies.items():
        with blaming(name):
            fixed[name] = as_fixed(policy)
    candidates = Candidates(rows := LogRows(log, list(fixed.values())))
    members = {} if by is None else _split(rows, by)
    for name, policy in fixed.items():
        with blaming(name):
            candidates.add(name, policy)
    names = Names(rows.layout.entry_names if rows.layout else (), candidates.labels)
    number = int(np.random.default_rng(seed).integers(2**63))
    problem = Problem(rows.sample(), candidates.action_space, discount, number, names, rows.may_be_amounts)
    with progress(shown, (len(fixed) + 1) * (len(members) + 1), "Evaluating", " policies") as bar:
        judged = _judge(problem, candidates, candidates.policies, baseline, 1, bar.update)
        groups = {
            label: _group(problem, some, candidates, baseline, len(members), bar.update)
            for label, some in members.items()
        }
    return Report(judged, baseline, _heading(problem, len(log)), by, groups)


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


def _judge(
    problem: Problem,
    candidates: Candidates,
    policies: dict[str, PolicyAt],
    baseline: str | None,
    n_reports: int,
    tick: Callable[[], object],
) -> dict[Any, Row]:
    """:param n_reports: How many share the chance of a wrong verdict. Only the whole log's has the notes."""
    from sb3_tdac.evaluation.intervals.assess import Assessor  # scikit-learn is slow to import.

    assess = Assessor(problem)
    findings: dict[Any, Finding] = {}
    for name, policy_at in policies.items():
        with blaming(name):
            found = assess(policy_at)
        notes = list(candidates.notes[name]) if policies is candidates.policies else []
        if found.graded:
            notes.insert(0, _GRADED + _UNGRADE if candidates.rows.layout else _GRADED)
        findings[name] = Finding(found, [*candidates.warnings[name], *found.warnings], notes)
        tick()
    logged = assess.logged()
    tick()
    # The logged policy has every row, so a candidate that has too few says so itself.
    shared = [*candidates.rows.warnings(), *(doubt for doubt in logged.warnings if doubt.kind != "few_rows")]
    findings[None] = Finding(logged, [doubt for doubt in logged.warnings if doubt.kind == "few_rows"])
    n_candidates = max(len(policies.keys() - {baseline}), 1)
    return judge(findings, baseline, shared, problem.sample.n_rows, ALPHA / n_reports / n_candidates)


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
        doubt = Doubt(f"The group has {counted(sample.n_rows, 'transition')}, too few for any interval.", "few_rows")
        return Report(dict.fromkeys([*candidates.policies, None], unknown(doubt)), baseline, Heading("No value", ""))
    problem = replace(whole, sample=sample)
    policies: dict[str, Any] = {
        name: lambda some, own=own: own(places[some]) for name, own in candidates.policies.items()
    }
    judged = _judge(problem, candidates, policies, baseline, n_groups, tick)
    return Report(judged, baseline, _heading(problem, sample.n_rows))


def _heading(problem: Problem, n_logged: int) -> Heading:
    """What the values are, and what they rest on."""
    n_rows = problem.sample.n_rows
    n_starts = len(problem.sample.starts)
    units = problem.units
    kind = "episode" if units.count == n_starts else "cluster"
    independent = counted(units.count, kind) if units.are_clusters else f"{units.count} stretches"
    if problem.sample.terminations.all():
        clusters = f", in {independent} that count as independent" if units.count < n_rows else ""
        return Heading("Reward per decision", f"over {n_rows:,} one-off decisions{clusters}.")
    starts = (
        "every logged observation" if n_starts == n_rows else f"the first observation of {counted(n_starts, 'episode')}"
    )
    metric = "Reward per step" if problem.gamma is None else f"Discounted value (gamma {problem.gamma:g})"
    basis = "in the long run" if problem.gamma is None else f"from {starts}"
    left_out = (
        f" {n_logged - n_rows:,} rows that only cross an automatic reset are left out." if n_rows < n_logged else ""
    )
    return Heading(metric, f"{basis}.\n{n_rows:,} transitions, in {independent} that count as independent.{left_out}")


def _split(rows: LogRows, by: str | int) -> dict[Any, np.ndarray]:
    """The rows of each group. An episode stays whole, in the group of its first row."""
    import pandas as pd  # It is slow to import.

    starts = rows.history.steps.starts | (np.diff(rows.history.steps.streams, prepend=-1) != 0)
    codes, labels = pd.factorize(_column(rows, by)[starts], sort=True)
    if len(labels) > MOST_GROUPS:
        raise ValueError(
            f"Column {by!r} has {len(labels):,} different values, but by= reports at most {MOST_GROUPS} groups. Add a "
            "column of bands to the observation, such as pd.qcut(column, 4), and name that."
        )
    if starts.sum() == 1:
        raise ValueError("The log is one history, which by= cannot split. Name its episodes, or leave out by.")
    of_row = codes[starts.cumsum() - 1]
    return {label: np.flatnonzero(of_row == code) for code, label in enumerate(labels.tolist())}


def _column(rows: LogRows, by: str | int) -> Any:
    from sb3_tdac.logs.frames import to_frame

    steps = rows.history.steps
    space = rows.observation_space
    if rows.layout is not None:
        columns = dict(to_frame(rows.layout, steps.observations).items())
    else:
        named = steps.observations if isinstance(space, spaces.Dict) else {}
        columns = {name: part.ravel() for name, part in named.items() if part.size == len(rows)}
        if not named:
            columns = dict(enumerate(steps.observations.reshape(len(rows), -1).T))
    columns |= {name: column for name, column in (steps.infos or {}).items() if name not in columns}
    if not isinstance(by, str | int) or by not in columns:
        raise ValueError(
            f"by is {by!r}, but the log has only the columns {list(columns)[:40]}. Use one of those, or add the column "
            "to the observation when you make the log."
        )
    return columns[by]
