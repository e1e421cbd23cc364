"""``fit_simulator``."""

import inspect
import os
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sb3_tdac.core.errors import Doubt, warn
from sb3_tdac.core.files import save_figure
from sb3_tdac.evaluation.simulate import checked_seed
from sb3_tdac.fitting import checks
from sb3_tdac.fitting.accuracy import Accuracy
from sb3_tdac.fitting.blueprint import THINNESS, UNSUPPORTED, Blueprint, called, with_formula
from sb3_tdac.fitting.model import Model
from sb3_tdac.fitting.tape import Tape
from sb3_tdac.logs.transitions import Transitions
from tdac_envs import CompiledEnv, fitted

N_MEMBERS, SECONDS = 5, 20.0
MOST_INFOS = 8
_TAKEN = (UNSUPPORTED, THINNESS, "episode", "terminal_observation", "TimeLimit.truncated")


class FittedEnv(CompiledEnv):
    """
    What :func:`fit_simulator` returns. Print it for its errors on rows that it was not fitted to.

    :ivar history: The number of past steps that a policy should see, for ``STAC(history=...)``.
    :ivar warnings: Reasons to distrust it. Each is a string with a ``kind``.
    """

    def __init__(self, arguments: dict[str, Any], accuracy: Accuracy, history: int, doubts: list[Doubt]) -> None:
        super().__init__(**arguments)
        self._accuracy, self.history, self.warnings = accuracy, history, doubts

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
    rng, formula = np.random.default_rng(checked_seed(seed)), None if reward is None else _of_three(reward)
    with threadpool_limits(1):
        tape = Tape(log, [name for name in getattr(log, "infos", ()) if name and name not in _TAKEN][:MOST_INFOS])
        if formula is not None:
            _pay_by(formula, tape)
        fitted_rows, held = tape.split(np.flatnonzero(tape.usable), 5, rng)
        model = Model(tape, fitted_rows, N_MEMBERS, SECONDS, rng, has_formula=formula is not None)
        blueprint = Blueprint.of(model)
        accuracy = Accuracy.of(model, blueprint, held, has_reward=formula is None)
        doubts = [*checks.doubts(model), *accuracy.doubts()]
    for doubt in doubts:
        warn(doubt, doubt.kind)
    step = fitted.step if formula is None else with_formula(formula, blueprint)
    return FittedEnv(blueprint.arguments(step), accuracy, model.history, doubts)


def _of_three(reward: Callable[..., float]) -> Callable[..., float]:
    fix = "Pass a function reward(observation, action, next_observation), or None to fit the logged rewards."
    if not callable(reward):
        raise TypeError(f"reward is {reward!r:.80}, which cannot be called. {fix}")
    for count, function in (3, reward), (2, lambda before, action, after: reward(before, action)):
        try:
            inspect.signature(reward).bind(*range(count))
        except TypeError:
            continue
        return function
    raise TypeError(f"reward takes {inspect.signature(reward)}, so it cannot be called. {fix}")


def _pay_by(formula: Callable[..., float], tape: Tape) -> None:
    """The fine for leaving the log is in the formula's own unit, and a faulty formula fails before the fit."""
    reading, steps = tape.reading, tape.history.steps
    pay = called(formula, reading.observation_space, reading.action_space)
    rows = zip(
        reading.flat(steps.observations),
        tape.now[:, tape.n_seen :].copy(),
        reading.flat(steps.next_observations),
        strict=True,
    )
    for place, row in enumerate(rows):
        paid = pay(*row)
        if np.ndim(paid) or np.asarray(paid).dtype.kind not in "biuf" or not np.isfinite(paid):
            raise ValueError(
                f"reward returned {paid!r:.80} for the observation {row[0]} and the action {row[1]}, so nothing was "
                "fitted. Make it return one finite number, and not an array: write action[0] for an action's amount."
            )
        tape.outcomes[place, 1] = paid
