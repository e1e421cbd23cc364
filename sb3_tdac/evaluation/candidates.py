"""Asks the candidates, in whatever form the user has them, what they would do in the rows of a log."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import check_spaces, take
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, ArrangedRows, PolicyAt, Sample
from sb3_tdac.logs.columns import Layout, action_space_of, check_size, observation_space_of
from sb3_tdac.logs.transitions import Transitions, provenance_of
from sb3_tdac.policies.distributions import Choices, Distribution, Mixture, Point, allowed_only, uniform_over
from sb3_tdac.policies.frozen_model import FrozenModel
from sb3_tdac.policies.policy import BoundPolicy, FixedPolicy, own_spaces
from sb3_tdac.policies.rules import UserRule
from sb3_tdac.policies.state_table import StateTable

MOST_LENDERS = 20_000  # rows, among which a like state is sought
MOST_FLAGS = 64  # of a mask, that become columns

_UNMASKED = (
    "The model was trained under action masks, but the log has none, so it is judged as taking forbidden actions too. "
    "Give the log its action_masks, or wrap the model in a function that works them out and passes them to predict."
)


class LogRows(ArrangedRows):
    def __init__(self, log: Transitions, policies: list[FixedPolicy]) -> None:
        mdp, self.layout, _ = provenance_of(log)
        self.mdp_states = None if mdp is None else (mdp.features, mdp.terminal)
        observation_space, action_space = _spaces(log, policies)
        check_spaces(observation_space, action_space)
        n_actions = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        check_size(len(log), spaces.flatdim(observation_space), n_actions)
        super().__init__(log, observation_space, action_space)
        if len(self) < LEAST_ROWS:
            raise ValueError(f"The log has {len(self)} transitions, too few for any interval. Log hundreds or more.")
        if not self.history.weights[self.history.steps.starts].any():
            raise ValueError("No row of the log starts an episode, so no value has a start. Include each one's first.")

    @cached_property
    def masks(self) -> np.ndarray | None:
        """One for each of ``observations``. Where a cut-off episode's last was not seen, a like state lends its own."""
        from sklearn.metrics import pairwise_distances_argmin  # It is slow to import.

        steps = self.history.steps
        following = self.history.next_masks
        if steps.masks is None or following is None:
            return None
        following = np.where(steps.terminations[:, None], steps.masks, following)
        if (unseen := np.flatnonzero(~following.any(axis=1))).size:
            lenders = slice(None, None, len(self) // MOST_LENDERS + 1)
            encode = Encoder(self.observation_space)
            known = encode(take(steps.observations, lenders))
            asked = encode(take(steps.next_observations, unseen))
            scale = known.std(axis=0) + 1e-12
            following[unseen] = steps.masks[lenders][pairwise_distances_argmin(asked / scale, known / scale)]
        return np.concatenate([steps.masks, following])

    def under_masks(self, ask: Callable[[np.ndarray | None], Distribution], points: np.ndarray) -> Distribution:
        """A lent mask is only a guess, so it gives way if it leaves the policy no action."""
        if self.masks is None or self.history.next_masks is None:
            return ask(None)
        try:
            return ask(self.masks[points])
        except ValueError:
            rows = points - len(self)
            lent = (rows >= 0) & ~self.history.next_masks[rows].any(axis=1) & ~self.history.steps.terminations[rows]
        return ask(self.masks[points] | lent[:, None])

    def sample(self) -> Sample:
        """What was allowed is a part of the state, which the observation may not show."""
        sample = super().sample()
        masks = self.masks
        if masks is None:
            return sample
        varying = np.flatnonzero(~masks.all(axis=0))[:MOST_FLAGS]
        return sample._replace(points=np.hstack([sample.points, masks[:, varying]]))

    @property
    def may_be_amounts(self) -> bool:
        """Whether the actions are a list of numbers that the user has not called labels."""
        numbers = self.layout is None or (self.layout.lists_numbers and self.layout.action_type is None)
        return numbers and isinstance(self.action_space, spaces.Discrete)

    def action_space_for(self, policy: FixedPolicy) -> spaces.Space:
        """A table shows only the actions that were logged, so a model keeps its own space if it is of that kind."""
        own = own_spaces(policy)[1]
        alike = type(own) is type(self.action_space) and own.shape == self.action_space.shape
        return own if self.layout and alike else self.action_space

    def warnings(self) -> list[Doubt]:
        disorder = (
            "Within an episode, many rows do not begin where the row before ends, so its first row may not be its "
            "start. Put each episode's rows in order of time, or leave out episode_ids."
        )
        return [] if self.history.in_order else [Doubt(disorder, "disorder")]


def _spaces(log: Transitions, policies: list[FixedPolicy]) -> tuple[spaces.Space, spaces.Space]:
    """The log's own, else those of a model among the policies, else what the data show."""
    observed, acted = next((pair for pair in map(own_spaces, policies) if pair[0]), (None, None))
    observation_space = log.observation_space or observed or observation_space_of(log.observations)
    return observation_space, log.action_space or acted or action_space_of(log.actions)


class Candidates:
    """
    Collects the policies. ``labels`` are the table's actions, and then any others that some policy takes. ``policies``
    may be called once all are added. ``notes`` say how a model's numbers were matched with the table's labels.
    """

    def __init__(self, rows: LogRows) -> None:
        self.rows = rows
        self.labels = list(rows.layout.action_labels) if rows.layout else []
        self.policies: dict[str, PolicyAt] = {}
        self.notes: dict[str, list[str]] = {}
        self.warnings: dict[str, list[Doubt]] = {}

    @property
    def action_space(self) -> spaces.Space:
        return spaces.Discrete(len(self.labels)) if self.labels else self.rows.action_space

    def add(self, name: str, policy: FixedPolicy) -> None:
        rows = self.rows
        self.notes[name] = []
        bound = BoundPolicy(policy, rows.observation_space, rows.action_space_for(policy), rows.mdp_states)
        if rows.layout is None:
            policy_at: PolicyAt = partial(self._ask, bound)
        elif callable(bound.source) and not isinstance(bound.source, FrozenModel | StateTable):
            policy_at = self._rule(bound, rows.layout)
        else:
            policy_at = self._model(name, bound, rows.layout)
        unmasked = rows.masks is None and isinstance(bound.source, FrozenModel) and bound.source.learnt_under_masks
        self.policies[name] = policy_at
        self.warnings[name] = [Doubt(_UNMASKED, "masks")] if unmasked else []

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
        from sb3_tdac.logs.table import place_labels

        labels = layout.action_labels
        space = bound.space
        readings = []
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
    first = np.zeros(1, np.int64)
    allowed = np.ones((1, n_logged)) if masks is None else masks
    table = allowed_only(Choices([table], first), None if masks is None else _widened(masks, table.shape[1])).table()
    if fixed.deterministic:
        table = np.eye(table.shape[1], dtype=table.dtype)[table.argmax(axis=1)]
    table *= 1 - fixed.epsilon
    table[:, :n_logged] += fixed.epsilon * allowed / allowed.sum(axis=1, keepdims=True)
    return Choices([table], first)


def _amounts(amounts: np.ndarray, space: Any, epsilon: float, some: np.ndarray) -> Distribution:
    """They are not clipped: a table's bounds are only those of what was logged."""
    return Mixture(Point(amounts[some]), uniform_over(space, len(some)), epsilon) if epsilon else Point(amounts[some])
