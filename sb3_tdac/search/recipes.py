"""What a search is asked, and its ways to train, as data. A recipe can be followed, and can be printed as code."""

import copy
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space

from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import Maker
from sb3_tdac.evaluation.verdicts import AutoGoal
from sb3_tdac.stac import STAC
from sb3_tdac.tdac import TDAC

Model = STAC | TDAC


class Saved(NamedTuple):
    """A model's zip file, which can go to another process."""

    learner: type[Model]
    content: bytes

    @classmethod
    def of(cls, model: Model) -> "Saved":
        file = io.BytesIO()
        model.save(file)
        return cls(type(model), file.getvalue())

    def load(self, env: gym.Env | None = None) -> Model:
        return self.learner.load(io.BytesIO(self.content), env, device="cpu")


@dataclass(frozen=True)
class Recipe:
    """
    :param settings: For the constructor.
    :param lesson: The steps for which it first imitates the baseline.
    :param start: A model to go on from, in place of a new one.
    """

    label: str
    learner: type[Model]
    settings: dict[str, Any] = field(default_factory=dict)
    lesson: int = 0
    start: Saved | None = None
    seed: int = 0

    def build(self, env: gym.Env) -> Model:
        if self.start:
            model = self.start.load(env)
            model.set_random_seed(self.seed)
        else:
            model = self.learner(_policy_name(env), env, **copy.deepcopy(self.settings), seed=self.seed)
        model.set_logger(Logger(None, []))  # SB3's default one makes a temporary folder at every `learn`.
        return model

    def lines(self, env: gym.Env, env_code: str) -> Iterator[str]:
        if self.start:
            yield f"model = {self.learner.__name__}.load(start_from, {env_code})"
            yield f"model.set_random_seed({self.seed})"
        else:
            settings = "".join(f"{name}={value!r}, " for name, value in self.settings.items())
            yield f"model = {self.learner.__name__}({_policy_name(env)!r}, {env_code}, {settings}seed={self.seed})"
        if self.lesson:
            yield f"model.imitate(baseline, {self.lesson})"


class SearchTask(NamedTuple):
    """:param settings: Arguments that every run gets."""

    make_env: Maker
    goal: Goal
    baseline: Any
    settings: dict[str, Any] = {}  # noqa: RUF012

    @property
    def maker_code(self) -> str:
        return repr(self.make_env) if isinstance(self.make_env, str) else "make_env"

    @property
    def env_code(self) -> str:
        return f"gym.make({self.make_env!r})" if isinstance(self.make_env, str) else "make_env()"

    def recipe(self, learner: type[Model], lesson: int = 0, **changes: Any) -> Recipe:
        label = " ".join([learner.__name__, *(f"with {name}={value!r}" for name, value in changes.items())])
        if lesson:
            label += ", from the baseline"
        settings = self.settings | changes
        if not isinstance(self.goal, AutoGoal):
            settings["per"] = self.goal.per
        if self.goal.limits:
            settings["limits"] = self.goal.limits
        return Recipe(label, learner, settings, lesson)


def _policy_name(env: gym.Env) -> str:
    if isinstance(env.observation_space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy"
