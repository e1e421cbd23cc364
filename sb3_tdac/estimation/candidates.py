"""Asks the candidates, in whatever form the user has them, what they would do in the rows of a log."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.actions.laws import Choices, Law, Mixture, Point, uniform_law
from sb3_tdac.core.spaces import take
from sb3_tdac.estimation.rows import LogRows
from sb3_tdac.fixed.frozen_model import FrozenModel
from sb3_tdac.fixed.policy import BoundPolicy, FixedPolicy
from sb3_tdac.fixed.state_table import StateTable
from sb3_tdac.intervals.actions import Laws
from sb3_tdac.logs.layout import Layout

# A policy's law at some of a log's observations and then its next observations, counted together.
LawAt = Callable[[np.ndarray], Law]


class Candidates:
    """
    Collects the policies. ``labels`` are the table's actions, and then any others that some policy takes. ``notes``
    say, by name, how a model's numbers were matched with the table's labels.
    """

    def __init__(self, rows: LogRows) -> None:
        self.rows, self.labels = rows, list(rows.layout.action_labels) if rows.layout else []
        self.notes: dict[str, str] = {}

    @property
    def action_space(self) -> spaces.Space:
        return spaces.Discrete(len(self.labels)) if self.labels else self.rows.action_space

    def add(self, name: str, policy: FixedPolicy) -> Laws:
        """The laws may be called once all policies are added."""
        rows, n_rows = self.rows, len(self.rows)
        bound = BoundPolicy(policy, rows.observation_space, rows.action_space_for(policy), rows.mdp_states)
        if rows.layout is None:
            law_at: LawAt = partial(self._ask, bound)
        elif callable(bound.source) and not isinstance(bound.source, FrozenModel | StateTable):
            law_at = self._rule(bound, rows.layout)
        else:
            law_at = self._model(name, bound, rows.layout)
        return Laws(law_at, lambda some: law_at(some + n_rows), lambda some: law_at(rows.starts[some]))

    def _ask(self, bound: BoundPolicy, some: np.ndarray) -> Law:
        return bound(take(self.rows.observations, some))

    def _placed(self, table: np.ndarray, places: np.ndarray) -> Law:
        """:param places: The place in ``labels`` of each of the table's columns."""
        full = np.zeros((len(table), len(self.labels)))
        full[:, places] = table
        return Choices([full], np.zeros(1, np.int64))

    def _model(self, name: str, bound: BoundPolicy, layout: Layout) -> LawAt:
        """Its action k is the table's k if the table has whole numbers, and otherwise the table's k-th label."""
        from sb3_tdac.logs.rules import place_labels

        labels, space, readings = layout.action_labels, bound.space, []
        if any(column.kind == "labels" for column in layout.observations):
            readings.append(f"it observes {', '.join(layout.entry_names)}")
        places = np.arange(len(labels))
        if isinstance(space, spaces.Discrete) and bound.source is not None:
            own = list(range(space.start, space.start + space.n))
            if all(isinstance(label, int) for label in labels):
                places, self.labels = place_labels(own, self.labels)
            elif len(own) != len(labels):
                raise ValueError(
                    f"The model has {len(own)} actions, but the table has the {len(labels)} labels {labels}, so they "
                    "cannot be matched. Wrap the model in a function that returns labels."
                )
            else:
                readings.append(f"its actions {', '.join(map(str, own))} are {', '.join(map(repr, labels))}")
        if readings and bound.source is not None:
            self.notes[name] = f"Check that {', and that '.join(readings)}. If not, wrap the model in a function."
        return (
            (lambda some: self._placed(self._ask(bound, some).table(), places)) if labels else partial(self._ask, bound)
        )

    def _rule(self, bound: BoundPolicy, layout: Layout) -> LawAt:
        """The function sees the whole table at once, so one that ranks the rows or takes a median means one thing."""
        from sb3_tdac.logs.rules import Rule  # pandas is slow to import.

        rule, fixed = Rule(bound.source, layout, self.rows.observations), bound.fixed
        if not self.labels:
            return partial(_amounts, rule.amounts(), bound.space, fixed.epsilon)
        table, self.labels = rule.chances(self.labels)
        if fixed.deterministic:
            table = np.eye(table.shape[1], dtype=table.dtype)[table.argmax(axis=1)]
        n_logged = len(layout.action_labels)
        table *= 1 - fixed.epsilon
        table[:, :n_logged] += fixed.epsilon / n_logged
        return lambda some: self._placed(table[some], np.arange(table.shape[1]))


def _amounts(amounts: np.ndarray, space: Any, epsilon: float, some: np.ndarray) -> Law:
    """They are not clipped: a table's bounds are only those of what was logged."""
    return Mixture(Point(amounts[some]), uniform_law(space, len(some)), epsilon) if epsilon else Point(amounts[some])
