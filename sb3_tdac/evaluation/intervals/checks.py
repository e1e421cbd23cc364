"""Reasons to distrust a value: tests of the log's support, and against importance weighting."""

from itertools import pairwise

import numpy as np
from gymnasium import spaces
from sklearn.tree import DecisionTreeClassifier

from sb3_tdac.core.errors import Doubt
from sb3_tdac.evaluation.intervals.fixed_point import Fit
from sb3_tdac.evaluation.intervals.sample import Problem, some
from sb3_tdac.evaluation.intervals.targets import Target, calibrated
from sb3_tdac.logs.support import ActionRegion, spread_of

FALSE_ALARMS = 0.001  # of each test, on a log that meets the assumptions
WINDOWS = (1, 4, 32)  # numbers of steps for which a row's history is followed
LEAST_MISMATCH = 0.02  # of the ratios' mean
AFTER_EFFECTS = (
    "Earlier actions predict later rewards in a way that the observations do not explain, which would move this value "
    "by about {:+.3g}. An action has a delayed effect, or was chosen by a lasting trait. Add columns that show it, "
    "such as the last action, the number of recent ones, or the average reward so far."
)
MEMORY = (
    "The returns of the logged episodes differ by {:+.3g} from what their single steps imply, so the observations "
    "leave out something that matters. If it is a lasting trait, add columns that sum up the past, such as tenure or "
    "recent averages. If it is a season or a trend, add that, or take it out of the rewards."
)

LEAST_SHARE = 0.001  # of the policy's steps, for a hole to matter
MOST_GUESSED = 0.05  # of its steps, that may lie beyond the log, or in a hole that chance could have left
LEAST_MISSED = 5  # rows that even the rarest action would have had, for a hole to be no accident
CHANCE_OF_NEAR = 0.05
SHORTEST_RUN = 12  # rows
OUTLYING = 5  # times the fifth longest run
NEAR = 0.25  # standard deviations, for two amounts to be alike
OUTSIDE = 1.5  # times the distance within which an action is like the logged ones
FIX = "so its value there is a guess. Keep the policy to what was logged, or log more exploration there."


def check_propensities(problem: Problem, target: Target, fit: Fit) -> list[Doubt]:
    """True propensities give ratios of mean 1, and for one-off decisions a weighted mean reward near the value."""
    sample = problem.sample
    units = problem.units
    if sample.log_propensities is None or not target.exact or not target.ratios.any():
        return []
    shares = sample.weights / sample.weights.sum()
    weighted = shares * target.ratios
    excess = _beyond_chance(problem, (weighted - shares).sum(), units.add_up(weighted - shares), LEAST_MISMATCH)
    if excess:
        text = (
            f"The policy's chances of the logged actions average {1 + excess:.3g} times the propensities, and not 1. "
            "Either the propensities are wrong, or the policy often takes actions that are rare or absent in the data. "
            "Check that each is the chance of its own row's action, or leave them out to have them fitted."
        )
        return [Doubt(text, "propensities", abs(excess) * problem.horizon * sample.rewards.std())]
    if not sample.terminations.all() or not sample.starts_are_rows:
        return []
    plain = weighted @ sample.rewards / weighted.sum()
    influences = units.add_up(weighted * (sample.rewards - plain)) / weighted.sum() - fit.influences
    shift = _beyond_chance(problem, plain - fit.value, influences, _least(problem, fit))
    text = (
        f"The logged propensities contradict this value: plain weighting by them gives {plain:.4g}. They are probably "
        "not the chances with which the actions were really chosen. Check them, or leave them out to have them fitted."
    )
    return [Doubt(text, "propensities", abs(shift))] if shift else []


def check_memory(problem: Problem, ratios: np.ndarray, fit: Fit, drift: float, text: str) -> list[Doubt]:
    """
    If an observation holds all that matters of the past, a TD error has mean 0 whatever came before. So the value must
    not move when each row is weighted by the ratios of the steps that really led to it, in place of its fitted visits.

    :param drift: Features that miss something move it too, so a shift of about this size is put down to them.
    """
    sample = problem.sample
    shifts = [0.0]
    least = max(_least(problem, fit), 2 * drift)
    # The weights that follow a history for `lag` steps are `fresh + carried * the fitted weight, lag rows before`.
    carried = ratios * problem.passed_on(np.ones(sample.n_rows)) * sample.weights
    lag = 1
    fresh = np.where(np.roll(sample.continues, 1), 0, fit.weights)
    if problem.gamma is not None and sample.starts_are_rows:
        fresh[sample.starts] = sample.start_shares * ratios[sample.starts]
    while lag <= max(WINDOWS) and sample.continues.any():
        if lag in WINDOWS:
            influences = (fresh + carried * np.roll(fit.weights, lag) - fit.weights) * fit.td_errors
            shifts.append(_beyond_chance(problem, influences.sum(), problem.units.add_up(influences), least))
        fresh = fresh + carried * np.roll(fresh, lag)
        carried = carried * np.roll(carried, lag)
        lag = 2 * lag
    shift = max(shifts, key=abs)
    return [Doubt(text.format(shift), "memory", abs(shift))] if shift else []


