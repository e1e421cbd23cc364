"""The results of ``evaluate_policies``, as a mapping, a table and a plot."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sb3_tdac.core.files import atomic_write
from sb3_tdac.estimation.verdicts import Result
from sb3_tdac.intervals.assess import Assessment

_LOOKS = {"better": ("#009E73", "^"), "worse": ("#D55E00", "v"), "unclear": ("#666666", "o")}


class Report(Mapping[str, Result]):
    """Each candidate's :class:`Result`, by name. Print it for a table, with the warnings and advice."""

    def __init__(
        self,
        results: dict[str, tuple[Result, str]],
        logged: Assessment,
        baseline: str | None,
        heading: tuple[str, str],
        readings: dict[str, str],
    ) -> None:
        self._results = {name: result for name, (result, _) in results.items()}
        self._advice = {name: advice for name, (_, advice) in results.items()}
        self._logged, self._baseline = (logged.value, logged.interval()), baseline
        (self._metric, self._basis), self._readings = heading, readings

    def __getitem__(self, name: str) -> Result:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def _against(self) -> str:
        return "the logged policy" if self._baseline is None else str(self._baseline)

    def __repr__(self) -> str:
        heading = f"{self._metric} {self._basis}\nGains are over {self._against}. Intervals are 95%."
        return "\n\n".join(filter(None, [heading, self._table(), "\n".join(self._notes())]))

    def _table(self) -> str:
        rows = [["policy", "value", "interval", "gain", "interval", "verdict", "effective rows"]]
        rows.append(["(logged)", *_cells(*self._logged), "", "", "baseline" * (self._baseline is None), ""])
        for name, result in self.items():
            verdict = result.verdict + " (!)" * bool(result.warnings)
            gain = (
                ["", "", "baseline"]
                if name == self._baseline
                else [*_cells(result.gain, result.gain_interval, "+"), verdict]
            )
            rows.append([str(name), *_cells(result.value, result.interval), *gain, f"{result.effective_rows:,.0f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>>>><>", widths, strict=True))
            for row in rows
        ]
        return "\n".join(line.rstrip() for line in lines)

    def _notes(self) -> Iterator[str]:
        """A note that several policies share is given once."""
        notes: dict[str, list[str]] = {}
        for name, result in self.items():
            for text in [
                *(f"Warning: {warning}" for warning in result.warnings),
                self._advice[name],
                self._readings.get(name, ""),
            ]:
                notes.setdefault(text, []).append(str(name))
        for text, names in notes.items():
            if text:
                yield textwrap.fill(f"{', '.join(names)}: {text}", 100, subsequent_indent="  ")

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """
        Draw each candidate's gain with its interval.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :return: The Matplotlib figure.
        """
        from matplotlib.figure import Figure  # Half a second, which `import sb3_tdac` should not cost.

        shown = {name: result for name, result in self.items() if name != self._baseline}
        figure = Figure(figsize=(7.5, 1.3 + 0.45 * len(shown)), layout="constrained")
        self._draw(figure.subplots(), shown)
        if path is not None:
            with atomic_write(path) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=110)
        return figure

    def _draw(self, axes: Any, shown: dict[str, Result]) -> None:
        axes.axvline(0, color="black", linewidth=1)
        for place, result in enumerate(shown.values()):
            colour, marker = _LOOKS[result.verdict]
            axes.plot(result.gain_interval, [place, place], color=colour, linestyle=":" if result.warnings else "-")
            axes.plot(result.gain, place, color=colour, marker=marker)
            verdict = result.verdict + ", with a warning" * bool(result.warnings)
            axes.text(1.02, place, verdict, color=colour, va="center", transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(shown)), map(str, shown), parse_math=False)
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.set_xlabel(f"{self._metric}: gain over {self._against}, with its 95% interval", parse_math=False)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)


def _cells(value: float, interval: tuple[float, float], sign: str = "") -> tuple[str, str]:
    """With as many decimals as show the interval's width to two digits."""
    width = interval[1] - interval[0]
    decimals = max(1 - math.floor(math.log10(width / 2)), 0) if 0 < width < math.inf else 2
    middle, low, high = (f"{number:{sign},.{decimals}f}" for number in (value, *interval))
    return middle, f"{low} to {high}"
