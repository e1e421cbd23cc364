"""Policies' values, gains and verdicts, from any source, as a mapping, a table, a DataFrame and a plot."""

import copy
import math
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm.auto import tqdm

from sb3_tdac.core.files import save_figure
from sb3_tdac.evaluation.verdicts import Result, Row

if TYPE_CHECKING:
    import pandas as pd

LOGGED = "(logged)"
_NUMBERS = "value", "low", "high", "gain", "gain_low", "gain_high"
_LOOKS = {"better": ("#009E73", "^"), "worse": ("#D55E00", "v"), "unclear": ("#666666", "o")}


class Heading(NamedTuple):
    """
    :param metric: What the values are, such as "Reward per step".
    :param basis: The rest of that sentence, and what they rest on.
    :param size: The title of the column of ``effective_rows``.
    :param numbers_per: The unit of the further columns.
    """

    metric: str
    basis: str
    size: str = "effective rows"
    numbers_per: str = "step"


class Report(Mapping[str, Result]):
    """
    Each candidate's :class:`Result`, by name. Print it for a table, with the warnings and advice.

    :ivar logged: The result of the policy that made the log, if there is one.
    :ivar groups: A report for each value of the column that ``by`` names; empty without ``by``.
    """

    def __init__(
        self,
        rows: Mapping[Any, Row],
        baseline: str | None,
        heading: Heading,
        by: str | int | None = None,
        groups: Mapping[Any, "Report"] | None = None,
    ) -> None:
        self._rows = {name: row for name, row in rows.items() if name is not None}
        self._baseline = baseline
        self._heading = heading
        self._by = by
        self.logged = rows[None].result if None in rows else None
        self.groups = dict(groups or {})

    def with_remark(self, remark: str) -> "Report":
        """:meta private:"""
        report = copy.copy(self)
        report._heading = self._heading._replace(basis=f"{self._heading.basis}\n{remark}")
        return report

    def numbers(self, name: str) -> Mapping[str, float]:
        """:meta private:"""
        return self._rows[name].numbers

    def __getitem__(self, name: str) -> Result:
        return self._rows[name].result

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def _against(self) -> str:
        return "the logged policy" if self._baseline is None else str(self._baseline)

    def _lines(self) -> Iterator[tuple[str, Row, bool]]:
        """Each name and row, and whether it is the baseline."""
        if self.logged is not None:
            yield LOGGED, Row(self.logged), self._baseline is None
        yield from ((name, row, name == self._baseline) for name, row in self._rows.items())

    def __repr__(self) -> str:
        heading = f"{self._heading.metric} {self._heading.basis}\nGains are over {self._against}. Intervals are 95%."
        parts = [heading, self._table(), "\n".join(self._notes())]
        for label, group in self.groups.items():
            parts += [f"Where {self._by} is {label}:\n{group._table()}", "\n".join(group._notes(but=self))]
        return "\n\n".join(filter(None, parts))

    def _table(self) -> str:
        more = list(dict.fromkeys(name for row in self._rows.values() for name in row.numbers))
        rows = [["policy", "value", "interval", "gain", "interval", "verdict", self._heading.size, *more]]
        for name, (result, _, numbers), is_baseline in self._lines():
            verdict = f"{result.verdict} (!)" if result.warnings else result.verdict
            gain = ["", "", "baseline"] if is_baseline else [*_cells(result.gain, result.gain_interval, "+"), verdict]
            others = [f"{result.effective_rows:,.0f}", *(f"{numbers[k]:.4g}" if k in numbers else "" for k in more)]
            rows.append([str(name), *_cells(result.value, result.interval), *gain, *others])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = "<>>>><>" + ">" * len(more)
        lines = ["  ".join(map("{:{}{}}".format, row, sides, widths)) for row in rows]
        return "\n".join(line.rstrip() for line in lines)

    def _notes(self, but: "Report | None" = None) -> Iterator[str]:
        """Each is given once, after the names of the policies that it is about."""
        notes: dict[str, dict[str, None]] = {}
        said = set() if but is None else {doubt for result in but.values() for doubt in result.warnings}
        for name, (result, texts, _) in self._rows.items():
            for doubt in result.warnings:
                if doubt.policy in (name, None) and doubt not in said:
                    notes.setdefault(f"Warning: {doubt}", {})["The data" if doubt.policy is None else str(name)] = None
            for text in texts:
                notes.setdefault(text, {})[str(name)] = None
        if columns := dict.fromkeys(name for row in self._rows.values() for name in row.numbers):
            per = self._heading.numbers_per
            notes[f"The mean per {per}." if per == "step" else f"The total per {per}."] = columns
        for text, names in notes.items():
            yield textwrap.fill(f"{', '.join(names)}: {text}", 100, subsequent_indent="  ")

    def to_frame(self) -> "pd.DataFrame":
        """
        The table as a pandas DataFrame, with a row for each policy. With ``by``, the index also has the group, which
        is ``"(all)"`` for the whole.
        """
        import pandas as pd  # It is slow to import.

        records = {name: _record(row, is_baseline) for name, row, is_baseline in self._lines()}
        frame = pd.DataFrame(records.values(), pd.Index(records, name="policy", tupleize_cols=False))
        if not self.groups:
            return frame
        frames = [frame, *(group.to_frame() for group in self.groups.values())]
        return pd.concat(frames, keys=pd.Index(["(all)", *self.groups], dtype=object), names=[self._by, "policy"])

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """
        Draw each candidate's gain with its interval.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :return: The Matplotlib figure.
        """
        from matplotlib.figure import Figure  # Half a second, which `import sb3_tdac` should not cost.

        shown = []
        for name in (name for name in self if name != self._baseline):
            shown += [(str(name), self[name])]
            shown += [(f"{name}, {self._by} {label}", group[name]) for label, group in self.groups.items()]
        figure = Figure(figsize=(7.5, 1.3 + 0.45 * len(shown)), layout="constrained")
        self._draw(figure.subplots(), shown)
        if path is not None:
            save_figure(figure, path)
        return figure

    def _draw(self, axes: Any, shown: list[tuple[str, Result]]) -> None:
        axes.axvline(0, color="black", linewidth=1)
        for place, (_, result) in enumerate(shown):
            colour, marker = _LOOKS[result.verdict]
            axes.plot(result.gain_interval, [place, place], color=colour, linestyle=":" if result.warnings else "-")
            axes.plot(result.gain, place, color=colour, marker=marker)
            verdict = f"{result.verdict}, with a warning" if result.warnings else result.verdict
            axes.text(1.02, place, verdict, color=colour, va="center", transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(shown)), [name for name, _ in shown], parse_math=False)
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.set_xlabel(f"{self._heading.metric}: gain over {self._against}, with its 95% interval", parse_math=False)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)