def _least(problem: Problem, fit: Fit) -> float:
    """A smaller shift does not matter, even if it is real."""
    return max(problem.units.noise(fit.influences).error, 10 * problem.resolution)


def _beyond_chance(problem: Problem, shift: float, influences: np.ndarray, least: float) -> float:
    return float(shift) if abs(shift) > max(problem.units.noise(influences).half_width(FALSE_ALARMS), least) else 0.0


def check_support(problem: Problem, target: Target, predicted: np.ndarray, weights: np.ndarray) -> list[Doubt]:
    """The most specific finding, if there is one. ``weights`` are the rows', and ``predicted`` the logger's actions."""
    visits = _visits(problem, weights)
    found = _never_logged(problem, target, visits) or _hole(problem, target, predicted, visits)
    found = found or _new_combination(problem, target, visits) or _beyond_the_log(problem, weights.clip(0))
    return [found] if found else []


def _visits(problem: Problem, weights: np.ndarray) -> np.ndarray:
    """Each row's share of the policy's steps, whatever its action: what starts there, or comes from before."""
    sample = problem.sample
    visits = problem.passed_on(weights.clip(0))
    rows = sample.starts if sample.starts_are_rows else slice(None)
    visits[rows] += (1.0 if problem.gamma is not None else max(1 - visits.sum(), 1e-9)) / len(visits[rows])
    return visits / visits.sum()


def _guess(problem: Problem, share: float, kind: str, text: str) -> Doubt:
    return Doubt(text, kind, share * problem.horizon * float(np.ptp(problem.sample.rewards)))


def _never_logged(problem: Problem, target: Target, visits: np.ndarray) -> Doubt | None:
    wanted = target.drawn[:, 0]
    absent = ~np.isin(wanted, problem.sample.actions[:, 0])
    if not isinstance(problem.action_space, spaces.Discrete) or (share := visits[absent].sum()) < LEAST_SHARE:
        return None
    text = (
        f"The policy takes action {problem.names.action(_commonest(wanted[absent]))}, which the log never shows. "
        f"In {_percent(share)} of its steps its action is rare or absent in the data, {FIX}"
    )
    return _guess(problem, share, "unsupported", text)


def _new_combination(problem: Problem, target: Target, visits: np.ndarray) -> Doubt | None:
    logged = problem.sample.actions
    if logged.shape[1] == 1:
        return None
    distances = ActionRegion(logged, problem.generator()).distances(target.drawn)
    if (share := visits[distances > OUTSIDE].sum()) <= MOST_GUESSED:
        return None
    example = ", ".join(f"{amount:.3g}" for amount in target.drawn[distances.argmax()])
    text = (
        f"The log never shows amounts together as the policy takes them, such as ({example}). Its own may keep to a "
        f"fixed sum, or exclude each other. That holds for {_percent(share)} of the policy's steps, {FIX}"
    )
    return _guess(problem, share, "unsupported", text)


def _hole(problem: Problem, target: Target, predicted: np.ndarray, visits: np.ndarray) -> Doubt | None:
    """
    Mark the rows in which the log did as the policy would, and sort them by how likely that seemed. Wherever it had a
    chance the marks are scattered, so a run of rows without one, far longer than any other such run, is a hole.
    """
    space = problem.action_space
    logged = problem.sample.actions
    drawn = target.drawn
    if listed := isinstance(space, spaces.Discrete):
        tolerance = 0 if target.exact else 1
        scores = np.take_along_axis(predicted, drawn - space.start, 1)
        marks = np.abs(drawn - logged) <= tolerance
    else:
        scores = -np.abs(drawn - predicted)
        marks = np.abs(drawn - logged) <= NEAR * spread_of(logged)
    firsts, choice_of_row = _choices(problem)
    shuffled = problem.generator().permutation(firsts)  # which breaks the ties
    for score, marked in zip(scores.T, marks.T, strict=True):
        run = _outlying_run(shuffled[np.argsort(score[shuffled], kind="stable")], marked)
        rows = np.flatnonzero(np.isin(choice_of_row, choice_of_row[run]))
        share = visits[rows].sum()
        if share > MOST_GUESSED or (share >= LEAST_SHARE and len(run) * _rarest(problem, predicted) >= LEAST_MISSED):
            action = _commonest(drawn[rows, 0]) if listed else None
            asked = np.flatnonzero(drawn[:, 0] == action) if listed else np.arange(len(drawn))
            what = "a similar action" if action is None else f"action {problem.names.action(action)}"
            fact = f"The log keeps {what} for certain states, and the policy takes it in others"
            if where := _describe(problem, asked, marked, rows):
                fact = f"The log never shows {what} {where}"
            text = f"{fact}. In {_percent(share)} of its steps or more its action is rare or absent in the data, {FIX}"
            return _guess(problem, share, "unsupported", text)
    return None


