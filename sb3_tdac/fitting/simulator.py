"""``fit_simulator``."""

import os
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from threadpoolctl import threadpool_limits

from sb3_tdac.core.errors import Doubt, warn
from sb3_tdac.core.files import save_figure
from sb3_tdac.evaluation.simulate import checked_seed
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.blueprint import THINNESS, UNSUPPORTED, Blueprint
from sb3_tdac.fitting.checks import Accuracy
from sb3_tdac.fitting.dataset import Dataset, Resumption
from sb3_tdac.fitting.free_run import fit_dynamics
from sb3_tdac.logs.transitions import Transitions
from tdac_envs import CompiledEnv
from tdac_envs.fitted import INFOS, advance, observe
from tdac_envs.stdlib import signature
from tdac_envs.vectors import as_element

N_MEMBERS, SECONDS = 5, 20.0
MOST_INFOS = 8
_TAKEN = (UNSUPPORTED, THINNESS, "episode", "terminal_observation", "TimeLimit.truncated")


class FittedEnv(CompiledEnv):
    """
    What :func:`fit_simulator` returns. Print it for its errors on rows that it was not fitted to.

    :ivar history: The number of past steps that a policy should see, for ``STAC(history=...)``.
    :ivar warnings: Reasons to distrust it. Each is a string with a ``kind``.
    """

    def __init__(
        self, blueprint: Blueprint, accuracy: Accuracy, resumption: Resumption, history: int, doubts: list[Doubt]
    ) -> None:
        super().__init__(params=blueprint.params, **blueprint.arguments)
        self._accuracy = accuracy
        self._resumption = resumption
        self.history = history
        self.warnings = doubts

    _simulation = CompiledEnv._simulation  # Compiled loops pass no options, so our `reset` need not stop them.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """With ``options={"after": log}`` it goes on from that log's last row, whose past it remembers."""
        if unknown := set(options or ()) - {"after"}:
            warn(f"reset ignores the option {unknown.pop()!r}. Its only one is 'after', a log.", "unused_settings")
        observation, info = super().reset(seed=seed)
        if options and "after" in options:
            self._resumption.fill(self.state, options["after"])
            observe(self.state, self.params, self._observation)
            observation = as_element(self._observation, self.observation_space)
        return observation, info

    def __str__(self) -> str:
        past = f"A policy should see the last {self.history} steps." if self.history else "The past adds nothing."
        notes = "".join(f"\n\n{textwrap.fill(f'Warning: {doubt}', 100)}" for doubt in self.warnings)
        return f"A simulator fitted to a log. {past}\n{self._accuracy}{notes}"

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """
        Draw held-out readings beside what the simulator makes of the same starts and actions.

        :param path: A file to write, whose suffix gives the format: PNG if it has none.
        :return: The Matplotlib figure.
        """
        figure = self._accuracy.draw()
        if path is not None:
            save_figure(figure, path)
        return figure


def fit_simulator(log: Transitions, reward: Callable[..., float] | None = None, seed: int | None = 0) -> FittedEnv:
    """
    Fit a simulator to four fifths of a log, and check it on the rest. It warns if it should not be trusted.

    :param reward: Your own ``reward(observation, action, next_observation)``, whose last parameter may be left out. It
        gets flat vectors, or a number for a ``Discrete`` space, and is compiled as a ``CompiledEnv``'s functions are.
        By default the logged rewards are fitted too.
    :param seed: Seeds the split and the fit.
    :return: A ``CompiledEnv`` with the log's spaces and masks, its first eight ``infos``, and no time limit. Where the
        log is thin, its reward is lowered and ``info["unsupported"]`` is 1.
    """
    rng = np.random.default_rng(checked_seed(seed))
    with threadpool_limits(1):
        data = Dataset(log, [name for name in getattr(log, "infos", ()) if name and name not in _TAKEN][:MOST_INFOS])
        if reward is not None:
            _pay_by(pay := _of_vectors(reward, data), data)
        own, held = data.split(data.rows, 5, rng)
        dynamics = fit_dynamics(data, own, N_MEMBERS, SECONDS, rng, has_formula=reward is not None)
        blueprint = Blueprint(dynamics)
        accuracy = Accuracy.of(dynamics, held, checks.LONG_HORIZON, has_reward=reward is None)
        doubts = [*checks.doubts(dynamics), *accuracy.doubts()]
    for doubt in doubts:
        warn(doubt, doubt.kind)
    if reward is not None:
        blueprint.arguments["step"] = _paying_step(pay, len(data.shown), len(blueprint.arguments["info"]))
    return FittedEnv(blueprint, accuracy, Resumption(data), dynamics.history, doubts)


def _of_vectors(reward: Callable[..., float], data: Dataset) -> Callable[..., float]:
    """The formula as a function of three float64 vectors. It gets an element of a Discrete space as a number."""
    fix = "Pass a function reward(observation, action, next_observation), or None to fit the logged rewards."
    if not callable(reward):
        raise TypeError(f"reward is {reward!r:.80}, which cannot be called. {fix}")
    see = _as_element(data.observation_space)
    do = _as_element(data.action_space)
    with suppress(TypeError):
        signature(reward).bind(*range(3))
        return lambda before, action, after: reward(see(before), do(action), see(after))
    with suppress(TypeError):
        signature(reward).bind(*range(2))
        return lambda before, action, after: reward(see(before), do(action))
    raise TypeError(f"reward takes {signature(reward)}, so it cannot be called. {fix}")


def _as_element(space: spaces.Space) -> Callable[[np.ndarray], Any]:
    if isinstance(space, spaces.Discrete):
        return lambda vector: int(vector[0])
    return lambda vector: vector


def _pay_by(pay: Callable[..., float], data: Dataset) -> None:
    """The penalty for leaving the log is in the formula's own unit, and a faulty formula fails before the fit."""
    actions = data.now[:, data.n_seen :].copy()
    rows = zip(data.flat(data.steps.observations), actions, data.flat(data.steps.next_observations), strict=True)
    for place, row in enumerate(rows):
        paid = pay(*row)
        if np.ndim(paid) or np.asarray(paid).dtype.kind not in "biuf" or not np.isfinite(paid):
            raise ValueError(
                f"reward returned {paid!r:.80} for the observation {row[0]} and the action {row[1]}, so nothing was "
                "fitted. Make it return one finite number, and not an array: write action[0] for an action's amount."
            )
        data.outcomes[place, 1] = paid


def _paying_step(pay: Callable[..., float], n_shown: int, n_infos: int) -> Callable[..., tuple]:
    def step(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple:
        before = np.zeros(n_shown)
        after = np.zeros(n_shown)
        observe(state, params, before)
        less_penalty, ended = advance(state, action, params, rng)  # With no equation, the fitted reward is 0.
        observe(state, params, after)
        return pay(before, action, after) + less_penalty, ended, state[INFOS : INFOS + n_infos]

    return step
