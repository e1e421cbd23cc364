"""A log's rows, episode by episode, as a :class:`Sample`."""

from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.spaces import Batch, concatenate, map_batch, take
from sb3_tdac.intervals.sample import Sample
from sb3_tdac.logs.columns import check_column
from sb3_tdac.logs.episodes import Chain, arrange


class ArrangedRows:
    """``order`` lists the rows that are used, and ``starts`` the places in it at which an episode starts."""

    def __init__(self, chain: Chain, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.chain, self.observation_space, self.action_space = chain, observation_space, action_space
        self.order, self._episodes, self.starts, self.in_order = arrange(chain)

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def observations(self) -> Batch:
        """The rows' observations, and then their next ones. A policy is not asked about a terminal observation."""
        now, following = (
            take(check_column(name, getattr(self.chain, name), self.observation_space, finite=False), self.order)
            for name in ("observations", "next_observations")
        )
        ended = self.chain.terminations[self.order]
        return concatenate([now, map_batch(lambda last, live: np.where(ended, live.T, last.T).T, following, now)])

    def sample(self) -> Sample:
        chain, order = self.chain, self.order
        states, next_states = np.split(Encoder(self.observation_space)(self.observations), 2)
        actions = check_column("actions", chain.actions, self.action_space, finite=False)[order]
        return Sample(
            *(states, actions.reshape(len(order), -1).astype(np.float64), chain.rewards[order].astype(np.float64)),
            *(next_states, chain.terminations[order], self._episodes),
            np.ones(len(order)) if chain.weights is None else chain.weights[order],
            None if chain.behavior_log_probs is None else chain.behavior_log_probs[order].astype(np.float64),
            *(states[self.starts], self.starts),
        )
