"""What a search returns."""

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sb3_tdac.core.files import atomic_write
from sb3_tdac.estimation.report import Report
from sb3_tdac.estimation.verdicts import Result
from sb3_tdac.search import picture
from sb3_tdac.search.worker import Task
from sb3_tdac.stac import STAC

BASELINE, FOUND = "baseline", "found"


@dataclass(frozen=True, repr=False, eq=False)
class Found:
    """
    Print it for the verdict, the lines that repeat the winning run, and whether more time would help.

    :ivar model: An ordinary STAC model, whatever the verdict.
    :ivar report: The report of :func:`simulate_policies` on it and the baseline, named ``"found"`` and ``"baseline"``.
    :ivar code: The lines that train the same model again.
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

    @property
    def result(self) -> Result:
        """The model's row of the report."""
        return self.report[FOUND]

    def __repr__(self) -> str:
        notes = "\n".join(textwrap.fill(note, 100) for note in self._notes)
        return f"{self.report}\n\n{notes}\n\nTo repeat the winning run:\n{textwrap.indent(self.code, '    ')}"

    def plot(self, path: str | os.PathLike | None = None, names: Sequence[str] | None = None) -> Any:
        """
        Draw what the policy and the baseline do in the states that they visit, and the gain against time.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :param names: For the axes: of each number of an observation, and then of each of an action.
        :return: The Matplotlib figure.
        """
        figure = picture.draw(self._task, self.model, self.report[FOUND], self._curve, self._seconds, names)
        if path is not None:
            with atomic_write(path) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=110)
        return figure
