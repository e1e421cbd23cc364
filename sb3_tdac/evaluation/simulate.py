"""Scoring policies on a simulator: ``simulate_policies`` and ``evaluate_average_reward``."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import check_count, check_flag, check_range
from sb3_tdac.core.goal import AUTO, EPISODE, STEP, Goal, Idling
from sb3_tdac.evaluation.comparing import compare_policies
from sb3_tdac.evaluation.report import Report
from sb3_tdac.evaluation.runners import Budget, Maker, VectorRunner
from sb3_tdac.evaluation.verdicts import AutoGoal, check_policies, unit_of_limits
from sb3_tdac.logs.sampling import without_normalization
from sb3_tdac.policies.players import is_fixed
from sb3_tdac.sb3.vec_env import as_vec_env

DEFAULT_SECONDS = 60
N_BATCHES = 10


@dataclass(frozen=True)
class AverageReward:
    """The reward per step, and its 95% interval."""

    mean: float
    interval: tuple[float, float]


def evaluate_average_reward(
    model: Any,
    env: GymEnv | str,
    n_steps: int,
    deterministic: bool = True,
    reset_delay: float = 0,
    seed: int | None = None,
) -> AverageReward:
    """
    Run a policy for a fixed number of steps, across any resets, and return its reward per step.

    The interval comes from the means of ten consecutive stretches of the run, so it allows for autocorrelation as long
    as a tenth of the run is much longer than the task's memory. Rewards are raw, also under ``VecNormalize``.

    :param model: Any policy: a model, a function from one observation to one action, a controller with a memory, a
        table or a :class:`FixedPolicy`. One that takes ``action_masks`` gets the environment's.
    :param env: An environment, a vector of them, or an id. It is reset first.
    :param n_steps: The number of transitions, over all environments together.
    :param deterministic: Passed to ``predict``.
    :param reset_delay: Idle steps, which pay 0, charged for each termination.
    :param seed: Seeds the environment.
    """
    idling = Idling(check_range("reset_delay", reset_delay))
    vector = as_vec_env(env)
    runner = VectorRunner(without_normalization(vector) if is_fixed(model) else vector, Goal())
    player = runner.player(model, deterministic, holds_to_masks=False)
    mean = runner.run_on(player, check_count("n_steps", n_steps), N_BATCHES, seed).per_step(idling)
    half_width = mean.noise.half_width() if len(mean.sizes) > 1 else math.inf
    return AverageReward(mean.value, (mean.value - half_width, mean.value + half_width))


def simulate_policies(
    make_env: Maker,
    policies: Mapping[str, Any],
    *,
    baseline: str | None = None,
    per: str | None = None,
    limits: dict[str, float] | None = None,
    seed: int | None = 0,
    n_steps: int | None = None,
    seconds: float | None = None,
    progress_bar: bool = True,
) -> Report:
    """
    Run each policy on the same scenarios, and say whether it is better than the baseline.

    Each policy gets an environment of its own, and where episodes end, only whole ones count.

    :param make_env: An id, or a function that makes a new environment at each call.
    :param policies: By name: trained models, which take their deterministic actions, functions from one observation to
        one action, controllers with a memory, tables, or :class:`FixedPolicy` objects. A function with a parameter
        ``action_masks`` or ``env`` gets the environment's masks, or the environment.
    :param baseline: The name of the policy that gains are measured against; by default the first.
    :param per: What reward is counted per: ``"step"``, ``"episode"``, the name of a duration in ``info``, or
        ``"auto"``, which is an episode if any policy terminates one, and otherwise a step. By default it is that of
        this package's models among the policies, or else ``"auto"``.
    :param limits: For names in ``info``, the most that each may average per the same unit. A policy that may break one
        is never ``"better"``. By default they are those of the models.
    :param seed: Seeds the scenarios.
    :param n_steps: The budget of each policy, which is spent in full. By default it is 4 million if all run in the
        compiled loop, and otherwise 250,000, and the run stops after a quarter of that if the verdicts are very clear.
    :param seconds: The most time to take; by default 60, or no limit if ``n_steps`` is given. If it is too short for a
        verdict, a warning says what it would take.
    :param progress_bar: Whether a long call shows one, in a terminal or a notebook.
    :return: The same kind of report as :func:`evaluate_policies` gives, with the means of the numbers in ``info``.
    """
    check_policies(policies, baseline)
    goal = goal_of(policies.values(), per, limits)
    generator = np.random.default_rng(checked_seed(seed))
    budget = budget_of(seconds, n_steps)
    if baseline is None:
        baseline = next(iter(policies))
    shown = check_flag("progress_bar", progress_bar)
    n_each = None if n_steps is None else int(n_steps)
    return compare_policies(make_env, goal, policies, baseline, n_each, Budget(budget.seconds), generator, shown)


def checked_seed(seed: int | None) -> int | None:
    return None if seed is None else check_count("seed", seed, low=0)


def budget_of(seconds: float | None, n_steps: int | None) -> Budget:
    if seconds is None and n_steps is None:
        return Budget(DEFAULT_SECONDS)
    if seconds is not None and not check_range("seconds", seconds):
        raise ValueError("seconds is 0, which leaves no time to run anything. Use a positive number.")
    return Budget(float(seconds or math.inf), math.inf if n_steps is None else check_count("n_steps", n_steps))


def goal_of(policies: Iterable[Any], per: str | None, limits: Any) -> Goal:
    """What is not given is that of our own models. A limit is per its model's unit, so it holds only under that."""
    goals = [
        AutoGoal(EPISODE if policy.goal.per == EPISODE else STEP, policy.goal.limits)
        if policy.per == AUTO
        else policy.goal
        for policy in policies
        if isinstance(getattr(policy, "goal", None), Goal) and hasattr(policy, "per")
    ]
    units = {goal.per for goal in goals}
    is_auto = not goals or any(isinstance(goal, AutoGoal) for goal in goals)
    if per is None and is_auto and units <= {STEP, EPISODE}:
        per = AUTO
    elif per is None:
        if len(units) > 1:
            raise ValueError(f"The models were trained per {sorted(units)}, so they share no measure. Pass per.")
        (per,) = units
    if limits is None:
        own = [goal.limits for goal in goals if goal.limits and unit_of_limits(goal) == (STEP if per == AUTO else per)]
        if any(one != own[0] for one in own):
            raise ValueError(f"The models have different limits, {own}. Pass those to judge all by, or limits={{}}.")
        limits = next(iter(own), None)
    if per == AUTO:
        return AutoGoal.checked(EPISODE if EPISODE in units else STEP, limits)
    return Goal.checked(per, limits)
