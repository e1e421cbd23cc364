"""A found policy beside its baseline, for a reader who knows the task and not the method."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.comparison.plots import COLOURS, new_figure
from sb3_tdac.core.spaces import ActionRows, bounds
from sb3_tdac.evaluation.report import Report
from sb3_tdac.evaluation.runners import Budget, EnvRunner, OutOfBudget, make
from sb3_tdac.evaluation.verdicts import Result, unit_of_limits
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.search.recipes import SearchTask
from tdac_envs.vectors import parts_of

BASELINE, FOUND = "baseline", "found"
MOST_STEPS, MOST_SECONDS = 8000, 2.0  # for each policy
MOST_FOLLOWED = 200  # steps of one scenario
N_BINS, FEWEST_VISITS = 24, 5
MOST_LABELS = len(COLOURS)  # A choice with more values is drawn by its median.
MOST_NUMBERS = 256  # of an observation that are considered for an axis
_LOOKS = (BASELINE, "#777777"), (FOUND, COLOURS[0])
_TITLES = {"better": "is better than", "worse": "is worse than", "unclear": "is not shown to be better than"}


class Visits(NamedTuple):
    """:param rewards: Those of the first episode, if the steps are a simulator's."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray | None = None


def draw(
    task: SearchTask,
    model: Any,
    report: Report,
    curve: np.ndarray,
    names: Sequence[str] | None,
    choices: Sequence[str] | None,
) -> Any:
    with make(task.make_env) as env:
        labels = _labels(env.observation_space, env.action_space, names)
        head = EnvRunner(env, task.goal).head
    both = [_visits(policy, task) for policy in (task.baseline, model)]
    n_seen = len(labels) - len(head)
    pairs = _telling_pairs(both[1])
    seen, chosen = pairs[0]
    figure, grid = new_figure(1 if both[0].rewards is None else 2, 3, size=(3.9, 3.5))
    values = _names_of_values(head[chosen], choices)
    for axes, visits, (name, _), pair in zip(grid[0], both, _LOOKS, pairs * 2, strict=False):
        if values:
            _draw_shares(axes, visits, seen, chosen, values)
            _label(axes, f"What the {name} policy chooses", labels[seen], f"share of {labels[n_seen + chosen]}")
        else:
            _draw_amounts(axes, both, *pair)
            _label(axes, "What each does (the median, and 8 times in 10)", labels[pair[0]], labels[n_seen + pair[1]])
    result = report[FOUND]
    if both[0].rewards is not None:
        _draw_scenario(grid[1, :2], both, seen, labels[seen])
        _draw_numbers(grid[1, 2], report.numbers(BASELINE), report.numbers(FOUND), unit_of_limits(task.goal))
    if np.isnan(result.gain):
        grid[0, 2].remove()
        figure.suptitle("The policy found has no verdict")
    else:
        _draw_gain(grid[0, 2], result, curve, task.goal.per)
        figure.suptitle(_headline(result, task.goal.per), parse_math=False)
    return figure


def _headline(result: Result, per: str) -> str:
    low, high = result.gain_interval
    text = f"The policy found {_TITLES[result.verdict]} the baseline: {result.gain:+.3g} per {per}"
    text += f" ({low:+.3g} to {high:+.3g})"
    if abs(base := result.value - result.gain) > abs(result.gain) / 100:
        text += f", or {result.gain / abs(base):+.1%}"
    return f"{text}, with a warning" if result.warnings else text


def _visits(policy: Any, task: SearchTask) -> Visits:
    """A log's are given."""
    if isinstance(policy, Visits):
        return policy
    with make(task.make_env) as env:
        runner = EnvRunner(env, task.goal)
        player = runner.player(policy)
        player.chooser = None  # Machine code leaves no trace.
        trace: list[tuple] = []
        runner.trace = trace
        with suppress(OutOfBudget), runner.within(Budget(MOST_SECONDS, failures=[])):
            runner.run(player, Scenarios(1, 1, MOST_STEPS, True))
    seen, actions, rewards, episodes = zip(*trace, strict=True)
    parts = (one.values() if isinstance(one, dict) else [one] for one in seen)
    rows = [np.concatenate(list(map(np.ravel, one)))[:MOST_NUMBERS] for one in parts]
    taken = ActionRows(env.action_space).rows(np.concatenate(actions))
    return Visits(np.array(rows, float), taken, np.array(rewards[: min(episodes.count(0), MOST_FOLLOWED)]))


def _labels(seen: spaces.Space, chosen: spaces.Space, names: Sequence[str] | None) -> list[str]:
    labels = []
    for word, space in ("observation", seen), ("action", chosen):
        parts = parts_of(space)
        keys = list(space) if isinstance(space, spaces.Dict) else [f"{word} {i}" for i in range(len(parts))]
        for key, part in zip([word] if parts[0] is space else keys, parts, strict=True):
            size = len(bounds(part)[0])
            labels += [f"{key}[{i}]" if size > 1 else str(key) for i in range(size)]
    return _given("names", names, labels)


def _names_of_values(component: np.void, choices: Sequence[str] | None) -> dict[float, str]:
    """Empty for an amount, and for a choice among many."""
    values = range(int(component["low"]), int(component["low"] + component["n_values"]))
    if not 0 < len(values) <= MOST_LABELS:
        return {}
    return dict(zip(values, _given("choices", choices, list(map(str, values))), strict=True))


