"""``find_policy``."""

from typing import Any

import loky

from sb3_tdac.core.errors import check_count, check_flag
from sb3_tdac.core.goal import Goal
from sb3_tdac.evaluation.runners import Maker
from sb3_tdac.evaluation.simulate import budget_of, checked_seed, goal_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.search.found import Found
from sb3_tdac.search.from_log import from_log
from sb3_tdac.search.recipes import Model, Recipe, Saved, SearchTask
from sb3_tdac.search.search import search


def find_policy(
    make_env: Maker | Transitions,
    *,
    baseline: Any = None,
    test_env: Maker | None = None,
    start_from: Found | Model | None = None,
    seconds: float | None = None,
    n_steps: int | None = None,
    per: str = "auto",
    limits: dict[str, float] | None = None,
    gamma: float | None = None,
    seed: int | None = 0,
    workers: int | None = None,
    progress_bar: bool = True,
) -> Found:
    """
    Train TDAC, STAC or both, keep the best policy, and judge it against the baseline on fresh scenarios.

    Given a log, it trains on a simulator that it fits to two thirds of the rows, and judges the policy against the
    logged one by the other third.

    Ctrl-C ends the search early, and returns the best policy so far with its verdict.

    :param make_env: An id, or a function that makes one environment; or a log.
    :param baseline: Today's policy, as :func:`simulate_policies` takes it. By default it is the best constant action.
    :param test_env: Another id or function, such as one for later dates. The verdict then comes from it alone.
    :param start_from: An earlier result, or a STAC or TDAC model, to go on from. It is left as it is.
    :param seconds: The time on the wall, without compiling. By default it is 60, unless ``n_steps`` is given.
    :param n_steps: The most steps of the simulator, scoring included.
    :param per: What reward is counted per: ``"step"``, ``"episode"``, the name of a duration in ``info``, or
        ``"auto"``. On a simulator that is an episode if episodes terminate, and otherwise a step.
    :param limits: For names in ``info``, the most that each may average, per the same unit; under ``"auto"``,
        per step.
    :param gamma: For a log, the discount. By default it is 0.99 if episodes terminate, and otherwise there is none.
    :param seed: Seeds the runs and the scenarios. With ``n_steps`` and the same ``workers``, it repeats a search.
    :param workers: The number of cores to use; by default all.
    :param progress_bar: Whether to show one, in a terminal or a notebook.
    """
    budget = budget_of(seconds, n_steps)
    shown = check_flag("progress_bar", progress_bar)
    seed = checked_seed(seed)
    n_workers = loky.cpu_count() if workers is None else check_count("workers", workers)
    goal = goal_of([], per, limits)
    if isinstance(make_env, Transitions):
        if baseline is not None:
            raise ValueError(
                "baseline was given with a log, whose baseline is the logged policy. Leave it out, and then compare "
                "with your rule by evaluate_policies, or by simulate_policies on fit_simulator(log)."
            )
        for name, value in ("test_env", test_env), ("start_from", start_from), ("n_steps", n_steps):
            if value is not None:
                raise ValueError(
                    f"{name} was given with a log, which is searched for some seconds and judged by its own rows. "
                    "Leave it out, or pass a simulator, such as lambda: fit_simulator(log)."
                )
        return from_log(make_env, Goal(goal.per, goal.limits), gamma, budget.seconds, seed, n_workers, shown)
    if hasattr(make_env, "to_csv"):
        raise TypeError("make_env is a table. Make a log of it first, with Transitions.from_dataframe.")
    if gamma is not None:
        raise ValueError(
            "gamma was given with a simulator, which is scored without a discount. Say what counts with per."
        )
    recipes = [] if start_from is None else [_going_on(start_from)]
    return search(SearchTask(make_env, goal, baseline), budget, seed, n_workers, shown, recipes, test_env)


def _going_on(start: Found | Model) -> Recipe:
    model = start.model if isinstance(start, Found) else start
    if not isinstance(model, Model):
        raise TypeError(
            f"start_from is a {type(start).__name__}, which cannot go on learning here. Pass an earlier result or a "
            "STAC or TDAC model. Any other policy can be the baseline."
        )
    return Recipe(f"{type(model).__name__}, going on from start_from", type(model), start=Saved.of(model))
