"""STAC's exploration while the reward is flat."""

import numpy as np

from sb3_tdac.stac import settings as at

EVENTS_NEEDED = 20
BLOCK = 1024  # updates; the first block holds nothing, so a task with informative rewards never meets the search
HOLDS = (1, 2, 4, 8, 16, 32, 64)  # steps, for one block each in turn


class Search:
    """
    Fresh noise at every step mostly cancels, so it seldom reaches a distant reward. Until enough events have been seen,
    the noise behind the actions is therefore held for several steps. An event is a termination, or a reward that
    differs from the first.

    :param estimates: A view of the model's, which keep the count and the first reward.
    """

    def __init__(self, estimates: np.ndarray) -> None:
        self.estimates = estimates

    def is_over(self) -> bool:
        return self.estimates.item(at.EVENTS) >= EVENTS_NEEDED

    def observe(self, rewards: np.ndarray, endings: np.ndarray, n_updates: int) -> None:
        """Count the events in one step of each environment."""
        if n_updates == 0 and self.estimates[at.EVENTS] == 0:
            self.estimates[at.FIRST_REWARD] = rewards[0]
        events = (rewards != self.estimates[at.FIRST_REWARD]) | (endings == at.TERMINATED)
        self.estimates[at.EVENTS] += np.count_nonzero(events)


def hold_noise(uniform: np.ndarray, seed: int, n_updates: int) -> None:
    """Replace fresh noise by held noise. That depends only on the arguments, so a saved model need not store it."""
    steps = HOLDS[n_updates // BLOCK % len(HOLDS)]
    if steps > 1:
        np.random.default_rng([seed, n_updates - n_updates % steps]).random(out=uniform)
