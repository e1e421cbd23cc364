"""Learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from sb3_tdac.comparison.runner import Run
from sb3_tdac.comparison.task import Task

# Okabe and Ito's palette, which colour-blind readers can tell apart. Line styles differ too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINES = ("-", "--", "-.", ":")


def style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": LINES[index % len(LINES)]}


def new_figure(rows: int, columns: int, size: tuple[float, float] = (4.6, 3.4)) -> tuple[Any, np.ndarray]:
    """A figure that needs no display, and its grid of axes."""
    from matplotlib.figure import Figure  # Half a second, which `import sb3_tdac` should not cost.

    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def draw_curves(runs: Sequence[Run], task: Task, by: str) -> Any:
    """The interquartile mean and the quartiles of each algorithm's evaluations, by ``"steps"`` or ``"seconds"``."""
    figure, [[axes]] = new_figure(1, 1, size=(7, 4.5))
    lines = []
    for index, name in enumerate(dict.fromkeys(run.name for run in runs)):
        curves = [run.data["evaluations"] for run in runs if run.name == name and run.status == "ok"]
        if not curves:
            continue
        steps, seconds, scores = np.array(list(zip(*curves, strict=False))).T  # Each is [run, evaluation].
        x = np.median(steps if by == "steps" else seconds, axis=0)
        if len(x) == 1:
            line = axes.axhline(interquartile_mean(scores)[0], **style(index))
        else:
            (line,) = axes.plot(x, interquartile_mean(scores), **style(index))
            axes.fill_between(x, *np.quantile(scores, [0.25, 0.75], axis=0), color=line.get_color(), alpha=0.15, lw=0)
        lines.append((line, name))
    if task.optimum is not None:
        lines.append((axes.axhline(task.optimum, color="grey", linewidth=1), "optimum"))
    axes.set(xlabel=f"training {by}", ylabel=f"evaluation {task.metric.replace('_', ' ')}")
    if lines:
        for text in axes.legend(*zip(*lines, strict=True)).get_texts():
            text.set_parse_math(False)
    return figure
