"""The calls of a user's own loop: whose turn it is, and the checks of what each call brings."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.checks import (
    LARGEST_SINGLE,
    GivenAction,
    GivenObservation,
    MaskCheck,
    Misfit,
    as_numbers,
    check_flags,
    check_reward,
)
from sb3_tdac.core.errors import warn
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED
from sb3_tdac.core.spaces import ActionRows, Batch, map_batch
from sb3_tdac.core.step_rules import ByUpdate

WATCHED_STEPS, ENOUGH = 100, 20  # A mistake in a loop's code shows at once, so later steps need not pay for the search.
_MISTAKES = {
    "swapped": (
        "act keeps getting, as its observation, the value that observe got as the reward, so the model is probably "
        "learning nonsense. The order is observe(reward, next_observation)."
    ),
    "stale": (
        "observe keeps getting the observation that act has just had, though the next act gets another, so the model "
        "cannot see what its actions do. Give observe the observation that follows the action."
    ),
}
_FLAGS = (bool, np.bool_)
_AGAIN = "Call observe again, or act to skip this step."


@dataclass
class Turn:
    """
    Where the user's loop stands. It is saved with the model.

    :param action: The one that awaits ``observe``, if any does.
    :param may_skip: Whether a call has been refused or the model loaded since that action, so that ``act`` may give
        its step up.
    :param last_reward: That of an episode's last step, if its update waits for the next episode's first observation.
    :param last_numbers: Those of its ``info``.
    :param episode_return: NaN if some of the episode's steps were not seen.
    :param n_overridden: Since the last log dump.
    """

    action: np.ndarray | None = None
    may_skip: bool = False
    last_reward: float | None = None
    episode_return: float = 0.0
    episode_length: int = 0
    n_overridden: int = 0
    last_ending: int = TERMINATED
    last_numbers: list[float] = field(default_factory=list)

    def skip(self) -> None:
        """Go on with some of the episode's steps unseen."""
        self.action = None
        self.episode_return = math.nan

    def finish(self, reward: float, ending: int) -> dict[str, float] | None:
        """Count the step under way. If it ends an episode that was seen whole, return that as a ``Monitor`` would."""
        self.action = None
        self.episode_return += reward
        self.episode_length += 1
        if ending == CONTINUED:
            return None
        episode = {"r": self.episode_return, "l": self.episode_length}
        self.episode_return = 0.0
        self.episode_length = 0
        return None if math.isnan(episode["r"]) else episode


class Intake:
    """
    It knows nothing of the model, so a call that it refuses cannot have changed that. It also compares each of the
    first calls with the one before, for mistakes that no single call shows. ``step`` is for messages.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        space = observation_space
        is_short = isinstance(space, spaces.Box) and space.dtype == np.float32 and spaces.flatdim(space) <= 32
        self._observation = (_Readings if is_short else GivenObservation)(space)
        self._action, self._masks = GivenAction(action_space), MaskCheck(action_space)
        self._rows = ActionRows(action_space)
        self._steps_to_watch = WATCHED_STEPS
        self._mistakes: Counter[str] = Counter()
        self._acted_in: Batch = None
        self._outcome: tuple[float, Batch] | None = None

    def for_act(self, turn: Turn | None, step: int, observation: Any, masks: Any) -> tuple[Batch, np.ndarray | None]:
        if turn is not None and turn.action is not None and not turn.may_skip:
            turn.may_skip = True
            raise ValueError(
                "act was called twice with no observe between, so the second call was ignored. Call observe with the "
                "first action's outcome; if that is lost, call act again, and its step is skipped."
            )
        try:
            batch = self._observation(observation)
            masks = None if masks is None else self._masks(masks, 1)
        except Misfit as misfit:
            raise _refusal(step, "act", misfit, "Call act again with a sound one.") from None
        if self._steps_to_watch:
            self._watch(batch)
        return batch, masks

    def for_observe(
        self, turn: Turn, step: int, goal: Goal, given: tuple
    ) -> tuple[float, Batch, int, list[float], Any]:
        """
        The reward, the next observation, the ending, the goal's numbers, and the action if it was an override.

        :param given: The arguments of ``observe``.
        """
        reward, observation, terminated, truncated, action, info = given
        is_at_info = False
        try:
            reward, batch = check_reward(reward), self._observation(observation)
            ending = _ending(terminated, truncated)
            done = None if action is None else self._override(self._action(action), turn)
            is_at_info = True
            numbers = goal.read(info) if goal.names else []
        except Misfit as misfit:
            turn.may_skip = True
            raise _refusal(step, "observe", misfit, f"{misfit.fix} {_AGAIN}" if is_at_info else _AGAIN) from None
        if self._steps_to_watch and ending == CONTINUED:
            self._outcome = reward, batch
        return reward, batch, ending, numbers, done

    def _watch(self, observation: Batch) -> None:
        if self._outcome is not None and not are_equal(observation, self._outcome[1]):
            reward, following = self._outcome
            is_number = isinstance(observation, np.ndarray) and observation.size == 1
            if are_equal(following, self._acted_in):
                self._count("stale")
            elif is_number and np.isclose(observation.item(), reward, rtol=1e-6, atol=0):
                self._count("swapped")
        self._steps_to_watch -= 1
        self._acted_in = observation
        self._outcome = None

    def _count(self, mistake: str) -> None:
        self._mistakes[mistake] += 1
        if self._mistakes[mistake] == ENOUGH:
            warn(_MISTAKES[mistake], mistake)

    def _override(self, done: Any, turn: Turn) -> Any:
        assert turn.action is not None
        if isinstance(done, dict | tuple):
            return None if np.array_equal(*self._rows.rows([done, turn.action[0]])) else done
        return done if (done != turn.action[0]).any() else None


class _Readings(GivenObservation):
    """A few float32s. Sensors give lists and float64s, whose general check would take longer than the update."""

    def __call__(self, value: Any) -> Batch:
        if type(value) is not np.ndarray:
            value = np.atleast_1d(as_numbers("an observation", value, ""))
        if value.dtype == np.float64 and value.ndim == 1 and math.hypot(*value.tolist()) < LARGEST_SINGLE:
            value = value.astype(np.float32)
        return self._check.one(value)


def _refusal(step: int, call: str, misfit: Misfit, fix: str) -> ValueError:
    return ValueError(f"At step {step} {call} got {misfit.fact}, so nothing was learnt from it. {fix}")


def _ending(terminated: Any, truncated: Any) -> int:
    if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
        terminated = check_flags("a terminated flag", terminated, 1)[0]
        truncated = check_flags("a truncated flag", truncated, 1)[0]
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else CONTINUED


def are_equal(left: Batch, right: Batch) -> bool:
    same = map_batch(np.array_equal, left, right)
    return all(same.values()) if isinstance(same, dict) else same


def missing_context(rates: dict[str, Any], progress: float, is_normalised: bool) -> Iterator[tuple[str, str]]:
    """The kind and the text of a warning for each thing that ``learn`` supplies and a user's loop does not."""
    for name, rate in rates.items():
        if callable(rate) and not isinstance(rate, ByUpdate):
            yield (
                f"{name}_schedule",
                f"{name} is a schedule over the length of a run, and your own loop has no length, so it stays at "
                f"{rate(progress):g}. Set model.{name} to a number or a ByUpdate.",
            )
    if is_normalised:
        yield (
            "normalization",
            "This model learns under VecNormalize, which act and observe bypass, so raw values would mislead it. "
            "Pass them through the wrapper's normalize_obs and normalize_reward, or train without the wrapper.",
        )
