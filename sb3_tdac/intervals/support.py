"""Whether the log can speak for what a policy does, in the states that the policy visits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sb3_tdac.intervals.actions import ListedActions, Target
from sb3_tdac.intervals.design import Design
from sb3_tdac.intervals.fixed_point import Fit, Problem
from sb3_tdac.intervals.habits import Habits
from sb3_tdac.intervals.holes import Hole, find_holes
from sb3_tdac.intervals.sample import some_rows
from sb3_tdac.intervals.segments import within

LEAST_SHARE = 0.001  # of the policy's steps, for a hole to matter
MOST_THIN = 0.05  # of its steps, at which the log says less than one row would
SEARCHED_NUMBERS = 2**19
NEAR = 0.25  # standard deviations, for two continuous actions to be alike
CHANCE_OF_NEAR = 0.05
LEAST_MISSED = 4  # rows that even the rarest action would have had, for a hole to be no accident
FIX = "so its value there is a guess. Keep the policy to what was logged, or log more exploration there."


class Names(NamedTuple):
    """Words for messages: a label for each column and for each Discrete action. Left empty, they are numbered."""

    columns: Sequence[str] = ()
    actions: Sequence[object] = ()


class _Steps(NamedTuple):
    """The starts and the next states, what the policy does there, and their shares of its steps."""

    states: np.ndarray
    drawn: np.ndarray
    shares: np.ndarray


class Guess(NamedTuple):
    """The share of a policy's steps for which the log cannot speak, and a warning that says where."""

    share: float
    warning: str


def unsupported(
    problem: Problem,
    design: Design,
    habits: Habits,
    target: Target,
    fit: Fit,
    names: Names,
    generator: np.random.Generator,
) -> Guess | None:
    """The most specific finding, if there is one."""
    steps = _steps(problem, target, fit)
    return (
        _never_logged(problem, target, steps, names)
        or _in_a_hole(problem, design, target, steps, names, generator)
        or _against_habit(problem, design, habits, target, steps, names)
        or _beyond_the_log(problem, steps, names)
        or _thinly_logged(design, target, steps, generator)
    )


def _steps(problem: Problem, target: Target, fit: Fit) -> _Steps:
    sample, visits = problem.sample, fit.weights.clip(0)
    visits = visits / visits.sum() if visits.any() else np.full(len(visits), 1 / len(visits))
    later = visits * ~sample.terminations * (1 if problem.gamma is None else problem.gamma)
    shares = np.concatenate([sample.start_shares * max(1 - later.sum(), 0), later])
    drawn = np.concatenate([target.first.drawn, target.following.drawn])
    return _Steps(np.concatenate([sample.starts, sample.next_states]), drawn, shares)


def _action_name(actions: ListedActions, index: int, names: Names) -> str:
    return repr(names.actions[index]) if names.actions else str(index + actions.start)


def _never_logged(problem: Problem, target: Target, steps: _Steps, names: Names) -> Guess | None:
    actions = problem.actions
    if not isinstance(actions, ListedActions):
        return None
    absent = np.flatnonzero(np.bincount(actions.nearest(problem.sample.actions), minlength=actions.size) == 0)
    live = np.concatenate([np.ones(len(target.first.codes), bool), ~problem.sample.terminations])
    chances = np.concatenate([target.first.codes[:, absent], target.following.codes[:, absent]])[live]
    shares = np.maximum(steps.shares[live] @ chances, chances.mean(axis=0))
    if shares.sum() < LEAST_SHARE and not (chances >= 0.5).any():
        return None
    return Guess(
        shares.sum(),
        f"The policy takes action {_action_name(actions, absent[shares.argmax()], names)}, which the log never shows. "
        f"In {_percent(shares.sum())} of its steps its action is rare or absent in the data, {FIX}",
    )


