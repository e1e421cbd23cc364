"""The one way to let a policy act in an environment, whatever its form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_tdac.core.checks import Misfit
from sb3_tdac.core.errors import warn
from sb3_tdac.core.spaces import Batch, channels_first, take
from sb3_tdac.policies.distributions import Distribution
from sb3_tdac.policies.frozen_model import memory_of, normalizer_of
from sb3_tdac.policies.policy import TABLES, BoundPolicy, FixedPolicy, check_callable
from sb3_tdac.policies.rules import ActionCheck, BadAction, UserRule
from sb3_tdac.sb3.boundary import has_masks, parameters_of, takes_masks
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.sb3.policy import ActingPolicy


class Player(ABC):
    """
    A policy that acts in a vector of environments, and keeps what it remembers of each one's episode.

    :ivar envs: Those being stepped, for a rule that asks; empty if they are in other processes.
    :ivar n_clipped: How many of the last actions were outside a Box, and were clipped to it.
    :ivar chooser: The same policy for the compiled loop, once a runner has made it.
    """

    envs: Sequence[gym.Env] = ()
    n_clipped = 0
    chooser: Any = None

    @abstractmethod
    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        """
        An element of the action space for each environment.

        :param starts: Whether each observation is the first of an episode.
        """

    def seed(self, seed: Any) -> None:  # noqa: B027
        """Seed the draws that the player makes itself, if it makes any."""


@dataclass(frozen=True, eq=False)
class Constant:
    """The policy that always takes these components or, where the mask forbids one, the nearest that is allowed."""

    row: np.ndarray


def as_player(policy: Any, env: VecEnv, deterministic: bool = True, holds_to_masks: bool = True) -> Player:
    """
    :param policy: A model, a rule, a controller, a table or a ``FixedPolicy``. The last two need raw observations.
    :param deterministic: For a model's ``predict``.
    :param holds_to_masks: Whether a forbidden action is an error. If not, it is left to the environment.
    """
    is_blind = is_model(policy) and has_masks(env) and not takes_masks(policy)
    if is_blind and not holds_to_masks:
        warn(
            f"The environment has action_masks(), but {type(policy).__name__} cannot take them, so it may choose "
            "actions that are not allowed. Use STAC or MaskablePPO.",
            "masks",
        )
    elif is_blind and isinstance(policy, BaseAlgorithm) and not memory_of(policy):
        policy = FixedPolicy(policy, deterministic)  # It chooses among the allowed actions.
    if isinstance(policy, Constant):
        return ConstantPlayer(policy.row, env.action_space)
    if is_fixed(policy):
        return FixedPlayer(policy, env)
    if is_model(policy):
        return ModelPlayer(policy, env, deterministic, holds_to_masks)
    check_callable(policy)
    return RulePlayer(policy, env, holds_to_masks)


def is_fixed(policy: Any) -> bool:
    return isinstance(policy, (FixedPolicy, *TABLES))


def is_model(policy: Any) -> bool:
    return hasattr(policy, "predict") and not isinstance(policy, type)


class RulePlayer(Player):
    def __init__(self, function: Callable[..., Any], env: VecEnv, holds_to_masks: bool) -> None:
        self.rule = UserRule(function, env.action_space)
        self.envs = getattr(env.unwrapped, "envs", ())
        self._holds_to_masks = holds_to_masks
        self._functions = [function] * env.num_envs

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        for stream, is_start in enumerate(starts.tolist()):
            if is_start:
                self._functions[stream] = self.rule.for_episode(is_only_user=stream == 0)
        actions = self.rule.act(self._functions, observations, masks, self.envs, self._holds_to_masks)
        self.n_clipped = self.rule.n_clipped
        return actions


class ModelPlayer(Player):
    """
    Anything with SB3's ``predict``. It sees observations as it did in training.

    :ivar normalizer: The model's ``VecNormalize``, unless the environment has one.
    """

    def __init__(self, model: Any, env: VecEnv, deterministic: bool, is_checked: bool) -> None:
        self.model = model
        self.deterministic = deterministic
        self.normalizer = None
        if isinstance(model, BaseAlgorithm):
            _check_spaces(model, env)
            if unwrap_vec_normalize(env) is None:
                self.normalizer = normalizer_of(model)
        self._parameters = parameters_of(model.predict)
        self._keeps_state = "state" in self._parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()
        )
        self._state = None
        is_own = isinstance(getattr(model, "policy", None), ActingPolicy)
        self._takes_one = is_own and env.action_space.shape is not None
        self._check = ActionCheck(env.action_space) if is_checked and not is_own else None

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        named: dict[str, Any] = {"deterministic": self.deterministic}
        if masks is not None and "action_masks" in self._parameters:
            named["action_masks"] = masks
        if self._keeps_state:
            named |= {"state": self._state if False in starts.tolist() else None, "episode_start": starts}
        seen = self.normalizer.normalize_obs(observations) if self.normalizer else observations
        if self._takes_one and len(starts) == 1:  # which it checks far more quickly than a batch
            action, self._state = self.model.predict(take(seen, 0), **named)
            return np.asarray(action)[None]
        actions, self._state = self.model.predict(seen, **named)
        if self._check is None:
            return actions
        checked = []
        for row, action in enumerate(actions):
            try:
                checked.append(self._check(action, None if masks is None else masks[row])[0])
            except Misfit as misfit:
                raise BadAction(misfit.fact, misfit.fix, take(observations, row)) from None
        return self._check.layout.actions(self._check.layout.rows(checked))


class FixedPlayer(Player):
    """:ivar distribution: That which the last actions were drawn from."""

    distribution: Distribution

    def __init__(self, policy: Any, env: VecEnv) -> None:
        mdp = find_mdp(env)
        states = (mdp.features, mdp.terminal) if mdp else None
        self.bound = BoundPolicy(policy, env.observation_space, env.action_space, states)
        self.seed(None)

    def seed(self, seed: Any) -> None:
        self._generator = np.random.default_rng(seed)

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        self.distribution = self.bound(observations, masks)
        return self.bound.as_actions(self.distribution.sample(self.bound.uniform(len(starts), self._generator)))


class ConstantPlayer(Player):
    def __init__(self, row: np.ndarray, space: spaces.Space) -> None:
        self.row = row
        self._check = ActionCheck(space)

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        return self._check.nearest_allowed(np.tile(self.row, (len(starts), 1)), masks)


class RandomPlayer(Player):
    """Unlike ``FixedPolicy(None)``, it also takes the actions of a Dict or a Tuple."""

    def __init__(self, space: spaces.Space) -> None:
        self._check = ActionCheck(space)
        self._generator = np.random.default_rng(0)

    def act(self, observations: Batch, masks: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        check = self._check
        rows = self._generator.uniform(check.low, check.high + check.is_listed, (len(starts), len(check.low)))
        return check.nearest_allowed(np.where(check.is_listed, np.floor(rows), rows), masks)


def _check_spaces(model: BaseAlgorithm, env: VecEnv) -> None:
    def layout(space: spaces.Space) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: layout(part) for key, part in space.items()}
        return space.shape if isinstance(space, spaces.Box) else space

    seen = env.observation_space
    sees_alike = layout(model.observation_space) in (layout(seen), layout(channels_first(seen)))
    if not sees_alike or model.action_space != env.action_space:
        raise ValueError(
            f"The model sees {model.observation_space} and acts in {model.action_space}, but the environment has "
            f"{seen} and {env.action_space}, so it cannot act there. Give the environment the wrappers that it had in "
            "training."
        )
