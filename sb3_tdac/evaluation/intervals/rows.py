"""A log's rows, episode by episode, as a :class:`Sample`."""

from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED
from sb3_tdac.core.spaces import Batch, concatenate, map_batch
from sb3_tdac.evaluation.intervals.sample import Sample
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import Transitions


class ArrangedRows:
    def __init__(self, log: Transitions, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.history = history_of(log, observation_space, action_space)

    def __len__(self) -> int:
        return len(self.history.rows)

    @cached_property
    def observations(self) -> Batch:
        """The rows' observations, and then their next ones. A policy is not asked about a terminal observation."""
        steps = self.history.steps
        now, following, ended = steps.observations, steps.next_observations, steps.terminations
        return concatenate([now, map_batch(lambda last, live: np.where(ended, live.T, last.T).T, following, now)])

    def sample(self) -> Sample:
        history, steps = self.history, self.history.steps
        return Sample(
            points=Encoder(self.observation_space)(self.observations),
            actions=steps.actions.reshape(len(self), -1).astype(np.float64),
            rewards=steps.rewards.astype(np.float64),
            terminations=steps.terminations,
            continues=steps.endings == CONTINUED,
            clusters=history.clusters,
            weights=history.weights,
            log_propensities=history.log_probs,
            starts=np.flatnonzero(steps.starts),
        )