def _choices(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each of the logger's choices, and each row's choice. A trial may choose once for a cluster."""
    sample = problem.sample
    _, firsts, clusters = np.unique(sample.clusters, return_index=True, return_inverse=True)
    by_cluster = np.ptp(sample.actions, axis=0).any() and (sample.actions == sample.actions[firsts[clusters]]).all()
    return (firsts, clusters) if by_cluster else (np.arange(sample.n_rows),) * 2


def _rarest(problem: Problem, predicted: np.ndarray) -> float:
    """About the least chance with which an action was tried. Exploration leaves small holes, by accident."""
    if not isinstance(space := problem.action_space, spaces.Discrete):
        return CHANCE_OF_NEAR
    if (logged := problem.sample.log_propensities) is not None:
        return float(np.exp(np.quantile(logged, 0.02)))
    taken = problem.sample.actions[:, 0].astype(np.int64) - space.start
    return float(np.quantile(calibrated(predicted, np.ones_like(predicted), taken), 0.02))


def _outlying_run(order: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The rows of the longest run, or none. Where marks are too few to compare runs, the sample size is warned of."""
    edges = np.concatenate([[-1], np.flatnonzero(marks[order]), [len(order)]])
    lengths = np.diff(edges) - 1
    longest = int(lengths.argmax())
    usual = np.sort(lengths)[-5] if len(lengths) >= 5 else 0
    if 1 < len(lengths) <= 2 * OUTLYING or lengths[longest] < max(OUTLYING * usual, SHORTEST_RUN):
        return order[:0]
    return order[edges[longest] + 1 : edges[longest + 1]]


def _describe(problem: Problem, asked: np.ndarray, marks: np.ndarray, hole: np.ndarray) -> str | None:
    """Where the hole is, if a few thresholds describe most of it."""
    asked = some(asked, 20_000, problem.generator())
    states = problem.sample.states[asked].clip(-1e30, 1e30)
    inside = np.isin(asked, hole)
    tree = DecisionTreeClassifier(max_leaf_nodes=4, random_state=0).fit(states, marks[asked])
    leaves = tree.apply(states)
    leaf = leaves == np.bincount(leaves, inside).argmax()
    if marks[asked][leaf].any() or 2 * inside[leaf].sum() < inside.sum():
        return None
    path = tree.decision_path(states[leaf][:1]).indices
    limits = []
    for node, child in pairwise(path):
        column = states[leaf, tree.tree_.feature[node]]
        side = (
            f"at most {column.max():.4g}" if child == tree.tree_.children_left[node] else f"at least {column.min():.4g}"
        )
        limits.append(f" and {problem.names.column(tree.tree_.feature[node])} is {side}")
    return "where the policy takes it" + "".join(dict.fromkeys(limits))


def _beyond_the_log(problem: Problem, weights: np.ndarray) -> Doubt | None:
    """A column that only grows, such as a tenure, leaves the logged range if the horizon is longer than the log."""
    sample = problem.sample
    counted = (sample.weights > 0)[:, None]
    following = sample.points[sample.n_rows : 2 * sample.n_rows]
    low = sample.states.min(0, where=counted, initial=np.inf)
    high = sample.states.max(0, where=counted, initial=-np.inf)
    later = (
        weights * ~sample.terminations * (1 if problem.gamma is None else problem.gamma) / max(weights.sum(), 1e-300)
    )
    shares = np.array([later @ (following < low), later @ (following > high)])
    side, column = map(int, np.unravel_index(shares.argmax(), shares.shape))
    if (share := shares.max()) <= MOST_GUESSED:
        return None
    text = (
        f"In {_percent(share)} of the policy's steps, {problem.names.column(column)} would be "
        f"{('below', 'above')[side]} {(low, high)[side][column]:.4g}, which is beyond the log, so its value there is a "
        "guess. Use a lower gamma or a longer log, or cap the column at a value past which it makes no difference."
    )
    return _guess(problem, share, "beyond_log", text)


def _commonest(actions: np.ndarray) -> int:
    distinct, counts = np.unique(actions, return_counts=True)
    return int(distinct[counts.argmax()])


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{100 * share:.1g}%"