def _record(row: Row, is_baseline: bool) -> dict[str, Any]:
    result = row.result
    own = {
        **dict(zip(_NUMBERS, (result.value, *result.interval, result.gain, *result.gain_interval), strict=True)),
        "verdict": "baseline" if is_baseline else result.verdict,
        "effective_rows": result.effective_rows,
        "warnings": " ".join(result.warnings),
    }
    return own | {f"mean {name}" if name in own else name: number for name, number in row.numbers.items()}


def _cells(value: float, interval: tuple[float, float], sign: str = "") -> tuple[str, str]:
    """With as many decimals as show the interval's width to two digits, or an exact value to three."""
    width = interval[1] - interval[0]
    decimals = 2
    if 0 < width < math.inf:
        decimals = max(1 - math.floor(math.log10(width / 2)), 0)
    elif 0 < abs(value) < 1:
        decimals = 2 - math.floor(math.log10(abs(value)))
    middle, low, high = (f"{number:{sign},.{decimals}f}" for number in (value, *interval))
    return middle, f"{low} to {high}"


def progress(shown: bool, total: float, description: str, unit: str) -> tqdm:
    """It appears after a second and leaves nothing behind. Outside a terminal or a notebook it never appears."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=description, total=total, unit=unit, leave=False, delay=1, disable=not (shown and watched))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