def _in_a_hole(
    problem: Problem, design: Design, target: Target, steps: _Steps, names: Names, generator: np.random.Generator
) -> Guess | None:
    sample, found = problem.sample, []
    rows = generator.permutation(some_rows(len(sample.rewards), SEARCHED_NUMBERS // sample.states.shape[1], generator))
    states, logged, wanted = sample.states[rows], sample.actions[rows], target.drawn[rows]
    for what, wants, marks in _questions(problem, logged, wanted, names):
        asked = wants(wanted)
        for hole in find_holes(states[asked], marks[asked]):
            share = steps.shares[within(hole.bounds, steps.states) & wants(steps.drawn)].sum()
            if share > MOST_THIN or (share >= LEAST_SHARE and not _may_be_chance(problem, design, hole.n_rows)):
                found.append((share, what, hole))
    if not found:
        return None
    share, what, hole = max(found, key=lambda entry: entry[0])
    return Guess(
        share,
        f"The log never shows {what} where the policy takes it{_describe(hole, names)}. In {_percent(share)} of its "
        f"steps or more its action is rare or absent in the data, {FIX}",
    )


def _may_be_chance(problem: Problem, design: Design, n_rows: int) -> bool:
    """Exploration leaves small holes by chance, and the rows round them speak for them."""
    chance = design.rarest_chance if isinstance(problem.actions, ListedActions) else CHANCE_OF_NEAR
    return n_rows * chance < LEAST_MISSED


def _against_habit(
    problem: Problem, design: Design, habits: Habits, target: Target, steps: _Steps, names: Names
) -> Guess | None:
    if not isinstance(actions := problem.actions, ListedActions):
        return None
    wanted, found = actions.nearest(target.drawn), []
    picks = steps.shares.cumsum().searchsorted(np.linspace(0, 1, 4002)[1:-1])
    for action in np.unique(wanted):
        if hole := habits.hole(action, wanted == action):
            share = float(np.mean(hole[1](steps.states[picks]) & (actions.nearest(steps.drawn[picks]) == action)))
            # The score was fitted to these rows, so it gathers the gaps that chance leaves.
            if share >= LEAST_SHARE and not _may_be_chance(problem, design, hole[0] // 3):
                found.append((share, action))
    if not found:
        return None
    share, action = max(found)
    return Guess(
        share,
        f"The log keeps action {_action_name(actions, action, names)} for certain states, and the policy takes it in "
        f"others. In {_percent(share)} of its steps or more its action is rare or absent in the data, {FIX}",
    )


def _beyond_the_log(problem: Problem, steps: _Steps, names: Names) -> Guess | None:
    """A column that only grows, such as a tenure, leaves the logged range if the horizon is longer than the log."""
    sample, (low, high) = problem.sample, problem.sample.state_range()
    later = steps.shares[len(sample.starts) :]
    shares = np.array([later @ (sample.next_states < low), later @ (sample.next_states > high)])
    side, column = map(int, np.unravel_index(shares.argmax(), shares.shape))
    if (share := shares.max()) <= MOST_THIN:
        return None
    return Guess(
        share,
        f"In {_percent(share)} of the policy's steps, {_column_name(column, names)} would be "
        f"{('below', 'above')[side]} {(low, high)[side][column]:.4g}, which is beyond the log, so its value there is a "
        "guess. Use a lower gamma or a longer log, or cap the column at a value past which it makes no difference.",
    )


def _column_name(column: int, names: Names) -> str:
    return names.columns[column] if names.columns else f"column {column}"


def _questions(
    problem: Problem, logged: np.ndarray, wanted: np.ndarray, names: Names
) -> Iterator[tuple[str, Callable[[np.ndarray], np.ndarray], np.ndarray]]:
    """A kind of action in words, a test for it, and the rows in which the log did as the policy would."""
    actions = problem.actions
    if isinstance(actions, ListedActions):
        for value in np.unique(wanted):
            name = _action_name(actions, value - actions.start, names)
            yield f"action {name}", lambda drawn, value=value: drawn[:, 0] == value, logged[:, 0] == value  # type: ignore[misc]
        return
    for component, near in enumerate(NEAR * logged.std(axis=0) + 1e-6 * np.abs(logged).max(axis=0)):
        alike = np.abs(logged[:, component] - wanted[:, component]) <= near
        yield "a similar action", lambda drawn: np.ones(len(drawn), bool), alike


def _describe(hole: Hole, names: Names) -> str:
    parts = []
    for column, (low, high) in hole.bounds.items():
        edges = [("at least", low), ("at most", high)] if low < high else [("", low)]
        limits = [f"{word} {edge:.4g}".strip() for word, edge in edges if np.isfinite(edge)]
        if limits:
            parts.append(f"{_column_name(column, names)} is {' and '.join(limits)}")
    return "".join(f" and {part}" for part in parts)


def _thinly_logged(design: Design, target: Target, steps: _Steps, generator: np.random.Generator) -> Guess | None:
    """A leverage above 1, which no logged row can have, marks a state and action that the fit extrapolates to."""
    picks, n_starts = np.sort(generator.choice(len(steps.shares), 1000, p=steps.shares)), len(target.first.codes)
    first, later = picks[picks < n_starts], picks[picks >= n_starts] - n_starts
    codes = np.concatenate([target.first.codes[first], target.following.codes[later]])
    if (share := float(np.mean(design.leverages(steps.states[picks], codes) > 1))) <= MOST_THIN:
        return None
    return Guess(
        share,
        f"In {_percent(share)} of the policy's steps, its action in such a state is rare or absent in the data, {FIX}",
    )


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{100 * share:.1g}%"
