"""Errors, and the checks of arguments that raise them."""

import math
from collections.abc import Collection
from numbers import Real


class DivergenceError(ValueError):
    """An update would have made the weights overflow. It was not applied, so the model can still be saved."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, which is unknown. Use one of {', '.join(map(repr, choices))}.")


def check_range(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """``value`` as a finite float from ``low`` to ``high``."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high:
            return number
    lower = f" of at least {low:g}" if low > -math.inf else ""
    upper = f" and at most {high:g}" if high < math.inf else ""
    raise ValueError(f"{name} is {value!r}, which is outside its range. Use a finite number{lower}{upper}.")


def check_count(name: str, value: object, low: int = 1) -> int:
    """``value`` as an int. Whole floats such as ``1e5`` are accepted, since SB3 accepts them."""
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer() and not value < low:
        return int(value)  # type: ignore[call-overload]
    raise ValueError(f"{name} is {value!r}, which is not a valid count. Use a whole number of at least {low}.")


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}, which is not a switch. Use True or False.")
    return bool(value)
