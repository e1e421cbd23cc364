"""All that it takes to make a fitted simulator, in any process."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.packing import pack, state_size
from tdac_envs import CompiledEnv, fitted
from tdac_envs.fitted import INFOS, advance, observe

UNSUPPORTED, THINNESS = "unsupported", "1 / rows like it"  # our numbers in `info`


class Blueprint(NamedTuple):
    params: np.ndarray
    observation_space: spaces.Space
    action_space: spaces.Space
    state_size: int
    info_names: list[str]

    @classmethod
    def of(cls, model: Model) -> Self:
        reading, names = model.tape.reading, [*model.tape.info_names, UNSUPPORTED, THINNESS]
        return cls(pack(model), reading.observation_space, reading.action_space, state_size(model), names)

    def switched(self, switches: dict[int, float]) -> Self:
        params = self.params.copy()
        params[list(switches)] = list(switches.values())
        return self._replace(params=params)

    def arguments(self, step: Callable[..., tuple] = fitted.step) -> dict[str, Any]:
        """For ``CompiledEnv``."""
        own = {name: getattr(self, name) for name in self._fields[:4]}
        functions = {"reset": fitted.reset, "step": step, "observe": fitted.observe}
        mask = fitted.action_mask if self.params[fitted.N_FLAGS] else None
        return own | functions | {"action_mask": mask, "info": self.info_names}

    def make(self, horizon: int) -> Any:
        return TimeLimit(CompiledEnv(**self.arguments()), horizon)


def with_formula(formula: Callable[..., float], blueprint: Blueprint) -> Callable[..., tuple]:
    """A step that pays by ``formula``, as :func:`called` calls it. The fitted step then pays only its fine."""
    size, end = (
        int(blueprint.params[fitted.STARTS_AT] - blueprint.params[fitted.SHOWN_AT]) // 2,
        len(blueprint.info_names),
    )
    pay = called(formula, blueprint.observation_space, blueprint.action_space)

    def step(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
        before, after = np.zeros(size), np.zeros(size)
        observe(state, params, before)
        fine, ended = advance(state, action, params, rng)
        observe(state, params, after)
        return fine + pay(before, action, after), ended, state[INFOS : INFOS + end]

    return step


def called(formula: Callable[..., float], seen: spaces.Space, chosen: spaces.Space) -> Callable[..., float]:
    """The formula as a function of three float64 vectors. It gets an element of a Discrete space as a number."""
    see, do = (_as_label if isinstance(space, spaces.Discrete) else _as_it_is for space in (seen, chosen))
    return lambda before, action, after: formula(see(before), do(action), see(after))


def _as_label(vector: np.ndarray) -> Any:
    return int(vector[0])


def _as_it_is(vector: np.ndarray) -> Any:
    return vector
