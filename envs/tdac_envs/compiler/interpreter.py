"""Runs a simulator whose functions Numba cannot compile."""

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
        result = _checked_result(simulator.step(state, simulator.action, params, simulator.rng))
    simulator.observation[:] = 0
    _check_none("observe", simulator.observe(state, params, simulator.observation))
    return result


def _check_none(role: str, result: Any) -> None:
    if result is not None:
        raise ValueError(f"{role} returned {result!r}, which would be ignored. Fill the array in place: x[:] = ...")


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
