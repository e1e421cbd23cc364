"""Scoring a policy as a kernel, for any policy and any simulator. It reaches both through pointers."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sb3_tdac.core.checks import LARGEST_SINGLE
from sb3_tdac.kernels.loop import _encode, _read_mask
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import call
from tdac_envs.compiler.simulator import advance, restart

# Why the kernel returned.
PAUSED, FINISHED, DIVERGED, BAD_MASK, BAD_ACTION, BAD_RESULT = range(6)
# Columns of the totals. `CUT` counts the episodes that did not end. `CHECKSUM` tells one series of rewards from
# another, and `CHANGES` counts the steps whose reward was not the `LAST` one. The named numbers begin at `NUMBERS`.
REWARD, STEPS, EPISODES, TERMINATIONS, CUT, CLIPPED, FAILURES, CHECKSUM, CHANGES, LAST, NUMBERS = range(11)
# Entries of a position: the scenario, the steps taken in it, its episode, the steps in that, and those in all.
SCENARIO, STEP, EPISODE, AGE, TAKEN = range(5)


class Scenarios(NamedTuple):
    """
    Independent runs from a reset. The same ``key`` gives the same ones.

    :param length: The most steps in one.
    :param is_endless: Whether one goes on across the ends of episodes. If not, it is one episode.
    :param warm_up: The first steps of each, which are not counted.
    :param enough: After this many steps in all, and two scenarios, no other is begun.
    """

    key: int
    number: int
    length: int
    is_endless: bool
    warm_up: int = 0
    enough: int = 2**62


class Stage(NamedTuple):
    """
    :param generator_state: The state of the simulator's generator, which is an SFC64.
    :param draws: Whether the simulator has drawn from it in a reset, and in a step.
    :param head: ``ActionHead.components``.
    :param encoded: The observation as a network takes it. A policy reads it, or the simulator's, and ``mask``.
    :param action: What the policy chose last.
    :param floors: The least value of each of the simulator's named numbers, or NaN if any will do.
    """

    simulator: Any
    generator_state: ndarray
    draws: ndarray
    columns: ndarray
    mask_sizes: ndarray
    head: ndarray
    floors: ndarray
    encoded: ndarray
    mask: ndarray
    action: ndarray
    position: ndarray


class Chooser(NamedTuple):
    """``choose(policy, stage)`` fills the stage's action, or returns False. It is asked every ``hold`` steps."""

    choose: Any
    policy: Any
    hold: int


@helper
def is_finished(scenarios: Scenarios, at: Any) -> bool:
    return at[SCENARIO] == scenarios.number or (at[TAKEN] >= scenarios.enough and at[SCENARIO] > 1)


@Kernel
def run(stage: Stage, chooser: Chooser, scenarios: Scenarios, time_limit: int, totals: ndarray, n_steps: int) -> int:
    """Go on from the stage's position. The scenarios are added to the rows of ``totals`` in turn."""
    simulator = stage.simulator
    at = stage.position
    for _ in range(n_steps):
        if at[STEP] == 0 and is_finished(scenarios, at):
            return FINISHED
        if at[AGE] == 0:
            _reseed(stage, scenarios.key, at[SCENARIO], at[EPISODE], at[AGE])
            restart(simulator)
        if not _encode(stage.columns, simulator.observation, stage.encoded):
            return BAD_RESULT
        if len(stage.mask_sizes) > 0 and not _read_mask(simulator, stage.mask_sizes, stage.mask):
            return BAD_MASK
        if at[AGE] % chooser.hold == 0 and not call(chooser.choose, chooser.policy, stage):
            return DIVERGED
        fault = _take_step(stage, scenarios, time_limit, totals[at[SCENARIO] % len(totals)])
        if fault:
            return fault
    return PAUSED


