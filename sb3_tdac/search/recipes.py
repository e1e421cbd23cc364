"""Ways to train STAC, as data. A recipe can be followed, and can be printed as the code that follows it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space

from sb3_tdac.core.actions.amounts import squashed
from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.evaluation.runners import EnvRunner
from sb3_tdac.stac import STAC
from sb3_tdac.stac.tuning import default_gate

TEACHER_STEPS = 4000
IMITATING = 3.0  # about the seconds that it takes
LEAST_SPREAD = 2.0  # in the action's own units; a generous bound says nothing about the size of a useful change
STAY, NARROW = 0.8, 0.5  # near a constant action: the chance of its discrete parts, and the share of the usual spread
# A network that learns to shun an action in most states shuns it in all, and never finds the few in which it pays.
TABLE: dict[str, Any] = {"policy_kwargs": {"net_arch": []}, "learning_rate": 3e-3, "critic_learning_rate": 1e-3}
TABLE |= {"trace_decay": 0.5, "ent_coef": 3, "gamma": 0.98}


@dataclass(frozen=True)
class Phase:
    """
    A part of a run that starts from a reset.

    :param settings: For the constructor, in a first phase.
    :param factors: By which attributes of the model are multiplied.
    :param imitates: Whether it starts from the baseline.
    :param biases: Values for some of the actor's last biases, so that it starts near one action.
    :param cooling: The run's ``ent_coef`` is multiplied by this after each part of its trial.
    """

    label: str
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    factors: dict[str, float] = field(default_factory=dict)
    imitates: bool = False
    biases: dict[int, float] = field(default_factory=dict)
    cooling: float = 1.0
    n_steps: int = 0

    def begin(self, model: STAC | None, env: gym.Env, baseline: Any) -> STAC:
        """Does what :meth:`lines` says, up to ``learn``."""
        if model is None:
            model = STAC(policy_name(env.observation_space), env, **copy.deepcopy(self.settings), seed=self.seed)
        else:
            model.set_env(env)
            model.set_random_seed(self.seed)
        model.set_logger(Logger(None, []))  # SB3's default one makes a temporary folder at every `learn`.
        if self.imitates:
            model.imitate(baseline, TEACHER_STEPS)
        for name, factor in self.factors.items():
            setattr(model, name, getattr(model, name) * factor)
        if self.biases:
            last: Any = model.policy.actor.layers[-1]
            last.bias.data[list(self.biases)] = torch.tensor(list(self.biases.values()))
        return model

    def lines(self, is_first: bool, policy: str, env: str) -> Iterator[str]:
        if is_first:
            settings = "".join(f"{name}={value!r}, " for name, value in self.settings.items())
            yield f"model = STAC({policy!r}, {env}, {settings}seed={self.seed})"
        else:
            yield f"model.set_env({env}); model.set_random_seed({self.seed})"
        if self.imitates:
            yield f"model.imitate(baseline, {TEACHER_STEPS})"
        yield from (f"model.{name} *= {factor:g}" for name, factor in self.factors.items())
        if self.biases:
            places, amounts = map(list, zip(*self.biases.items(), strict=True))
            yield f"model.policy.actor.layers[-1].bias.data[{places}] = torch.tensor({amounts})"
        goes_on = "" if is_first else ", reset_num_timesteps=False"
        yield f"model.learn({self.n_steps:_}{goes_on})"


Recipe = tuple[Phase, ...]


def as_code(recipe: Recipe, policy: str, env: str) -> str:
    return "\n".join(line for index, phase in enumerate(recipe) for line in phase.lines(index == 0, policy, env))


def describe(recipe: Recipe) -> str:
    return ", then ".join(dict.fromkeys(phase.label for phase in recipe if phase.label))


def policy_name(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) else "MlpPolicy"


def challengers(base: Phase, runner: EnvRunner, goal: Goal, terminates: bool, steady: Phase) -> Iterator[Phase]:
    """The likeliest to help come first, since a short search tries only those."""
    per_step = base.settings | {"per": STEP}
    may_change_unit = goal.per == EPISODE and not goal.limits
    # Where the observation does not show the time left, an episode's return is harder to learn than its rate.
    by_step = per_step if may_change_unit and not terminates else base.settings

    def variant(label: str, settings: dict[str, Any] = base.settings, **more: Any) -> Phase:
        return Phase(label, settings=settings | more)

    def held(n_steps: int, factor: float) -> Phase:
        """Held actions make few updates, and their noise does not cancel."""
        factors = {"learning_rate": factor, "critic_learning_rate": factor, "ent_coef": 1 / factor}
        return replace(variant(f"actions held for {n_steps} steps", by_step, action_repeat=n_steps), factors=factors)

    space = runner.env.action_space
    head = runner.head
    has_gate = default_gate(space)
    is_quantity = not head["low"].any() and not head["n_values"].all()
    gated = variant("no gate" if has_gate else "a gate for doing nothing", policy_kwargs={"gate": not has_gate})
    if isinstance(runner.env.observation_space, spaces.Discrete):
        yield replace(variant("a table that explores much at first", **TABLE), cooling=0.5)
    if is_quantity:
        yield gated
    if not runner.has_masks:
        yield held(8, 4)
    yield variant("a short horizon", gamma=0.9)
    yield variant("no reward for exploring", ent_coef=0)
    if may_change_unit:
        yield variant("reward per step", per_step)
    elif terminates and goal.per == STEP:
        yield variant("idle steps after a termination", reset_delay=100)
    yield replace(base, label="larger steps", factors={"learning_rate": 3, "critic_learning_rate": 3})
    if not (is_quantity or isinstance(space, spaces.Discrete)):
        yield gated
    yield steady
    if not runner.has_masks:
        yield held(3, 2)
    yield replace(base, label="more exploring", factors={"ent_coef": 3})


def hinted(base: Phase, settings: dict[str, Any]) -> Phase:
    return Phase(", ".join(f"{name}={value!r}" for name, value in settings.items()), settings=base.settings | settings)


def from_baseline(base: Phase) -> Phase:
    """Exploring would undo what the baseline gives."""
    return replace(base, label="a start from the baseline", imitates=True, factors={"ent_coef": 0.25})


def from_constant(base: Phase, untrained: STAC, row: np.ndarray) -> Phase:
    """Where noise in any one component costs as much as noise in all, only a narrow policy sees what its parts do."""
    head = untrained.policy.parts().head.components(untrained.action_space)
    biases = {}
    stay = STAY ** (1 / max(int(np.count_nonzero(head["n_values"])), 1))
    for part, value in zip(head, row, strict=True):
        if part["n_values"]:
            biases[part["at"] + value - part["low"]] = np.log(stay / (1 - stay) * max(part["n_values"] - 1, 1))
        else:
            if part["unit"]:  # It is on a logarithmic scale, where a spread is already a share of the amount.
                biases[part["at"]] = np.arctanh(squashed(part, value))
                share = NARROW
            else:
                biases[part["at"]] = (value - part["centre"]) / part["radius"]
                share = min(NARROW, max(abs(value), LEAST_SPREAD) / part["radius"])
            biases[part["spread_at"]] = (
                np.log(np.expm1(share * np.logaddexp(part["std_offset"], 0))) - part["std_offset"]
            )
    if gate_at := head["gate_at"][0]:
        biases[gate_at] = np.log(STAY / (1 - STAY)) * (1 if (row == head["rest"]).all() else -1)
    rounded = {int(index): float(f"{bias:.6g}") for index, bias in biases.items()}
    return Phase("a start from the best constant action", settings=base.settings | {"ent_coef": 0}, biases=rounded)


def finishes(recipe: Recipe) -> Iterator[Phase]:
    """Other ways to go on from a good checkpoint."""
    if recipe[0].settings.get("ent_coef") != 0:
        yield Phase("less exploring", factors={"ent_coef": 0.25})
    yield Phase("smaller steps", factors={"learning_rate": 0.3})
    yield Phase("less exploring in smaller steps", factors={"ent_coef": 0.25, "learning_rate": 0.3})


def plain(action: Any) -> Any:
    """An action as Python's own numbers, which print as code."""
    if isinstance(action, dict):
        return {key: plain(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(plain, action))
    numbers = np.asarray(action)
    return (numbers.astype(str).astype(float) if numbers.dtype.kind == "f" else numbers).tolist()
