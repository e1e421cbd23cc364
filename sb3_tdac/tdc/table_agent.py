"""A behaviour policy that is a table, inside the compiled loop. It acts and records; the engine learns in blocks."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED, Exchange, Steps, copy
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.policies.state_table import StateTable
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import pin

# How an observation leads to a row of the table.
ANY_STATE, BY_INDEX, BY_FEATURES = range(3)


class Table(NamedTuple):
    """
    :param features: With ``BY_FEATURES``, those of each row of ``chances``, in lexical order.
    :param observations: Filled in for each ``[step, stream]``, as are the next three.
    :param count: One number: the steps recorded.
    """

    exchange: Any
    lookup: int
    features: ndarray
    chances: ndarray
    deterministic: bool
    epsilon: float
    first_action: int
    rng: np.random.Generator
    observations: ndarray
    masks: ndarray
    actions: ndarray
    next_observations: ndarray
    n_steps: ndarray


def table_obstacle(encoder: Encoder, *policies: BoundPolicy) -> str | None:
    """Why the compiled loop cannot follow these policies, if there is a reason. The uniform policy is a table."""
    for policy in policies:
        if not (isinstance(policy.source, StateTable | None) and isinstance(policy.space, spaces.Discrete)):
            return "the target and behaviour policies are not both tables of Discrete actions"
    if not isinstance(encoder.space, spaces.Discrete | spaces.Box) or encoder.is_pixel.any():
        return "the observations are neither Discrete nor plain numbers"
    return None


class TableAgent:
    """
    It draws the same numbers as ``BoundPolicy.act``, and takes the same actions with them.

    :param features: Those of the MDP's states, if the table is indexed by them.
    :param shape: The most steps in a stretch, and the number of streams.
    """

    def __init__(
        self, policy: BoundPolicy, encoder: Encoder, features: ndarray | None, rng: Any, shape: tuple[int, int]
    ) -> None:
        assert isinstance(policy.space, spaces.Discrete)
        self.policy, self.shape, self._space = policy, shape, encoder.space
        n_actions, source = int(policy.space.n), policy.source
        lookup, keys, chances = ANY_STATE, np.zeros((0, encoder.size)), np.ones((1, n_actions)) / n_actions
        if source is not None and isinstance(encoder.space, spaces.Discrete):
            lookup, chances = BY_INDEX, source.table
        elif source is not None:
            order = np.lexsort(encoder(features).T[::-1])
            lookup, keys, chances = BY_FEATURES, encoder(features)[order], source(features).table()[order]
        self._table = Table(
            pin(Exchange.zeros(shape[1], encoder.size, n_actions, n_components=1, n_rates=0)),
            lookup=lookup,
            features=keys,
            chances=np.array(chances, np.float64, order="C"),
            deterministic=bool(policy.fixed.deterministic),
            epsilon=float(policy.fixed.epsilon),
            first_action=int(policy.space.start),
            rng=rng,
            observations=np.zeros((*shape, encoder.size)),
            masks=np.zeros((*shape, n_actions), bool),
            actions=np.zeros(shape, np.int64),
            next_observations=np.zeros((*shape, encoder.size)),
            n_steps=np.zeros(1, np.int64),
        )
        self._agent = Agent.of(_act, _record, pin(self._table), self._table.exchange, encoder)

    def begin(self, starts: ndarray) -> Agent:
        """Get ready for a stretch. ``starts`` says which streams are at the start of an episode."""
        self._starts, self._table.n_steps[0] = starts, 0
        self._table.exchange.group.masks[...] = True
        return self._agent

    def steps(self, rewards: ndarray, endings: ndarray, has_masks: bool) -> Steps:
        """The stretch as the Python loop would have given it, from its ``[step, stream]`` arrays."""
        table, (n_steps, n_streams) = self._table, rewards.shape
        return Steps(
            observations=self._decoded(table.observations[:n_steps]),
            actions=table.actions[:n_steps].astype(self.policy.space.dtype).ravel(),
            rewards=rewards.astype(np.float32).ravel(),
            next_observations=self._decoded(table.next_observations[:n_steps]),
            endings=endings.flatten(),
            streams=np.tile(np.arange(n_streams), n_steps),
            starts=np.vstack([self._starts, endings[:-1] != CONTINUED]).ravel(),
            masks=table.masks[:n_steps].reshape(rewards.size, -1).copy() if has_masks else None,
        )

    def present(self) -> tuple[ndarray, ndarray]:
        """The observations and masks at which the loop stopped."""
        exchange = self._table.exchange.group
        return self._decoded(exchange.observations), exchange.masks

    def _decoded(self, encoded: ndarray) -> ndarray:
        space: Any = self._space
        numbers = encoded.argmax(axis=-1) + space.start if isinstance(space, spaces.Discrete) else encoded
        return numbers.astype(space.dtype).reshape(-1, *space.shape)


@Kernel
def _act(table: Table) -> bool:
    """False if a state has no row, or its mask leaves the policy no action."""
    exchange, step = table.exchange, table.n_steps[0]
    for stream in range(len(exchange.observations)):
        observation, mask = exchange.observations[stream], exchange.masks[stream]
        share, explores = table.rng.random(), table.rng.random() < table.epsilon
        state = _find(table, observation)
        action = -1 if state < 0 else _choose(table.chances[state], mask, share, table.deterministic, explores)
        if action < 0:
            return False
        exchange.actions[stream, 0] = table.actions[step, stream] = table.first_action + action
        copy(observation, table.observations[step, stream])
        copy(mask, table.masks[step, stream])
    return True


@Kernel
def _record(table: Table) -> bool:
    following, step = table.exchange.next_observations, table.n_steps[0]
    for stream in range(len(following)):
        copy(following[stream], table.next_observations[step, stream])
    table.n_steps[0] += 1
    return True


@helper
def _find(table: Table, observation: ndarray) -> int:
    """The observation's row, or -1."""
    if table.lookup == ANY_STATE:
        return 0
    if table.lookup == BY_INDEX:
        for i in range(len(observation)):
            if observation[i]:
                return i
    low, high = 0, len(table.features)
    while low < high:
        middle, i = (low + high) // 2, 0
        while i < len(observation) and table.features[middle, i] == observation[i]:
            i += 1
        if i == len(observation):
            return middle
        low, high = (low, middle) if observation[i] < table.features[middle, i] else (middle + 1, high)
    return -1


@helper
def _choose(chances: ndarray, mask: ndarray, share: float, deterministic: bool, explores: bool) -> int:
    """The action that a uniform draw stands for, or -1 if the policy has none that is allowed."""
    total, best, highest = 0.0, -1, 0.0
    for action in range(len(mask)):
        if mask[action]:
            total += 1.0 if explores else chances[action]
            if chances[action] > highest:
                best, highest = action, chances[action]
    if best < 0 or (deterministic and not explores):
        return best
    below = 0.0
    for action in range(len(mask)):
        if mask[action]:
            below += 1.0 if explores else chances[action]
            if below > share * total:
                return action
    return best
