"""A found policy beside its baseline, for a reader who knows the task and not the method."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_tdac.comparison.plots import COLOURS, new_figure
from sb3_tdac.core.spaces import ActionRows, Batch, bounds
from sb3_tdac.evaluation.comparing import seconds_per_step
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.evaluation.verdicts import Result
from sb3_tdac.kernels.scenarios import Scenarios
from sb3_tdac.policies.players import Player
from sb3_tdac.search.workers import SearchTask, make_forgiving
from tdac_envs.vectors import parts_of

MOST_STEPS, MOST_SECONDS = 8000, 1.0  # for each policy
N_BINS, FEWEST_VISITS = 24, 5
MOST_LABELS = 8  # A component with more values is drawn as an amount.
MOST_NUMBERS = 256  # of an observation that are considered for an axis
_LOOKS = ("baseline", "#777777"), ("found", COLOURS[0])
_TITLES = {"better": "is better than", "worse": "is worse than", "unclear": "is not shown to be better than"}


class Visits(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray


class _RecordingPlayer(Player):
    def __init__(self, player: Player, action_space: spaces.Space) -> None:
        self.player = player
        self.layout = ActionRows(action_space)
        self.seen: list[np.ndarray] = []
        self.taken: list[np.ndarray] = []

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        parts = observations.values() if isinstance(observations, dict) else [observations]
        self.seen.append(np.concatenate(list(map(np.ravel, parts)))[:MOST_NUMBERS].astype(float))
        self.player.envs = self.envs
        actions = self.player.act(observations, masks, starts)
        self.taken.append(self.layout.rows(actions)[0])
        return actions


def draw(
    task: SearchTask, model: Any, result: Result, curve: np.ndarray, seconds: float, names: Sequence[str] | None
) -> Any:
    with make_forgiving(task.make_env, []) as env:
        runner = EnvRunner(env, task.goal)
        n_seen = len(bounds(env.observation_space)[0])
        labels = _labels(env.observation_space, env.action_space, names)
        both = [_visits(policy, runner) for policy in (task.baseline, model)]
    pairs = _telling_pairs(both[1])
    figure, grid = new_figure(1, len(pairs) + 1, size=(3.9, 3.7))
    for axes, (seen, chosen) in zip(grid[0], pairs, strict=False):
        _draw_actions(axes, both, seen, chosen, 0 < runner.head["n_values"][chosen] <= MOST_LABELS)
        axes.set_xlabel(labels[seen], parse_math=False)
        axes.set_ylabel(labels[n_seen + chosen], parse_math=False)
    grid[0, 0].legend(frameon=False)
    if np.isnan(result.gain):
        grid[0, -1].remove()
        figure.suptitle("The policy found has no verdict")
        return figure
    _draw_gain(grid[0, -1], result, curve, seconds, task.goal.per)
    low, high = result.gain_interval
    figure.suptitle(
        f"The policy found {_TITLES[result.verdict]} the baseline: {result.gain:+.3g} per {task.goal.per} "
        f"({low:+.3g} to {high:+.3g}){', with a warning' if result.warnings else ''}",
        parse_math=False,
    )
    return figure


def _visits(policy: Any, runner: EnvRunner) -> Visits:
    """A log's are given."""
    if isinstance(policy, Visits):
        return policy
    recorder = _RecordingPlayer(runner.player(policy), runner.env.action_space)
    n_steps = min(MOST_STEPS, max(int(MOST_SECONDS / seconds_per_step(runner, recorder)), 20))
    del recorder.seen[:], recorder.taken[:]
    runner.run(recorder, Scenarios(1, 2, n_steps // 2, True))
    return Visits(np.array(recorder.seen), np.array(recorder.taken))


def _labels(seen: spaces.Space, chosen: spaces.Space, names: Sequence[str] | None) -> list[str]:
    labels = []
    for word, space in ("observation", seen), ("action", chosen):
        parts = parts_of(space)
        keys = list(space) if isinstance(space, spaces.Dict) else [f"{word} {i}" for i in range(len(parts))]
        for key, part in zip([word] if parts[0] is space else keys, parts, strict=True):
            size = len(bounds(part)[0])
            labels += [f"{key}[{i}]" if size > 1 else str(key) for i in range(size)]
    if names is not None and (isinstance(names, str) or len(names) != len(labels)):
        raise ValueError(f"names is {names!r:.80}, which does not fit. Give one for each of {labels!s:.300}.")
    return labels if names is None else list(map(str, names))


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


def _draw_actions(axes: Any, both: list[Visits], seen: int, chosen: int, are_labels: bool) -> None:
    for side, (visits, (name, colour)) in enumerate(zip(both, _LOOKS, strict=True)):
        index, middles = _bins(visits.observations[:, seen])
        actions = visits.actions[:, chosen]
        if are_labels:
            cells, counts = np.unique(np.column_stack([index, actions])[index >= 0], axis=0, return_counts=True)
            sizes = 140 * counts / counts.max()
            shift = 0.24 * side - 0.12
            axes.scatter(middles[cells[:, 0].astype(int)], cells[:, 1] + shift, sizes, colour, label=name, linewidths=0)
        elif places := [i for i in range(len(middles)) if (index == i).sum() >= FEWEST_VISITS]:
            groups = [actions[index == i] for i in places]
            axes.plot(middles[places], list(map(np.mean, groups)), ".-", color=colour, label=name)
            band = np.array([np.quantile(group, [0.1, 0.9]) for group in groups]).T
            axes.fill_between(middles[places], *band, color=colour, alpha=0.15, linewidth=0)
    if are_labels:
        axes.set_yticks(np.unique(np.concatenate([visits.actions[:, chosen] for visits in both])))
    kind = "a larger dot is more often" if are_labels else "the mean, and 8 times in 10"
    axes.set_title(f"What each does ({kind})", fontsize=9)


def _draw_gain(axes: Any, result: Result, curve: np.ndarray, seconds: float, per: str) -> None:
    low, high = result.gain_interval
    axes.axhline(0, color=_LOOKS[0][1], label="baseline")
    axes.step(*curve.T, where="post", color=COLOURS[0], label="best so far")
    axes.errorbar(
        seconds, result.gain, [[result.gain - low], [high - result.gain]], fmt="o", color="black", label="fresh test"
    )
    bottom = min(low, 0, np.quantile(curve[:, 1], 0.25))
    top = max(high, 0, curve[:, 1].max())
    if top > bottom:  # The first checkpoints may be so poor as to flatten the rest.
        axes.set_ylim(bottom - 0.15 * (top - bottom), top + 0.1 * (top - bottom))
    axes.set_xlim(left=0)
    axes.set_xlabel("seconds")
    axes.set_ylabel(f"gain per {per}", parse_math=False)
    axes.set_title("The gain against time", fontsize=9)
    axes.legend(frameon=False, loc="best")
