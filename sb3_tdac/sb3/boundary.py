"""The one place where an environment is stepped. What it returns is checked and copied here, and trusted after."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_tdac.core.checks import MaskCheck, Misfit, ObservationCheck, check_flags, check_rewards
from sb3_tdac.core.errors import warn
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, check_spaces, map_batch
from sb3_tdac.sb3.vec_env import LeanVecEnv, has_attribute
from tdac_envs.stdlib import signature

NAME = "action_masks"
_MISNAMED = (
    *("action_mask", "get_action_mask", "get_action_masks", "valid_action_mask", "valid_action_masks"),
    *("actions_mask", "get_mask", "valid_actions", "get_valid_actions", "legal_actions", "get_legal_actions"),
)


def mask_reader(env: VecEnv) -> Callable[[], Any] | None:
    """What gives a mask for each member of the vector, if there are masks."""
    layer = env
    while True:  # A wrapper's own attributes fall through to the vector inside, so look at each layer alone.
        if callable(vars(layer).get(NAME, getattr(type(layer), NAME, None))):
            return getattr(layer, NAME)
        if not isinstance(layer, VecEnvWrapper):
            return partial(env.env_method, NAME) if has_attribute(env, NAME) else None
        layer = layer.venv


def has_masks(env: VecEnv) -> bool:
    """Whether it has masks that its actions can use."""
    return MaskCheck(env.action_space).size > 0 and mask_reader(env) is not None


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def takes_masks(model: Any) -> bool:
    return "action_masks" in parameters_of(model.predict)


def warn_if_misnamed(env: VecEnv) -> None:
    if MaskCheck(env.action_space).size and mask_reader(env) is None:
        for name in filter(partial(has_attribute, env), _MISNAMED):
            if isinstance(env.unwrapped, DummyVecEnv) and _needs_arguments(env.get_attr(name, 0)[0]):
                continue
            warn(
                f"The environment has {name}, but masks are read only from a method called action_masks, so every "
                "action will be tried. If some are forbidden, add that method: it returns a flag for each action.",
                "masks",
            )
            return


def _needs_arguments(found: Any) -> bool:
    """Such a method is a tool of the environment's, and not the present state's mask."""
    parameters = signature(found).parameters.values() if inspect.ismethod(found) else ()
    return any(parameter.default is parameter.empty for parameter in parameters)


class Boundary:
    """
    :param n_steps: The transitions so far, from which error messages count on.
    :param use_masks: False leaves the environment's ``action_masks`` alone.
    :param goal: Each step's ``info`` must hold the numbers that it names, and the records get them.
    :ivar own_names: Those of the numbers that a ``CompiledEnv`` reports.
    :ivar observations: Those to act in next: after an episode's end, the next one's first.
    :ivar starts: Whether each of those begins an episode. After a step these are SB3's ``dones``.
    :ivar infos: Those of the last step.
    """

    def __init__(self, env: VecEnv, n_steps: int = 0, use_masks: bool = True, goal: Goal | None = None) -> None:
        check_spaces(env.observation_space, env.action_space, composite=True)
        self.goal = goal or Goal()
        self.own_names = tuple(env.get_attr("_info_names", 0)[0]) if has_attribute(env, "_info_names") else ()
        self._names = self.goal.names
        self.env, self.n_steps, self.n_envs = env, n_steps, env.num_envs
        self.observations: Batch = None
        self.starts = np.ones(self.n_envs, bool)
        self.infos: list[dict] = []
        self._check, self._check_masks = ObservationCheck(env.observation_space), MaskCheck(env.action_space)
        self._is_checked = type(env) is LeanVecEnv  # It must check before it casts, so it has done so already.
        self._streams, self._continued = np.arange(self.n_envs), np.full(self.n_envs, CONTINUED)
        self._masks: np.ndarray | None = None
        self._read_masks: Any = mask_reader(env) if use_masks else None
        self.has_masks = self._read_masks is not None
        if self.has_masks and not self._check_masks.size:
            warn(f"action_masks() is not used, since {env.action_space} has no list of actions.", "masks")
            self.has_masks = False

    def reset(self) -> Batch:
        with self.naming_the_step():
            return self.resume(self.env.reset())

    def resume(self, observations: Batch, starts: Any = None) -> Batch:
        """Go on from observations that the environment has already returned."""
        with self.naming_the_step():
            self.observations, self._masks = self._check.batch(observations, self.n_envs), None
        self.starts = np.ones(self.n_envs, bool) if starts is None else np.array(starts, bool)
        return self.observations

    def masks(self) -> np.ndarray | None:
        """Which actions are allowed now, if the task has masks."""
        if self.has_masks:
            found = self._read_masks()
            try:
                self._masks = self._check_masks(found, self.n_envs)
            except Misfit as misfit:
                raise self.error(misfit, self.n_steps + self.n_envs) from None
        return self._masks

    def step(self, actions: np.ndarray) -> Steps:
        """The environment gets a copy of ``actions``, since some change theirs in place."""
        try:
            result = self.env.step(actions.copy())
            observations, rewards, dones, infos = result if self._is_checked else self._checked(result)
            following, endings = observations, self._continued
            if True in dones.tolist():
                following, endings = self._ends(observations, dones, infos)
            numbers = self._numbers(infos) if self._names else None
        except Misfit as misfit:
            self.n_steps += self.n_envs
            raise self.error(misfit, self.n_steps) from None
        self.n_steps += self.n_envs
        steps = Steps(
            self.observations, actions, rewards, following, endings, self._streams, self.starts, self._masks, numbers
        )
        self.observations, self.starts, self.infos = observations, dones, infos
        return steps

    @contextmanager
    def naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            raise self.error(misfit, self.n_steps) from None

    @staticmethod
    def error(misfit: Misfit, step: int) -> ValueError:
        return ValueError(
            f"At step {step} the environment returned {misfit.fact}, so nothing was learnt or kept from that step. "
            f"{misfit.fix}"
        )

    def _numbers(self, infos: list[dict]) -> dict[str, np.ndarray]:
        return dict(zip(self._names, np.array(list(map(self.goal.read, infos))).T, strict=True))

    def _checked(self, result: Any) -> tuple[Batch, np.ndarray, np.ndarray, list[dict]]:
        if not isinstance(result, tuple | list) or len(result) != 4:
            raise Misfit("something other than four results", "Return observations, rewards, dones and infos.")
        observations, rewards, dones, infos = result
        listed = isinstance(infos, list | tuple | np.ndarray) and len(infos) == self.n_envs
        if not (listed and all(hasattr(info, "get") for info in infos)):
            raise Misfit(f"the infos {infos!r:.80}", "Return a list with a dict for each environment.")
        return (
            self._check.batch(observations, self.n_envs),
            check_rewards(rewards, self.n_envs),
            check_flags("a done flag", dones, self.n_envs),
            list(infos),
        )

    def _ends(self, observations: Batch, dones: np.ndarray, infos: list[dict]) -> tuple[Batch, np.ndarray]:
        """Each episode's own last observation, and how each step ended."""
        following, endings = map_batch(np.array, observations), self._continued.copy()
        for index in np.flatnonzero(dones):
            info = infos[index]
            cut_off = check_flags("TimeLimit.truncated", info.get("TimeLimit.truncated") or False, 1)[0]
            endings[index] = TRUNCATED if cut_off else TERMINATED
            if (last := info.get("terminal_observation")) is not None:
                self._check.put(last, following, int(index))
            elif cut_off:  # After a termination the last observation has no value, so the next one can stand in.
                raise Misfit(
                    "a time limit without the episode's last observation",
                    "Put that observation in info['terminal_observation'].",
                )
        return following, endings
