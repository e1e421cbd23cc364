"""Policies as kernels: STAC's actor, a user's rule, and a constant action."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.window import begin, push
from sb3_tdac.kernels.actions import choose
from sb3_tdac.kernels.futures import AGE, Chooser
from sb3_tdac.kernels.layout import OUTPUT
from sb3_tdac.kernels.network import forward
from sb3_tdac.kernels.normalization import normalize
from sb3_tdac.stac.policies import MlpPolicy
from sb3_tdac.stac.predictor import Predictor
from sb3_tdac.stac.stac import STAC
from tdac_envs.compiler.internals import types
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import Pointer, PointerType, call, code, pin
from tdac_envs.compiler.reading import Version
from tdac_envs.compiler.refusals import NotCompilable
from tdac_envs.compiler.roles import Role, holds_numbers
from tdac_envs.compiler.translation import translate


class Source(NamedTuple):
    """
    :param policy: A pinned ``Actor``, the code of a rule, or an action.
    :param seen: Room for the observation, which a rule may change.
    """

    stage: Any
    policy: Any
    seen: ndarray


class Remembering(NamedTuple):
    """An actor with a history. It sees every step, so it holds its actions itself. The last two are a ``Layout``."""

    stage: Any
    actor: Any
    window: ndarray
    hold: int
    amounts: ndarray
    slots: ndarray


def of_model(stage: Any, model: STAC) -> Chooser | None:
    """``None`` unless the kernels do just what its ``predict`` does."""
    policy, parts = model.policy, model.policy.parts()
    is_plain = type(model).predict is STAC.predict and "predict" not in {*vars(model), *vars(policy)}
    is_plain &= (type(policy).predict, type(policy)._predict) == (MlpPolicy.predict, MlpPolicy._predict)
    fits = np.array_equal(parts.reader.columns(), stage.group.columns)
    if not (is_plain and fits and policy.uses_kernels) or (model.action_repeat > 1 and len(stage.group.mask)):
        return None
    predictor = Predictor(parts)
    if not predictor.most_rows:
        return None
    if window := parts.window:
        source = Remembering(stage, predictor.actor, np.zeros(window.size), int(model.action_repeat), *window.layout)
        return _chooser(_by_history, pin(source), 1, predictor)
    return _chooser(_by_actor, pin(Source(stage, predictor.actor, np.zeros(0))), model.action_repeat, predictor)


def of_constant(stage: Any, row: ndarray) -> Chooser:
    return _chooser(_by_constant, pin(Source(stage, np.array(row, np.float64), np.zeros(0))))


def of_rule(stage: Any, rule: Any, env: gym.Env, takes_masks: bool) -> tuple[Chooser, Callable[..., ndarray]]:
    """Also a way to ask the compiled rule from Python. Raises ``NotCompilable``."""
    seen, chosen = env.observation_space, env.action_space
    if not inspect.isfunction(rule) or isinstance(chosen, spaces.Dict | spaces.Tuple) or len(chosen.shape or ()) > 1:
        raise NotCompilable("anything but a plain function that returns a number or a vector")
    group = stage.group
    pointer = translate(_role(len(group.action)), Version(_adapted(rule, seen, takes_masks)))
    source = pin(Source(stage, pointer, np.zeros(len(group.columns))))

    def ask(observation: ndarray, mask: ndarray | None) -> ndarray:
        group.simulator.group.observation[:], group.mask[:] = observation, 0 if mask is None else mask
        _by_rule(source)
        return group.action

    return _chooser(_by_rule, source), ask


def _adapted(rule: Callable[..., Any], space: spaces.Space, takes_masks: bool) -> Any:
    """The rule as a function of a float64 vector and a mask."""
    if isinstance(space, spaces.Discrete):
        read: Any = _as_label
    elif isinstance(space, spaces.Dict) or len(space.shape or ()) != 1 or space.dtype not in ("f4", "f8", "i8"):
        raise NotCompilable("a rule for these observations")
    else:
        read = _as_whole if space.dtype == "i8" else _as_it_is
    if takes_masks:
        return lambda seen, mask: rule(read(seen), action_masks=mask.copy())
    return lambda seen, mask: rule(read(seen))


def _as_label(seen: ndarray) -> int:
    return int(seen[0])


def _as_whole(seen: ndarray) -> ndarray:
    return seen.astype(np.int64)


def _as_it_is(seen: ndarray) -> ndarray:
    return seen


@cache
def _role(size: int) -> Role:
    signature = types.none(types.float64[::1], types.boolean[::1], types.float64[::1])
    accepts = partial(holds_numbers, count=size)
    return Role("the rule", ("observation", "out"), signature, "an action", accepts, partial(_flat, size))


def _flat(size: int, action: Any) -> list[float]:
    """What is not an action becomes NaN, so that the loop stops, and Python explains it."""
    try:
        return np.asarray(action, np.float64).reshape(size).tolist()
    except (TypeError, ValueError):
        return [np.nan] * size


def _chooser(kernel: Kernel, source: Any, hold: int = 1, *owners: Any) -> Chooser:
    """The source's type is erased, so that one compiled loop serves all."""
    compiled = code(kernel.compiled((source.numba_type,)))
    choose = Pointer.to(compiled, types.boolean(PointerType(types.none)), compiled)
    return Chooser(choose, Pointer.to(source, types.none, source, *owners), int(hold))


@Kernel
def _by_actor(source: Source) -> bool:
    return _decide(source.stage, source.policy, source.stage.encoded)


@Kernel
def _by_history(source: Remembering) -> bool:
    stage, window = source.stage, source.window
    if stage.position[AGE] == 0:
        begin(source, stage.encoded, window)
    else:
        push(source, window, stage.action, stage.encoded, window)
    return stage.position[AGE] % source.hold > 0 or _decide(stage, source.actor, window)


@helper
def _decide(stage: Any, actor: Any, seen: ndarray) -> bool:
    normalize(actor.observation_stats, actor.counts, seen, actor.work[0, OUTPUT])
    forward(actor.layers, actor.weights, actor.work)
    return choose(actor.head, actor.work[-1, OUTPUT], stage.mask, seen[:0], stage.action)


@Kernel
def _by_rule(source: Source) -> bool:
    stage = source.stage
    for i in range(len(source.seen)):
        value = stage.simulator.observation[i]
        source.seen[i] = np.float32(value) if stage.columns[i].is_single else value
    call(source.policy, source.seen, stage.mask, stage.action)
    return True


@Kernel
def _by_constant(source: Source) -> bool:
    stage = source.stage
    for i in range(len(stage.head)):
        part, wanted, distance = stage.head[i], source.policy[i], np.inf
        stage.action[i] = wanted
        for index in range(part.n_values if len(stage.mask) else 0):
            if stage.mask[part.mask_at + index] and abs(part.low + index - wanted) < distance:
                stage.action[i], distance = part.low + index, abs(part.low + index - wanted)
    return True
