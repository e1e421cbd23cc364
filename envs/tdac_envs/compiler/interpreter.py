"""Runs a simulator whose functions Numba cannot compile."""

from numbers import Real
from typing import Any

import numpy as np

from tdac_envs.compiler.simulator import FILL_MASK, RESTART, Simulator


def interpret(simulator: Simulator, what: int) -> tuple[float, bool]:
    """``operate``, in Python."""
    state, params, result = simulator.state, simulator.params, (0.0, False)
    if what == FILL_MASK:
        simulator.mask[:] = False
        _check_none("action_mask", simulator.action_mask(state, params, simulator.mask))
        return result
    if what == RESTART:
        state[:] = 0
        _check_none("reset", simulator.reset(state, params, simulator.rng))
    else:
        result = _checked_result(
            _without_info(simulator.step(state, simulator.action, params, simulator.rng), simulator.info)
        )
    simulator.observation[:] = 0
    _check_none("observe", simulator.observe(state, params, simulator.observation))
    return result


def _check_none(role: str, result: Any) -> None:
    if result is not None:
        raise ValueError(f"{role} returned {result!r}, which would be ignored. Fill the array in place: x[:] = ...")


def _without_info(result: Any, info: np.ndarray) -> Any:
    """Moves the third value into ``info``."""
    has_third = isinstance(result, tuple | list) and len(result) == 3
    if not len(info):
        if has_third:
            raise ValueError(
                f"step returned {result!r}, and the third value would be lost. Return two things, or name its "
                "numbers, as in CompiledEnv(..., info=['hours'])."
            )
        return result
    third = result[2] if has_third else ()
    is_many = isinstance(third, tuple | list) or np.ndim(third) > 0
    numbers = third if is_many else [third]
    if len(numbers) != len(info) or not all(isinstance(number, Real | np.bool_) for number in numbers):
        raise ValueError(
            f"step returned {result!r}, but info has {len(info)} names. Return three things: the reward, whether "
            "the episode ended, and a tuple with a number for each name."
        )
    info[:] = numbers
    return result[:2]


def _checked_result(result: Any) -> tuple[float, bool]:
    if isinstance(result, tuple | list) and len(result) == 2:
        reward, terminated = map(np.asarray, result)
        # A number for the ending, above all after a bool, suggests that the two have changed places.
        kinds = reward.dtype.kind + terminated.dtype.kind
        if reward.size == terminated.size == 1 and (kinds == "bb" or (kinds[0] in "fiu" and kinds[1] in "biu")):
            return float(reward.item()), bool(terminated)
    raise ValueError(
        f"step returned {result!r}. Return two things: a number, the reward, and a bool, whether the episode ended."
    )
