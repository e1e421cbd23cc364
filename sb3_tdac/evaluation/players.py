"""Models, rules and constant actions, each as something that a world can ask for actions."""

import inspect
import os
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_tdac.core.checks import GivenAction, Misfit
from sb3_tdac.core.spaces import channels_first, map_batch
from sb3_tdac.evaluation import choosers
from sb3_tdac.evaluation.world import World
from sb3_tdac.kernels.futures import Chooser, Futures
from sb3_tdac.policies.policy import BoundPolicy, FixedPolicy
from sb3_tdac.stac import STAC
from tdac_envs.compiler.jit import CompileError
from tdac_envs.compiler.refusals import NotCompilable

REHEARSAL = 400  # steps in which a compiled rule must do as it does in Python


class Player:
    """:ivar chooser: The same policy for the compiled loop, if it can run there."""

    chooser: Chooser | None = None

    def __init__(self, world: World) -> None:
        self.world, self._given = world, GivenAction(world.env.action_space)
        space = world.env.action_space
        self._listed = range(space.start, space.start + space.n) if type(space) is spaces.Discrete else range(0)

    def choose(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> Any:
        raise NotImplementedError

    def act(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> tuple[Any, bool]:
        """An element of the action space, and whether it had to be clipped."""
        action = self.choose(observation, mask, is_start)
        is_listed = (
            isinstance(action, int | float | np.number) and float(action) % 1 == 0 and int(action) in self._listed
        )
        if is_listed and (mask is None or mask[int(action) - self._listed[0]]):  # the usual case
            return np.int64(action), False
        try:
            return self._checked(action, mask)
        except Misfit as misfit:
            raise ValueError(
                f"At the observation {observation!s:.200} the policy returned {misfit.fact}, so nothing was scored. "
                f"{misfit.fix}"
            ) from None

    def _checked(self, action: Any, mask: np.ndarray | None) -> tuple[Any, bool]:
        world = self.world
        row = world.rows.rows([self._given(action)])[0]
        taken = world.nearest_allowed(row, mask)
        if mask is not None and (taken != row)[world.head["n_values"] > 0].any():
            raise Misfit(
                f"the action {action}, which the mask forbids",
                "Give the rule a parameter called action_masks, or use a model that takes them: STAC or MaskablePPO.",
            )
        return world.rows.actions(taken[None])[0], bool((taken != row).any())


class Constant(Player):
    """Where the mask forbids its action, it takes the nearest that is allowed."""

    def __init__(self, world: World, row: np.ndarray) -> None:
        super().__init__(world)
        self.row = row
        if world.stage is not None:
            self.chooser = choosers.of_constant(world.stage, row)

    def choose(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> Any:
        return self.world.rows.actions(
            (self.row if mask is None else self.world.nearest_allowed(self.row, mask))[None]
        )[0]

    def act(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> tuple[Any, bool]:
        return self.choose(observation, mask, is_start), False


class Uniform(Player):
    """Random actions, which are moved to the nearest that are allowed."""

    def act(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> tuple[Any, bool]:
        head = self.world.head
        row = np.random.uniform(head["low"], head["high"] + (head["n_values"] > 0))
        row = self.world.nearest_allowed(np.where(head["n_values"] > 0, np.floor(row), row), mask)
        return self.world.rows.actions(row[None])[0], False


class _Rule(Player):
    def __init__(self, world: World, function: Any) -> None:
        super().__init__(world)
        self.function, self._takes_masks = function, world.has_masks and has_parameter(function, "action_masks")
        self._twin: Any = None
        if world.stage is not None:
            with suppress(NotCompilable, CompileError):
                self._rehearse(choosers.of_rule(world.stage, function, world.env, self._takes_masks))

    def choose(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> Any:
        if self._takes_masks:
            return self.function(observation, action_masks=np.array(mask))
        return self.function(observation)

    def act(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> tuple[Any, bool]:
        if self._twin is None:
            return super().act(observation, mask, is_start)
        seen, answer = np.ravel(observation).astype(np.float64), super().act(observation, mask, is_start)
        compiled = self.world.nearest_allowed(self._twin(seen, mask), None)
        if not np.allclose(compiled, np.ravel(answer[0]), rtol=1e-5, atol=1e-6):
            raise NotCompilable("it chooses otherwise in double precision")
        return answer

    def _rehearse(self, found: tuple[Chooser, Any]) -> None:
        """Compiled code computes in float64, where a comparison with a float32 observation can turn out otherwise."""
        try:
            self._twin = found[1]
            self.world.run(self, Futures(0, REHEARSAL, REHEARSAL // 2, False, REHEARSAL))
            self.chooser = found[0]
        finally:
            self._twin = None


class _Model(Player):
    """Anything with SB3's ``predict``. It sees observations as it did in training."""

    def __init__(self, world: World, model: Any, normalizer: Any) -> None:
        super().__init__(world)
        self.model, self._state, self._normalizer = model, None, normalizer
        self._takes_masks = world.has_masks and has_parameter(model.predict, "action_masks")
        self._has_state = has_parameter(model.predict, "state")
        if isinstance(model, BaseAlgorithm):
            _check_spaces(model, world)
        if isinstance(model, STAC) and world.stage is not None and normalizer is None:
            with suppress(CompileError):
                self.chooser = choosers.of_model(world.stage, model)

    def choose(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> Any:
        options: dict[str, Any] = {"action_masks": mask} if self._takes_masks else {}
        if self._has_state:
            options |= {"state": None if is_start else self._state, "episode_start": np.array([is_start])}
        seen = observation if self._normalizer is None else self._normalizer.normalize_obs(observation)
        action, self._state = self.model.predict(seen, deterministic=True, **options)
        return action[()] if isinstance(action, np.ndarray) else action

    def act(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> tuple[Any, bool]:
        if type(self.model) is STAC:  # Its actions need no check.
            return self.choose(observation, mask, is_start), False
        return super().act(observation, mask, is_start)


class _Fixed(Player):
    def __init__(self, world: World, policy: FixedPolicy) -> None:
        super().__init__(world)
        self._bound = BoundPolicy(policy, world.env.observation_space, world.env.action_space, None)

    def choose(self, observation: Any, mask: np.ndarray | None, is_start: bool) -> Any:
        if is_start:
            self._generator = np.random.default_rng(np.random.randint(2**31))
        batch = map_batch(lambda value: np.asarray(value)[None], observation)
        return self._bound.act(batch, self._generator, None if mask is None else mask[None])[0]


def as_player(policy: Any, world: World) -> Player:
    if isinstance(policy, FixedPolicy):
        return _Fixed(world, policy)
    if hasattr(policy, "predict") and not isinstance(policy, type):
        return _Model(world, policy, policy.get_vec_normalize_env() if isinstance(policy, BaseAlgorithm) else None)
    if not callable(policy) or isinstance(policy, type):
        hint = " Load a saved model first." * isinstance(policy, str | os.PathLike)
        raise TypeError(
            f"The policy is {policy!r:.80}, which chooses no actions. Pass a trained model, or a function from one "
            f"observation to one action.{hint}"
        )
    return _Rule(world, policy)


def has_parameter(function: Any, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False


def _check_spaces(model: BaseAlgorithm, world: World) -> None:
    def layout(space: spaces.Space) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: layout(part) for key, part in space.items()}
        return space.shape if isinstance(space, spaces.Box) else space

    seen, chosen = world.env.observation_space, world.env.action_space
    if (
        layout(model.observation_space) not in (layout(seen), layout(channels_first(seen)))
        or model.action_space != chosen
    ):
        raise ValueError(
            f"The model sees {model.observation_space} and acts in {model.action_space}, but the environment has "
            f"{seen} and {chosen}, so it cannot be scored. Give the environment the wrappers that it had in training."
        )