def _given(argument: str, names: Sequence[str] | None, usual: list[str]) -> list[str]:
    if names is not None and (isinstance(names, str) or len(names) != len(usual)):
        raise ValueError(f"{argument} is {names!r:.80}, which does not fit. Give one for each of {usual!s:.300}.")
    return usual if names is None else list(map(str, names))


def _label(axes: Any, title: str, across: str, up: str) -> None:
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(up, parse_math=False)
    if axes.containers or axes.lines:
        for text in axes.legend(fontsize=8).get_texts():
            text.set_parse_math(False)


def _bins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bin, and the middles. The rarest states at either end are in bin -1."""
    low, high = np.quantile(values, [0.005, 0.995], method="nearest")
    is_inside = (values >= low) & (values <= high)
    if len(levels := np.unique(values[is_inside])) <= 2 * N_BINS:
        return np.where(is_inside, np.searchsorted(levels, values), -1), levels
    index = np.minimum((values - low) / (high - low) * N_BINS, N_BINS - 1).astype(int)
    return np.where(is_inside, index, -1), low + (np.arange(N_BINS) + 0.5) * (high - low) / N_BINS


def _telling_pairs(visits: Visits) -> list[tuple[int, int]]:
    """The two pairs of an observation's number and an action's in which the first explains most of the second."""
    shares = {}
    centred = visits.actions - visits.actions.mean(0)
    for seen, values in enumerate(visits.observations.T):
        index = _bins(values)[0] + 1
        for chosen, column in enumerate(centred.T):
            explained = (np.bincount(index, column) ** 2 / np.maximum(np.bincount(index), 1)).sum()
            shares[seen, chosen] = explained / (column @ column or 1)
    return sorted(shares, key=shares.__getitem__, reverse=True)[:2]


def _draw_shares(axes: Any, visits: Visits, seen: int, chosen: int, values: Mapping[float, str]) -> None:
    index, middles = _bins(visits.observations[:, seen])
    counts = np.maximum(np.bincount(index + 1, minlength=len(middles) + 1)[1:], 1)
    width = 0.9 * np.diff(middles).min() if len(middles) > 1 else 0.9
    below = np.zeros(len(middles))
    for (value, name), colour in zip(values.items(), COLOURS, strict=False):
        shares = np.bincount(index + 1, visits.actions[:, chosen] == value, len(middles) + 1)[1:] / counts
        axes.bar(middles, shares, width, below, color=colour, label=f" {name}")  # A leading "_" would hide it.
        below += shares


def _draw_amounts(axes: Any, both: list[Visits], seen: int, chosen: int) -> None:
    for visits, (name, colour) in zip(both, _LOOKS, strict=True):
        index, middles = _bins(visits.observations[:, seen])
        if places := [i for i in range(len(middles)) if (index == i).sum() >= FEWEST_VISITS]:
            groups = [visits.actions[index == i, chosen] for i in places]
            low, median, high = np.array([np.quantile(group, [0.1, 0.5, 0.9], method="nearest") for group in groups]).T
            axes.plot(middles[places], median, ".-", color=colour, label=name)
            axes.fill_between(middles[places], low, high, color=colour, alpha=0.15, linewidth=0)


def _draw_scenario(row: Any, both: list[Visits], seen: int, label: str) -> None:
    for (observations, _, rewards), (name, colour) in zip(both, _LOOKS, strict=True):
        assert rewards is not None
        row[0].plot(observations[: len(rewards), seen], color=colour, label=name)
        row[1].plot(rewards.cumsum(), color=colour, label=name)
    _label(row[0], "One scenario under both", "step", label)
    _label(row[1], "What each has earned in it", "step", "total reward so far")


def _draw_numbers(axes: Any, before: Mapping[str, float], after: Mapping[str, float], per: str) -> None:
    """Each pair of bars has a scale of its own, since the numbers have different units."""
    names = [name for name in after if name in before]
    if not names:
        axes.remove()
        return
    sizes = np.array([max(abs(before[name]), abs(after[name])) or 1 for name in names])
    for shift, numbers, (label, colour) in zip((-0.2, 0.2), (before, after), _LOOKS, strict=True):
        values = [numbers[name] for name in names]
        bars = axes.barh(np.arange(len(names)) + shift, values / sizes, 0.4, color=colour, label=label)
        axes.bar_label(bars, [f" {value:.4g} " for value in values], fontsize=8)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_xticks([])
    axes.margins(x=0.25)
    axes.invert_yaxis()
    _label(axes, "The mean per step" if per == "step" else f"The total per {per}", "", "")


def _draw_gain(axes: Any, result: Result, curve: np.ndarray, per: str) -> None:
    low, high = result.gain_interval
    axes.axhline(0, color=_LOOKS[0][1], label=BASELINE)
    axes.step(*curve.T, where="post", color=COLOURS[0], label="best so far")
    errors = [[result.gain - low], [high - result.gain]]
    axes.errorbar(curve[-1, 0], result.gain, errors, fmt="o", color="black", label="fresh test")
    bottom = min(low, 0, np.quantile(curve[:, 1], 0.25))
    top = max(high, 0, curve[:, 1].max())
    if 0 < top - bottom < np.inf:  # The first checkpoints may be so poor as to flatten the rest.
        axes.set_ylim(bottom - 0.15 * (top - bottom), top + 0.1 * (top - bottom))
    axes.set_xlim(left=0)
    _label(axes, "The gain against time", "seconds", f"gain per {per}")
