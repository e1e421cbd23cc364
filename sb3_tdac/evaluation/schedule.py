"""How many futures to run, and how long each is."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sb3_tdac.core.goal import EPISODE
from sb3_tdac.evaluation.players import Player
from sb3_tdac.evaluation.world import World
from sb3_tdac.kernels.futures import CUT, Futures

N_ENDLESS = 16  # futures in a round
LONG_EPISODE = 10_000  # steps; an episode may always last this long
TIMED = 0.01  # seconds


class Shape(NamedTuple):
    """
    :param is_endless: Whether the task is scored by long runs. If not, it is by whole episodes.
    :param longest: The steps after which an episode is cut off.
    """

    is_endless: bool
    longest: int

    def futures(self, key: int, n_steps: int, episode_length: float) -> Futures:
        """About this many steps, and the same futures for any policy."""
        if self.is_endless:
            return Futures(key, N_ENDLESS, max(n_steps // N_ENDLESS, 1), True)
        return Futures(key, max(round(n_steps / episode_length), 2), self.longest, False)

    def first_steps(self, key: int, n_steps: int) -> Futures:
        """About this many steps for each policy, so one whose episodes are shorter has more of them."""
        if self.is_endless:
            return Futures(key, N_ENDLESS // 4, max(4 * n_steps // N_ENDLESS, 1), True)
        return Futures(key, max(n_steps, 2), self.longest, False, n_steps)


def find_shape(world: World, players: Iterable[Player], n_steps: int, ends: bool = False) -> Shape:
    """
    :param n_steps: That each policy is to take in all.
    :param ends: Whether an episode is already known to be able to end.
    """
    longest, is_per_episode = max(n_steps // N_ENDLESS, LONG_EPISODE), world.goal.per == EPISODE
    if world.time_limit <= longest or (is_per_episode and world.has_time_limit):
        return Shape(False, world.time_limit)
    probe = Futures(
        0, 1, longest if is_per_episode else max(n_steps // N_ENDLESS, min(n_steps // 2, longest), 1), False
    )
    if ends or any(not world.run(player, probe)[0, CUT] for player in players):
        return Shape(False, longest)
    if is_per_episode:
        raise ValueError(
            f"per is 'episode', but no episode ended in {longest:,} steps, so there is no return to compare. Use "
            "per='step', or wrap the environment in a TimeLimit."
        )
    return Shape(True, longest)


def seconds_per_step(world: World, player: Player) -> float:
    world.run(player, Futures(0, 1, 1, True))  # It may load a kernel.
    n_steps = 8
    while True:
        began = time.perf_counter()
        world.run(player, Futures(0, 1, n_steps, True))
        if (seconds := time.perf_counter() - began) > TIMED:
            return seconds / n_steps
        n_steps *= 3


def affordable(n_steps: int, seconds: float, per_step: float) -> int:
    """Halved until it fits, so that the machine's speed seldom changes a result."""
    return max(n_steps >> max(math.ceil(math.log2(n_steps * per_step / seconds)), 0), 1)


def new_key(generator: np.random.Generator) -> int:
    """Never the 0 of the probes."""
    return int(generator.integers(1, 2**63))
