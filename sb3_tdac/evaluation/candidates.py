"""Asks the candidates, in whatever form the user has them, what they would do in the rows of a log."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import take
from sb3_tdac.evaluation.intervals.sample import PolicyAt
from sb3_tdac.evaluation.rows import LogRows
from sb3_tdac.logs.layout import Layout
from sb3_tdac.policies.distributions import Choices, Distribution, Mixture, Point, allowed_only, uniform_over
from sb3_tdac.policies.frozen_model import FrozenModel
from sb3_tdac.policies.policy import BoundPolicy, FixedPolicy
from sb3_tdac.policies.rules import UserRule
from sb3_tdac.policies.state_table import StateTable

_UNMASKED = (
    "The model was trained under action masks, but the log has none, so it is judged as taking forbidden actions too. "
    "Give the log its action_masks, or wrap the model in a function that works them out and passes them to predict."
)


class Candidates:
    """
    Collects the policies. ``labels`` are the table's actions, and then any others that some policy takes. ``policies``
    may be called once all are added. ``notes`` say how a model's numbers were matched with the table's labels.
    """

    def __init__(self, rows: LogRows) -> None:
        self.rows, self.labels = rows, list(rows.layout.action_labels) if rows.layout else []
        self.policies: dict[str, PolicyAt] = {}
        self.notes: dict[str, list[str]] = {}
        self.warnings: dict[str, list[Doubt]] = {}

    @property
    def action_space(self) -> spaces.Space:
        return spaces.Discrete(len(self.labels)) if self.labels else self.rows.action_space

    def add(self, name: str, policy: FixedPolicy) -> None:
        rows, self.notes[name] = self.rows, []
        bound = BoundPolicy(policy, rows.observation_space, rows.action_space_for(policy), rows.mdp_states)
        if rows.layout is None:
            policy_at: PolicyAt = partial(self._ask, bound)
        elif callable(bound.source) and not isinstance(bound.source, FrozenModel | StateTable):
            policy_at = self._rule(bound, rows.layout)
        else:
            policy_at = self._model(name, bound, rows.layout)
        unmasked = rows.masks is None and isinstance(bound.source, FrozenModel) and bound.source.learnt_under_masks
        self.policies[name], self.warnings[name] = policy_at, [Doubt(_UNMASKED, "masks")] * unmasked

    def _ask(self, bound: BoundPolicy, some: np.ndarray) -> Distribution:
        return self.rows.under_masks(partial(bound, take(self.rows.observations, some)), some)

    def _ask_by_label(self, bound: BoundPolicy, places: np.ndarray, some: np.ndarray) -> Distribution:
        """:param places: The place in ``labels`` of each of the model's actions."""

        def ask(masks: np.ndarray | None) -> Distribution:
            own = None if masks is None else _widened(masks, len(self.labels))[:, places]
            return bound(take(self.rows.observations, some), own)

        return self._placed(self.rows.under_masks(ask, some).table(), places)

    def _placed(self, table: np.ndarray, places: np.ndarray) -> Distribution:
        """:param places: The place in ``labels`` of each of the table's columns."""
        full = np.zeros((len(table), len(self.labels)))
        full[:, places] = table
        return Choices([full], np.zeros(1, np.int64))

    def _model(self, name: str, bound: BoundPolicy, layout: Layout) -> PolicyAt:
        """Its action k is the table's k if the table has whole numbers, and otherwise the table's k-th label."""
        from sb3_tdac.logs.table_actions import place_labels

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
            self.notes[name] = [f"Check that {', and that '.join(readings)}. If not, wrap the model in a function."]
        return partial(self._ask_by_label, bound, places) if labels else partial(self._ask, bound)

    def _rule(self, bound: BoundPolicy, layout: Layout) -> PolicyAt:
        """The function sees the whole table at once, so one that ranks the rows or takes a median means one thing."""
        from sb3_tdac.logs.rules import Rule  # pandas is slow to import.

        function = bound.source.function if isinstance(bound.source, UserRule) else bound.source
        rule = Rule(function, layout, self.rows.observations)
        fixed = bound.fixed
        if not self.labels:
            return partial(_amounts, rule.amounts(), bound.space, fixed.epsilon)
        table, self.labels = rule.chances(self.labels)
        ask = partial(_restricted, table, fixed, len(layout.action_labels))
        table = self.rows.under_masks(ask, np.arange(len(table))).table()
        return lambda some: self._placed(table[some], np.arange(table.shape[1]))


def _widened(masks: np.ndarray, n_labels: int) -> np.ndarray:
    """A table's masks say nothing against an action that it never shows."""
    return np.pad(masks, [(0, 0), (0, n_labels - masks.shape[1])], constant_values=True)


def _restricted(table: np.ndarray, fixed: FixedPolicy, n_logged: int, masks: np.ndarray | None) -> Distribution:
    """A rule's chances under the masks. Its random actions are those of the table."""
    first, allowed = np.zeros(1, np.int64), np.ones((1, n_logged)) if masks is None else masks
    table = allowed_only(Choices([table], first), None if masks is None else _widened(masks, table.shape[1])).table()
    if fixed.deterministic:
        table = np.eye(table.shape[1], dtype=table.dtype)[table.argmax(axis=1)]
    table *= 1 - fixed.epsilon
    table[:, :n_logged] += fixed.epsilon * allowed / allowed.sum(axis=1, keepdims=True)
    return Choices([table], first)


def _amounts(amounts: np.ndarray, space: Any, epsilon: float, some: np.ndarray) -> Distribution:
    """They are not clipped: a table's bounds are only those of what was logged."""
    return Mixture(Point(amounts[some]), uniform_over(space, len(some)), epsilon) if epsilon else Point(amounts[some])
