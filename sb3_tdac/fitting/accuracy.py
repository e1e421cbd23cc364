"""How far a fitted simulator strays from rows that it has not seen, when it is given their actions."""

import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.errors import Doubt
from sb3_tdac.fitting.blueprint import Blueprint
from sb3_tdac.fitting.model import Model
from tdac_envs import CompiledEnv, fitted

N_STARTS, N_DRAWS, HORIZON = 120, 4, 20
N_SHOWN, MOST_PANELS = 4, 12
# A column is predicted badly if its error is over this share of its own spread, and so many times the noise.
TOLERATED, TIMES_NOISE = 0.35, 2.0


class Accuracy(NamedTuple):
    """
    :param real: ``[start, step, column]``, with NaN after the end of a stretch. ``simulated`` has draws first.
    :param errors: ``[step, column]``, of the draws' mean, as a share of the column's standard deviation. For labels
        it is the root of the Brier score, as a share of that of guessing.
    :param noises: The same, if the simulator were the truth.
    """

    names: list[str]
    real: np.ndarray
    simulated: np.ndarray
    errors: np.ndarray
    noises: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, model: Model, blueprint: Blueprint, held: np.ndarray, has_reward: bool = True) -> Self:
        tape, held = model.tape, held[model.tape.usable[held]]
        moving = [at for at in range(1, tape.n_seen) if np.ptp(tape.now[:, at]) > 0 and not tape.ended.all()]
        slots = [*(tape.slot(at, -1) for at in moving), *[fitted.REWARD] * has_reward]
        names = [*(tape.columns[at].name for at in moving), *["reward"] * has_reward]
        are_labels = np.array([*(not tape.columns[at].is_ordered for at in moving), *[False] * has_reward], bool)
        truth = np.column_stack([np.zeros((len(tape), 0)), *(tape.values(at, np.arange(len(tape))) for at in slots)])
        truth[tape.ended, : len(moving)] = np.nan  # A table does not know what followed.
        stretches = _stretches(model, held)
        real = np.where(stretches[..., None] >= 0, truth[stretches], np.nan)
        simulated = _replay(model, blueprint, stretches, slots)

        def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            gaps = np.where(are_labels, np.sign(one - other), one - other) ** 2
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A mean of nothing is NaN.
                return np.nanmean(gaps.reshape(-1, *gaps.shape[-2:]), axis=0)

        known = truth[tape.usable][:, None]
        spreads = distance(known, model.rng.permutation(known)) / 2 + 1e-300
        noises = distance(simulated + 0 * real, np.roll(simulated, 1, axis=0)) / 2
        errors = np.maximum(distance(simulated, real) - noises, 0)
        return cls(names, real, simulated, np.sqrt(errors / spreads), np.sqrt(noises / spreads), len(held))

    def doubts(self) -> Iterator[Doubt]:
        errors, noises = (np.sqrt(np.nanmean(np.square(table), axis=0)) for table in (self.errors, self.noises))
        if (bad := np.flatnonzero(errors > np.maximum(TOLERATED, TIMES_NOISE * noises))).size:
            worst = bad[errors[bad].argmax()]
            yield Doubt(
                f"The simulator predicts badly: on rows that it was not fitted to, it misses {self.names[worst]!r} by "
                f"{errors[worst]:.0%} of that column's spread, where noise explains {noises[worst]:.0%}. Log more "
                "rows, and any reading that drives this one. If the plant changed, keep the rows since then.",
                "poor_fit",
            )

    def __str__(self) -> str:
        steps = sorted({1, min(5, len(self.errors)), len(self.errors)})
        width = max(map(len, ["column", *self.names]))
        lines = ["column".ljust(width) + "".join(f"{f'{step} step' + 's' * (step > 1):>14}" for step in steps)]
        for name, errors, noises in zip(self.names, self.errors.T, self.noises.T, strict=True):
            cells = (f"{errors[step - 1]:.0%} ({noises[step - 1]:.0%})" for step in steps)
            lines.append(name.ljust(width) + "".join(f"{cell:>14}" for cell in cells))
        heading = (
            f"Errors on {self.n_rows:,} held-out rows, as a share of each column's standard deviation. In brackets "
            "is the error that the simulator's own noise would cause; a good fit is near that."
        )
        return "\n".join([textwrap.fill(heading, 100), "", *lines])

    def draw(self) -> Any:
        """The worst columns, on the longest stretches."""
        from matplotlib.figure import Figure  # Half a second, which `import sb3_tdac` should not cost.

        shown = np.sort(np.argsort(-np.nan_to_num(self.errors - self.noises).mean(0))[:MOST_PANELS])
        lengths, n_steps = np.isfinite(self.real).any(2).sum(1), self.real.shape[1]
        longest = np.flatnonzero(lengths == lengths.max())
        starts = longest[np.unique(np.linspace(0, len(longest) - 1, max(N_SHOWN, 40 // n_steps)).astype(int))]
        figure = Figure(figsize=(9, 0.9 + 1.6 * max(len(shown), 1)), layout="constrained")
        for axes, column in zip(figure.subplots(max(len(shown), 1), squeeze=False)[:, 0], shown, strict=False):
            for index, start in enumerate(starts):
                times = index * (n_steps + 1) + np.arange(1, n_steps + 1)
                draws = axes.plot(times, self.simulated[:, start, :, column].T, ".-", c="#0072B2", alpha=0.4, ms=2)
                (logged,) = axes.plot(times, self.real[start, :, column], ".-", color="black")
            axes.set_ylabel(self.names[column], parse_math=False)
            axes.set_xticks([])
            axes.spines[["top", "right"]].set_visible(False)
            if column == shown[0]:
                figure.legend([logged, draws[0]], ["logged", "simulated"], loc="outside lower center", ncols=2)
        figure.suptitle(f"Held-out stretches of {n_steps} steps, each simulated from its start with the logged actions")
        return figure


def _stretches(model: Model, held: np.ndarray) -> np.ndarray:
    """``[start, step]``: runs of held-out rows, with -1 after their end. Most reach the last step."""
    tape, is_held = model.tape, np.isin(np.arange(len(model.tape) + 1), held)
    ends = np.flatnonzero(~(is_held[:-1] & is_held[1:] & tape.continues))
    held = held[tape.ages[held] >= min(model.depth, np.median(tape.ages[held]))]
    lengths = ends[ends.searchsorted(held)] + 1 - held
    horizon = int(min(max(HORIZON, 2 * model.history), np.quantile(lengths, 0.75)))
    places = tape.some(np.flatnonzero(2 * lengths >= horizon), N_STARTS, model.rng)
    return np.where(np.arange(horizon) < lengths[places, None], held[places, None] + np.arange(horizon), -1)


def _replay(model: Model, blueprint: Blueprint, stretches: np.ndarray, slots: list[int]) -> np.ndarray:
    tape, env = model.tape, CompiledEnv(**blueprint.arguments())
    simulated = np.full((N_DRAWS, *stretches.shape, len(slots)), np.nan)
    env.reset(seed=int(model.rng.integers(2**31)))
    for start, (rows, remembered) in enumerate(
        zip(stretches, tape.states(stretches[:, 0], len(env.state)), strict=True)
    ):
        actions = ActionRows(env.action_space).actions(tape.now[rows[rows >= 0], tape.n_seen :])
        for draw in simulated:
            env.reset()
            env.state[tape.means_at :] = remembered
            for step, action in enumerate(actions):
                env.step(action)
                draw[start, step] = env.state[slots]
    return simulated
