"""What the user wants to maximise: the unit that reward is counted per, and the limits on other numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from sb3_tdac.core.checks import LARGEST_SINGLE, Misfit, as_numbers

STEP, EPISODE = "step", "episode"
AUTO = "auto"  # A learner's reward counts per step until its first termination, and per episode from then on.

_ADDED_BY_WRAPPERS = ("TimeLimit.truncated", "terminal_observation", "episode")


@dataclass(frozen=True)
class Goal:
    """
    :param per: ``STEP``, ``EPISODE``, or the name of a duration in ``info``.
    :param limits: For names in ``info``, the most that each may average per the same unit.
    """

    per: str = STEP
    limits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def checked(cls, per: Any, limits: Any) -> Self:
        if not isinstance(per, str) or not per:
            raise ValueError(
                f"per is {per!r}, which names no unit. Use 'step', 'episode' or the name of a key of info."
            )
        if limits is not None and not (isinstance(limits, Mapping) and all(isinstance(name, str) for name in limits)):
            raise ValueError(f"limits is {limits!r}, so it cannot be read. Use a dict such as {{'short': 0.25}}.")
        for name, limit in (limits or {}).items():
            if isinstance(limit, bool) or not isinstance(limit, Real) or not math.isfinite(limit):
                raise ValueError(
                    f"The limit on {name!r} is {limit!r}, which is not a finite number, so no step was taken. Give the "
                    "most that it may average. For a least value, report the number's negative and limit that."
                )
            if name == per:
                raise ValueError(
                    f"limits holds {name!r}, which is also per, so its mean is always 1. Limit another number."
                )
        return cls(per, {name: float(limit) for name, limit in (limits or {}).items()})

    @property
    def duration(self) -> str | None:
        """The name of a step's duration, if steps differ in that."""
        return None if self.per in (STEP, EPISODE) else self.per

    @property
    def names(self) -> tuple[str, ...]:
        """What each step's ``info`` must hold: the limited numbers, and last any duration."""
        return (*self.limits, *([self.duration] if self.duration else ()))

    def read(self, info: Any) -> list[float]:
        """The checked value of each of :attr:`names`."""
        numbers = [self._number(info, name) for name in self.names]
        if self.duration and numbers[-1] < 0:
            raise Misfit(f"the negative duration info[{self.per!r}] = {numbers[-1]:g}", "Give one of 0 or more.")
        return numbers

    def _number(self, info: Any, name: str) -> float:
        fix = f"Give it one finite number at every step, since {'per' if name == self.per else 'limits'} names it."
        if not hasattr(info, "keys") or name not in info:
            known = [key for key in getattr(info, "keys", list)() if key not in _ADDED_BY_WRAPPERS]
            fix += " Or use per='step' or per='episode'." * (name == self.per)
            raise Misfit(f"an info without {name!r} (it has {known or 'no keys'})", fix)
        if not isinstance(value := info[name], float | int | np.float32):
            array = as_numbers(f"info[{name!r}]", value, fix)
            if array.size != 1:
                raise Misfit(f"info[{name!r}] of shape {array.shape}", fix)
            value = array.item()
        if not abs(value) <= LARGEST_SINGLE:
            raise Misfit(f"info[{name!r}] with the value {value} (NaN or infinite)", fix)
        return float(value)


class Idling(NamedTuple):
    """
    The idle steps after each termination in a model's objective, for whatever scores a policy as that model would.

    :param pay: What each idle step pays.
    """

    delay: float = 0.0
    pay: float = 0.0
