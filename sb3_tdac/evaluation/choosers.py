"""Policies as kernels: a learner's actor, a user's rule, and a constant action."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy import ndarray

from sb3_tdac.core.normalization import normalize
from sb3_tdac.core.window import begin, push
from sb3_tdac.kernels.actions import choose
from sb3_tdac.kernels.layout import OUTPUT
from sb3_tdac.kernels.network import forward
from sb3_tdac.kernels.scenarios import AGE, Chooser
from sb3_tdac.policies.players import ConstantPlayer, ModelPlayer, Player, RulePlayer
from sb3_tdac.policies.rules import UserRule
from tdac_envs.compiler.internals import types
from tdac_envs.compiler.jit import Kernel, helper
from tdac_envs.compiler.pointers import Pointer, PointerType, call, code, pin
from tdac_envs.compiler.reading import Version
from tdac_envs.compiler.refusals import NotCompilable
from tdac_envs.compiler.translation import Role, holds_numbers, translate


class ActorMemory(NamedTuple):
    """An actor with a history. It sees every step, so it holds its actions itself. The last two are a ``Layout``."""

    actor: Any
    window: ndarray
    hold: int
    amounts: ndarray
    slots: ndarray


class CompiledRule(NamedTuple):
    """:param seen: Room for the observation, which a rule may change."""

    code: Any
    seen: ndarray


class Action(NamedTuple):
    row: ndarray


def of_player(player: Player, stage: Any, env: gym.Env) -> Chooser:
    """The same policy, for any stage of this type. Raises ``NotCompilable``."""
    if isinstance(player, ConstantPlayer):
        return of_constant(player.row, stage)
    if isinstance(player, RulePlayer):
        return _of_rule(player.rule, stage, env)
    if isinstance(player, ModelPlayer) and player.deterministic and not player.normalizer:
        return _of_model(player.model, stage)
    raise NotCompilable("this kind of policy")


def of_constant(row: ndarray, stage: Any) -> Chooser:
    return _chooser(_by_constant, pin(Action(np.array(row, np.float64))), stage)


def _of_model(model: Any, stage: Any) -> Chooser:
    predictor = model.compiled_actor() if hasattr(model, "compiled_actor") else None
    if not (
        predictor and predictor.most_rows and np.array_equal(predictor.parts.reader.columns(), stage.group.columns)
    ):
        raise NotCompilable("this model")
    hold = int(model.action_repeat)
    if hold > 1 and len(stage.group.mask):
        raise NotCompilable("held actions under masks")
    if window := predictor.parts.window:
        memory = ActorMemory(predictor.actor, np.zeros(window.size), hold, *window.layout)
        return _chooser(_by_history, pin(memory), stage, 1, predictor)
    return _chooser(_by_actor, predictor.actor, stage, hold, predictor)


def _of_rule(rule: UserRule, stage: Any, env: gym.Env) -> Chooser:
    is_plain = inspect.isfunction(rule.function) and not (rule.takes_env or rule.resets)
    if not is_plain or env.action_space.shape is None or len(env.action_space.shape) > 1:
        raise NotCompilable("anything but a plain function that returns a number or a vector")
    group = stage.group
    adapted = _adapted(rule.function, env.observation_space, rule.takes_masks and len(group.mask) > 0)
    pointer = translate(_role(len(group.action)), Version(adapted))
    return _chooser(_by_rule, pin(CompiledRule(pointer, np.zeros(len(group.columns)))), stage)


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


def _chooser(kernel: Kernel, policy: Any, stage: Any, hold: int = 1, *owners: Any) -> Chooser:
    """The policy's type is erased, so that one compiled loop serves all."""
    compiled = code(kernel.compiled((policy.numba_type, stage.numba_type)))
    choose = Pointer.to(compiled, types.boolean(PointerType(types.none), stage.numba_type), compiled)
    return Chooser(choose, Pointer.to(policy, types.none, policy, *owners), hold)


@Kernel
def _by_actor(actor: Any, stage: Any) -> bool:
    return _decide(stage, actor, stage.encoded)


@Kernel
def _by_history(memory: ActorMemory, stage: Any) -> bool:
    if stage.position[AGE] == 0:
        begin(memory, stage.encoded, memory.window)
    else:
        push(memory, memory.window, stage.action, stage.encoded, memory.window)
    return stage.position[AGE] % memory.hold > 0 or _decide(stage, memory.actor, memory.window)


@helper
def _decide(stage: Any, actor: Any, seen: ndarray) -> bool:
    normalize(actor.observation_stats, actor.counts, seen, actor.work[0, OUTPUT])
    forward(actor.layers, actor.weights, actor.work)
    return choose(actor.head, actor.work[-1, OUTPUT], stage.mask, seen[:0], stage.action)


@Kernel
def _by_rule(rule: CompiledRule, stage: Any) -> bool:
    for i in range(len(rule.seen)):
        value = stage.simulator.observation[i]
        rule.seen[i] = np.float32(value) if stage.columns[i].is_single else value
    call(rule.code, rule.seen, stage.mask, stage.action)
    return True


@Kernel
def _by_constant(action: Action, stage: Any) -> bool:
    for i in range(len(stage.head)):
        part = stage.head[i]
        wanted = action.row[i]
        distance = np.inf
        stage.action[i] = wanted
        for index in range(part.n_values if len(stage.mask) else 0):
            if stage.mask[part.mask_at + index] and abs(part.low + index - wanted) < distance:
                stage.action[i] = part.low + index
                distance = abs(part.low + index - wanted)
    return True
