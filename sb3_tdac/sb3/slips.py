"""Noticing mistakes in a user's own loop that no single call shows."""

from collections import Counter

import numpy as np

from sb3_tdac.core.spaces import Batch, map_batch

WATCHED_STEPS, ENOUGH = 100, 20  # A slip in a loop's code shows at once, so later steps need not pay for the search.

MESSAGES = {
    "swapped": (
        "act keeps getting, as its observation, the value that observe got as the reward, so STAC is probably learning "
        "nonsense. The order is observe(reward, next_observation)."
    ),
    "stale": (
        "observe keeps getting the observation that act has just had, though the next act gets another, so STAC cannot "
        "see what its actions do. Give observe the observation that follows the action."
    ),
}


class Slips:
    """Compares each call of the first steps with the one before."""

    def __init__(self) -> None:
        self.steps_left = WATCHED_STEPS
        self._counts: Counter[str] = Counter()
        self._acted_in: Batch = None
        self._outcome: tuple[float, Batch] | None = None

    def note_outcome(self, reward: float, following: Batch, goes_on: bool) -> None:
        self._outcome = (reward, following) if goes_on else None

    def review(self, observation: Batch) -> str | None:
        """Call it for each ``act``. Returns the key of a slip that has now been seen often enough."""
        slip = None
        if self._outcome is not None and not are_equal(observation, self._outcome[1]):
            reward, following = self._outcome
            if are_equal(following, self._acted_in):
                slip = "stale"
            elif isinstance(observation, np.ndarray) and observation.size == 1:
                slip = "swapped" if np.isclose(observation.item(), reward, rtol=1e-6, atol=0) else None
        self.steps_left -= 1
        self._acted_in, self._outcome = observation, None
        self._counts.update([slip] if slip else [])
        return slip if slip and self._counts[slip] == ENOUGH else None


def are_equal(left: Batch, right: Batch) -> bool:
    same = map_batch(np.array_equal, left, right)
    return all(same.values()) if isinstance(same, dict) else same
