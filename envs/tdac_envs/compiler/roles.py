"""The parts that a user's function can play: what it takes, and what it must return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np

from tdac_envs.compiler.internals import types
from tdac_envs.compiler.simulator import SIGNATURES
from tdac_envs.compiler.vocabulary import family

PARAMETERS = {
    "reset": ("state", "params", "rng"),
    "step": ("state", "action", "params", "rng"),
    "observe": ("state", "params", "out"),
    "action_mask": ("state", "params", "out"),
}


@dataclass(frozen=True, eq=False)
class Role:
    """
    :param signature: Of the machine code. It takes vectors and generators, one for each of the ``parameters``, and
        returns nothing or a tuple of numbers. One more float64 vector receives any further numbers of the result.
    :param wanted: What the function must return, in words.
    :param accepts: Whether a Numba type is that.
    :param numbers: Flattens what the function returned in Python, and raises if it is not that.
    """

    name: str
    parameters: tuple[str, ...]
    signature: Any
    wanted: str
    accepts: Callable[[Any], bool]
    numbers: Callable[[Any], Sequence[float]]

    def run(self, function: Callable[..., Any], *arguments: Any) -> Sequence[float]:
        """As Python. An error says what the function was given."""
        named = zip(self.parameters, arguments, strict=True)
        given = [(name, value.copy()) for name, value in named if name not in ("params", "rng", "out")]
        try:
            return self.numbers(function(*arguments))
        except Exception as error:
            texts = [f"{name}={np.array2string(value, separator=', ', floatmode='unique')}" for name, value in given]
            error.add_note(f"{self.name} was called with {' and '.join(texts)}.")
            raise


@cache
def simulator_role(name: str, n_info: int = 0) -> Role:
    """One of ``PARAMETERS``. With ``n_info``, a step also returns that many numbers."""
    if name != "step":
        return Role(name, PARAMETERS[name], SIGNATURES[name], "nothing", _is_none, partial(_nothing, name))
    wanted = f"a number, a bool and a tuple of {n_info} numbers" if n_info else "a number and a bool"
    signature = SIGNATURES["step_with_info" if n_info else "step"]
    return Role(name, PARAMETERS[name], signature, wanted, partial(_is_outcome, n_info), partial(_outcome, n_info))


def _is_none(kind: Any) -> bool:
    return kind == types.none


def _is_number(kind: Any) -> bool:
    return family(kind) in ("float", "int", "bool") and not isinstance(kind, types.Optional)


def holds_numbers(kind: Any, count: int) -> bool:
    """Whether a Numba type can be so many numbers. The length of a vector or list is checked at run time."""
    if isinstance(kind, types.Array | types.List):
        return getattr(kind, "ndim", 1) == 1 and _is_number(kind.dtype)
    parts = list(kind) if isinstance(kind, types.BaseTuple) else [kind]
    return len(parts) == count and all(map(_is_number, parts))


def _is_outcome(n_info: int, kind: Any) -> bool:
    if not (
        isinstance(kind, types.BaseTuple) and len(kind) == 2 + bool(n_info) and all(map(_is_number, kind.types[:2]))
    ):
        return False
    return _are_in_order(family(kind[0])[0] + family(kind[1])[0]) and (not n_info or holds_numbers(kind[2], n_info))


def _are_in_order(kinds: str) -> bool:
    """From the letters of two dtypes. A number for the ending, above all after a bool, suggests a swap."""
    return kinds == "bb" or (kinds[0] in "fiu" and kinds[1] in "biu")


def _nothing(name: str, result: Any) -> tuple[()]:
    if result is not None:
        raise ValueError(f"{name} returned {result!r}, which would be ignored. Fill the array in place: x[:] = ...")
    return ()


def _outcome(n_info: int, result: Any) -> list[float]:
    info = _info(n_info, result)
    if isinstance(result, tuple | list) and len(result) == 2 + bool(n_info):
        reward, terminated = map(np.asarray, result[:2])
        if reward.size == terminated.size == 1 and _are_in_order(reward.dtype.kind + terminated.dtype.kind):
            return [float(reward.item()), bool(terminated), *info]
    raise ValueError(
        f"step returned {result!r}. Return two things: a number, the reward, and a bool, whether the episode ended."
    )


def _info(n_info: int, result: Any) -> Sequence[float]:
    has_third = isinstance(result, tuple | list) and len(result) == 3
    if not n_info:
        if has_third:
            raise ValueError(
                f"step returned {result!r}, and the third value would be lost. Return two things, or name its "
                "numbers, as in CompiledEnv(..., info=['hours'])."
            )
        return ()
    third = result[2] if has_third else ()
    numbers = third if isinstance(third, tuple | list) or np.ndim(third) > 0 else [third]
    if len(numbers) != n_info or not all(isinstance(number, Real | np.bool_) for number in numbers):
        raise ValueError(
            f"step returned {result!r}, but info has {n_info} names. Return three things: the reward, whether "
            "the episode ended, and a tuple with a number for each name."
        )
    return numbers
