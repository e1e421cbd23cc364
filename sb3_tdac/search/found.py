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
from sb3_tdac.fitting.dataset import Regressor
from sb3_tdac.fitting.trees import Tree
from sb3_tdac.logs.columns import Layout
from sb3_tdac.policies.players import Constant
from sb3_tdac.search import picture
from sb3_tdac.search.picture import FOUND
from sb3_tdac.search.recipes import Model, SearchTask

if TYPE_CHECKING:
    import pandas as pd


class TablePolicy:
    """
    A model as a function of a table's own columns.

    :param masks: Those of ``observations``, which are some of the table's rows.
    """

    def __init__(self, model: Model, layout: Layout, observations: np.ndarray, masks: np.ndarray | None) -> None:
        self.model = model
        self.layout = layout
        self._tree = Tree.stump()
        self._masks = None
        if masks is not None:
            inputs = [Regressor(place) for place in range(observations.shape[1])]
            self._tree = Tree.grow(inputs, observations, np.unique(masks, axis=0, return_inverse=True)[1], 1)
            leaves = self._leaves(observations)
            shares = np.array([masks[leaves == leaf].mean(0) for leaf in range(self._tree.n_leaves)])
            self._masks = shares == shares.max(1, keepdims=True)

    def _leaves(self, observations: np.ndarray) -> np.ndarray:
        return self._tree.leaves(observations[:, [one.slot for one in self._tree.inputs]])

    def __call__(self, rows: "pd.DataFrame", action_masks: Any = None) -> Any:
        """
        :param action_masks: ``[row, action]``. By default, the actions that the table always allowed in such rows.
        :return: An array of labels or amounts, or a DataFrame if an action has several columns.
        """
        import pandas as pd  # It is slow to import.

        from sb3_tdac.logs.frames import from_frame

        if not isinstance(rows, pd.DataFrame):
            raise TypeError(f"The policy got a {type(rows).__name__}. Pass a DataFrame with the observation columns.")
        layout = self.layout
        observations = from_frame(self.layout, rows)
        if action_masks is None and self._masks is not None:
            action_masks = self._masks[self._leaves(observations)]
        actions = self.model.predict(observations, deterministic=True, action_masks=action_masks)[0]
        if layout.action_labels:
            return np.array(layout.action_labels)[actions]
        return actions[:, 0] if actions.shape[1] == 1 else pd.DataFrame(actions, rows.index, layout.action_names)


class LogSummary(NamedTuple):
    """What is kept of a log that a policy was found from."""

    policy: TablePolicy | None
    visits: picture.Visits
    names: list[str]
    choices: Sequence[Any] | None


@dataclass(frozen=True, repr=False, eq=False)
class Found:
    """
    Print it for the verdict, the lines that repeat the winning run, and whether a larger budget would help.

    :ivar model: An ordinary STAC or TDAC model, whatever the verdict.
    :ivar report: The report of :func:`simulate_policies` on it and the baseline, named ``"found"`` and ``"baseline"``.
        From a log, the baseline is the report's ``logged``.
    :ivar code: The lines that train the same model again; empty if it was found from a log.
    :ivar n_steps: The steps that all the runs took together.
    """

    model: Model
    report: Report
    code: str
    n_steps: int
    _notes: list[str]
    _task: SearchTask
    _curve: np.ndarray
    _source: LogSummary | None = None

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

    def with_model(self, model: Model, note: str) -> Self:
        """:meta private:"""
        return replace(self, model=model, _notes=[*self._notes, note])

    def of_log(self, report: Report, notes: list[str], source: LogSummary) -> Self:
        """:meta private:"""
        kept = (
            self._notes[1:] if isinstance(self._task.baseline, Constant) else self._notes
        )  # The first note is about that.
        curve = self._curve + np.array([0, report[FOUND].gain - self._curve[-1, 1]])
        return replace(self, report=report, code="", _notes=notes + kept, _curve=curve, _source=source)

    def __repr__(self) -> str:
        notes = "\n".join(textwrap.fill(note, 100) for note in self._notes)
        if self.code:
            notes += f"\n\nTo repeat the winning run:\n{textwrap.indent(self.code, '    ')}"
        return f"{self.report}\n\n{notes}"

    def plot(
        self,
        path: str | os.PathLike | None = None,
        names: Sequence[str] | None = None,
        choices: Sequence[str] | None = None,
    ) -> Any:
        """
        Draw what the policy and the baseline do in the states that they visit, and the gain against time. On a
        simulator it also draws one scenario under both, and their numbers from ``info``.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :param names: For the axes: of each number of an observation, and then of each of an action.
        :param choices: The names of a discrete action's values, in their order.
        :return: The Matplotlib figure.
        """
        task = self._task
        if self._source is not None:
            task = task._replace(baseline=self._source.visits)
            names = self._source.names if names is None else names
            choices = self._source.choices if choices is None else choices
        figure = picture.draw(task, self.model, self.report, self._curve, names, choices)
        if path is not None:
            save_figure(figure, path)
        return figure
