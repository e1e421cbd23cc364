"""The loop of ``learn`` as a kernel, for any agent and any simulator. It reaches both through pointers."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.checks import LARGEST, LARGEST_SINGLE
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, copy
from tdac_envs.compiler.internals import types
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import Pointer, PointerType, call, code, like
from tdac_envs.compiler.simulator import advance, fill_mask, restart

# Why the loop returned.
FINISHED, DIVERGED, BAD_MASK, BAD_REWARD, BAD_OBSERVATION, BAD_INFO = range(6)
# Entries of `Loop.position`: the steps that are complete, those that the simulators have taken, and the last stream.
COMPLETE, TAKEN, STREAM = range(3)


class Agent(NamedTuple):
    """
    :param act: The code of a kernel that takes ``engine``, fills in the exchange's actions, and returns False if it
        has diverged. ``update`` is the same for learning from the step.
    :param exchange: A pinned ``Exchange``.
    :param encoder: The ``Encoder`` of the exchange's observations.
    """

    act: Any
    update: Any
    engine: Any
    exchange: Any
    encoder: Any

    @classmethod
    def of(cls, act: Kernel, update: Kernel, engine: Any, exchange: Any, encoder: Any) -> "Agent":
        """The engine's type is erased, so that one compiled loop serves all."""
        signature = types.boolean(PointerType(types.none))
        kernels = [code(kernel.compiled((engine.numba_type,))) for kernel in (act, update)]
        act_code, update_code = (Pointer.to(kernel, signature, kernel) for kernel in kernels)
        return cls(act_code, update_code, Pointer.to(engine, types.none, engine), exchange, encoder)


class Loop(NamedTuple):
    """
    :param simulators: The address of each stream's pinned ``Simulator``, whose type ``template`` gives.
    :param mask_sizes: How many of a mask's flags belong to each component of an action.
    :param clocks: For each stream, the steps left in this episode and the steps in a whole one.
    :param info_places: Where each of the exchange's infos is among a simulator's, and ``info_floors`` its least value.
    :param rewards: Filled in for each step and stream, as is ``endings``.
    :param info_totals: The sum of each of the simulators' named numbers.
    """

    act: Any
    update: Any
    engine: Any
    exchange: Any
    template: Any
    simulators: ndarray
    columns: ndarray
    mask_sizes: ndarray
    clocks: ndarray
    info_places: ndarray
    info_floors: ndarray
    info_totals: ndarray
    rewards: ndarray
    endings: ndarray
    position: ndarray


@Kernel
def run(loop: Loop, rates: ndarray) -> int:
    """Take a step for each row of ``rates``. On a fault it stops with the faulty value still in its simulator."""
    exchange, position = loop.exchange, loop.position
    for step in range(len(rates)):
        for stream in range(len(loop.simulators)):
            position[STREAM] = stream
            simulator = like(loop.template, loop.simulators[stream])
            if len(loop.mask_sizes) > 0 and not _read_mask(simulator, loop.mask_sizes, exchange.masks[stream]):
                return BAD_MASK
        if not call(loop.act, loop.engine):
            return DIVERGED
        for stream in range(len(loop.simulators)):
            position[STREAM] = stream
            fault = _take_step(loop, step, stream)
            if fault:
                position[TAKEN] += 1
                return fault
        position[TAKEN] += 1
        copy(rates[step], exchange.rates)
        if not call(loop.update, loop.engine):
            return DIVERGED
        position[COMPLETE] += 1
    return FINISHED


@helper
def _take_step(loop: Loop, step: int, stream: int) -> int:
    exchange, simulator, clock = loop.exchange, like(loop.template, loop.simulators[stream]), loop.clocks[stream]
    copy(exchange.actions[stream], simulator.action)
    reward, terminated = advance(simulator)
    loop.rewards[step, stream] = reward
    if not abs(reward) <= LARGEST_SINGLE:
        return BAD_REWARD
    exchange.rewards[stream] = exchange.raw_rewards[stream] = np.float32(reward)  # as SB3's vectors round it
    for i in range(len(loop.info_places)):
        exchange.infos[stream, i] = number = simulator.info[loop.info_places[i]]
        if not loop.info_floors[i] <= number <= LARGEST_SINGLE:
            return BAD_INFO
    for i in range(len(loop.info_totals)):
        loop.info_totals[i] += simulator.info[i]
    clock[0] -= 1
    ending = TERMINATED if terminated else TRUNCATED if clock[0] <= 0 else CONTINUED
    loop.endings[step, stream] = exchange.endings[stream] = ending
    if not _encode(loop.columns, simulator.observation, exchange.next_observations[stream]):
        return BAD_OBSERVATION
    if ending == CONTINUED:
        copy(exchange.next_observations[stream], exchange.observations[stream])
        return FINISHED
    restart(simulator)
    clock[0] = clock[1]
    return FINISHED if _encode(loop.columns, simulator.observation, exchange.observations[stream]) else BAD_OBSERVATION


@helper
def _encode(columns: ndarray, raw: ndarray, out: ndarray) -> bool:
    """False if the observation is not in its space."""
    for i in range(len(out)):
        out[i] = 0
    for i in range(len(columns)):
        column = columns[i]
        value = np.float64(np.float32(raw[i])) if column.is_single else raw[i]
        if not abs(value) <= LARGEST:
            return False
        if column.is_whole and (value != np.floor(value) or value < column.low or value > column.high):
            return False
        if column.is_category:
            out[column.offset + int(value - column.low)] = 1
        else:
            out[column.offset] = value / column.divisor
    return True


@helper
def _read_mask(simulator: Any, sizes: ndarray, out: ndarray) -> bool:
    """False if some component has no action left."""
    fill_mask(simulator)
    start = 0
    for size in sizes:
        any_allowed = False
        for i in range(start, start + size):
            out[i] = simulator.mask[i]
            any_allowed |= out[i]
        if not any_allowed:
            return False
        start += size
    return True
