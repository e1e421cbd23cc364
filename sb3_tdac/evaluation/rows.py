"""The rows of a log that candidates are judged on, and the spaces that they are read in."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.errors import Doubt
from sb3_tdac.core.spaces import check_spaces, take
from sb3_tdac.evaluation.intervals.rows import ArrangedRows
from sb3_tdac.evaluation.intervals.sample import LEAST_ROWS, Sample
from sb3_tdac.logs.columns import action_space_of, check_size, observation_space_of
from sb3_tdac.logs.transitions import Transitions, provenance_of
from sb3_tdac.policies.distributions import Distribution
from sb3_tdac.policies.policy import FixedPolicy, own_spaces

MOST_LENDERS = 20_000  # rows, among which a like state is sought
MOST_FLAGS = 64  # of a mask, that become columns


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

        steps, following = self.history.steps, self.history.next_masks
        if steps.masks is None or following is None:
            return None
        following = np.where(steps.terminations[:, None], steps.masks, following)
        if (unseen := np.flatnonzero(~following.any(axis=1))).size:
            lenders, encode = slice(None, None, len(self) // MOST_LENDERS + 1), Encoder(self.observation_space)
            known, asked = encode(take(steps.observations, lenders)), encode(take(steps.next_observations, unseen))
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
        sample, masks = super().sample(), self.masks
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
