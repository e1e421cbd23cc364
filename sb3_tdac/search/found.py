"""What a search returns."""

import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from sb3_tdac.core.files import save_figure
from sb3_tdac.evaluation.report import Report
from sb3_tdac.evaluation.verdicts import Result
from sb3_tdac.search import picture
from sb3_tdac.search.table_policy import TablePolicy
from sb3_tdac.search.worker import Task
from sb3_tdac.stac import STAC

if TYPE_CHECKING:
    import pandas as pd

BASELINE, FOUND = "baseline", "found"


class Source(NamedTuple):
    """What is kept of a log that a policy was found from."""

    policy: TablePolicy | None
    visits: picture.Visits
    names: list[str]


@dataclass(frozen=True, repr=False, eq=False)
class Found:
    """
    Print it for the verdict, the lines that repeat the winning run, and whether more time would help.

    :ivar model: An ordinary STAC model, whatever the verdict.
    :ivar report: The report of :func:`simulate_policies` on it and the baseline, named ``"found"`` and ``"baseline"``.
        From a log, the baseline is the report's ``logged``.
    :ivar code: The lines that train the same model again; empty if it was found from a log.
    :ivar n_steps: The steps that all the runs took together.
    """

    model: STAC
    report: Report
    code: str
    n_steps: int
    _notes: list[str]
    _task: Task
    _curve: np.ndarray
    _seconds: float
    _source: Source | None = None

    @property
    def result(self) -> Result:
        """The model's row of the report."""
        return self.report[FOUND]

    @property
    def policy(self) -> Callable[["pd.DataFrame"], Any]:
        """For a table: a function from a DataFrame of the observation columns to actions as the table has them."""
        if self._source is None or self._source.policy is None:
            raise AttributeError(
                "This policy is no function of a table's row: it was not found from a table, or it also reads earlier "
                "steps. Use found.model.predict, and pass its state back."
            )
        return self._source.policy

    def with_model(self, model: STAC, note: str) -> Self:
        """:meta private:"""
        return replace(self, model=model, _notes=[*self._notes, note])

    def of_log(self, report: Report, notes: list[str], source: Source) -> Self:
        """:meta private:"""
        kept = self._notes[isinstance(self._task.baseline, np.ndarray) :]  # The first is about a constant baseline.
        curve = self._curve + np.array([0, report[FOUND].gain - self._curve[-1, 1]])
        return replace(self, report=report, code="", _notes=notes + kept, _curve=curve, _source=source)

    def __repr__(self) -> str:
        notes = "\n".join(textwrap.fill(note, 100) for note in self._notes)
        code = f"\n\nTo repeat the winning run:\n{textwrap.indent(self.code, '    ')}" * bool(self.code)
        return f"{self.report}\n\n{notes}{code}"

    def plot(self, path: str | os.PathLike | None = None, names: Sequence[str] | None = None) -> Any:
        """
        Draw what the policy and the baseline do in the states that they visit, and the gain against time.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :param names: For the axes: of each number of an observation, and then of each of an action.
        :return: The Matplotlib figure.
        """
        task = self._task
        if self._source is not None:
            task, names = task._replace(baseline=self._source.visits), self._source.names if names is None else names
        figure = picture.draw(task, self.model, self.report[FOUND], self._curve, self._seconds, names)
        if path is not None:
            save_figure(figure, path)
        return figure