@helper
def _take_step(stage: Stage, scenarios: Scenarios, time_limit: int, row: ndarray) -> int:
    simulator = stage.simulator
    at = stage.position
    n_clipped = _hand_over(stage)
    if n_clipped < 0:
        return BAD_ACTION
    _reseed(stage, scenarios.key, at[SCENARIO], at[EPISODE], at[AGE] + 1)
    reward, terminated = advance(simulator)
    stage.encoded[0] = reward  # where a message can find it
    if not abs(reward) <= LARGEST_SINGLE:
        return BAD_RESULT
    for i in range(len(stage.floors)):
        if stage.floors[i] == stage.floors[i] and not stage.floors[i] <= simulator.info[i] <= LARGEST_SINGLE:
            return BAD_RESULT
    has_ended = terminated or at[AGE] + 1 >= time_limit
    enter(scenarios, at, row, reward, simulator.info, min(n_clipped, 1), terminated, has_ended)
    return PAUSED


@helper
def enter(
    scenarios: Scenarios,
    at: Any,
    row: Any,
    reward: float,
    numbers: Any,
    clipped: int,
    terminated: bool,
    has_ended: bool,
) -> None:
    """Add a step to the totals, and move the position on. The loop in Python calls this too."""
    # Long runs differ a little in length, so that they do not all stop at one point of a cycle.
    length = scenarios.length - at[SCENARIO] * 7919 % (scenarios.warm_up // 2 + 1)
    is_last = at[STEP] + 1 >= length or (has_ended and not scenarios.is_endless)
    if at[STEP] >= scenarios.warm_up:
        row[REWARD] += reward
        row[STEPS] += 1
        row[CLIPPED] += clipped
        for i in range(len(numbers)):
            row[NUMBERS + i] += numbers[i]
        if has_ended or (is_last and not scenarios.is_endless):
            row[EPISODES] += 1
            row[TERMINATIONS] += terminated
            row[CUT] += not has_ended
    if scenarios.warm_up == 0 or at[STEP] < 4 * scenarios.warm_up:  # which all long runs of a round reach
        row[CHECKSUM] += reward / (at[STEP] + math.pi)
        row[CHANGES] += reward != row[LAST]
        row[LAST] = reward
    at[TAKEN] += 1
    at[STEP] = 0 if is_last else at[STEP] + 1
    at[AGE] = 0 if is_last or has_ended else at[AGE] + 1
    at[EPISODE] = 0 if is_last else at[EPISODE] + has_ended
    at[SCENARIO] += is_last


@helper
def _hand_over(stage: Stage) -> int:
    """Give the simulator the action. Returns how many components were clipped, or -1 if it may not be taken."""
    n_clipped = 0
    for i in range(len(stage.head)):
        part = stage.head[i]
        value = stage.action[i]
        if not abs(value) <= LARGEST_SINGLE or ((part.is_whole or part.n_values) and value != np.floor(value)):
            return -1
        value = np.float64(np.float32(value)) if part.is_single else value
        within = min(max(value, part.low), part.high)
        if part.n_values and within != value:
            return -1
        if part.n_values and len(stage.mask_sizes) > 0 and not stage.mask[part.mask_at + int(value - part.low)]:
            return -1
        stage.simulator.action[i] = within
        n_clipped += within != value
    return n_clipped


@helper
def _reseed(stage: Stage, key: int, scenario: int, episode: int, age: int) -> None:
    """
    Each step has random numbers of its own, so two policies meet the same ones however many each has used. An SFC64's
    state is three words, a counter, and half a word that is left over.
    """
    generator_state = stage.generator_state
    stage.draws[0 if age == 1 else 1] |= generator_state[3] != 1
    word = _mix(_mix(_mix(_mix(np.uint64(key)) + np.uint64(scenario)) + np.uint64(episode)) + np.uint64(age))
    for i in range(3):
        generator_state[i] = word = _mix(word)
    generator_state[3] = 1
    generator_state[4] = 0


@helper
def _mix(word: Any) -> Any:
    """A step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    word += np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@Kernel
def reseed(stage: Stage, key: int, scenario: int, episode: int, age: int) -> None:
    """For the loop in Python."""
    _reseed(stage, key, scenario, episode, age)
