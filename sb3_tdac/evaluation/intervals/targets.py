"""
All that the estimate needs to know of a policy: how much each logged action speaks for it, and what it does elsewhere.

An action's *code* is a few numbers in which action values are linear. The mean code under the policy therefore gives
a state's value.
"""

from typing import NamedTuple

import numpy as np

from sb3_tdac.evaluation.intervals.sample import PolicyAt, Problem, chunks
from sb3_tdac.evaluation.intervals.trees import calibrated
from sb3_tdac.evaluation.intervals.units import effective_count
from sb3_tdac.policies.distributions import Distribution

MOST_CODED = 64  # Discrete actions that have features of their own
N_DRAWS = 16  # that stand for a random amount
BANDWIDTH = 0.5  # standard deviations, within which a logged amount speaks for the policy's
ENOUGH_RATIOS = 100  # in effect, for random amounts to be weighted by their densities


class Target(NamedTuple):
    """
    :param ratios: The policy's chance of each row's action over the logger's. If not ``exact``, its nearness instead.
    :param agreement: From 0 to 1, how much each row's action is what the policy would do.
    :param codes: ``[row, number]``, of the logged actions.
    :param mean_codes: ``[point, number]``, of the policy's.
    :param n_leading: How many of a code's first numbers may matter differently from state to state.
    :param drawn: An action of the policy's for each row.
    """

    ratios: np.ndarray
    exact: bool
    agreement: np.ndarray
    codes: np.ndarray
    mean_codes: np.ndarray
    n_leading: int
    drawn: np.ndarray


def logged_target(problem: Problem) -> Target:
    """The policy that made the log, whose values are functions of the state alone."""
    sample, ones = problem.sample, np.ones(problem.sample.n_rows)
    none = np.zeros((len(sample.points), 0), np.float32)
    return Target(ones, True, ones, none[: sample.n_rows], none, 0, sample.actions)


def as_labels(problem: Problem, policy_at: PolicyAt, predicted: np.ndarray, first: int) -> Target:
    """
    No action says anything of another, and its code is its indicator.

    :param predicted: The logger's actions, which serve where no propensities were logged.
    :param first: The lowest action of the space.
    """
    sample, n_rows = problem.sample, problem.sample.n_rows
    table = np.concatenate(
        [policy_at(part).table().astype(np.float32) for part in chunks(np.arange(len(sample.points)))]
    )
    taken, wanted, logged = sample.actions[:, 0].astype(np.int64) - first, table[:n_rows], sample.log_propensities
    agreement = wanted[np.arange(n_rows), taken].astype(float)
    ratios = agreement / (calibrated(predicted, wanted, taken) if logged is None else np.exp(logged).clip(1e-30))
    shares = np.bincount(taken, ratios)
    coded = np.argsort(-shares, kind="stable")[: min(np.count_nonzero(shares), MOST_CODED)]
    coded, sums = coded[: len(coded) * (len(coded) > 1)], wanted.cumsum(axis=1)
    drawn = (sums <= problem.generator().random((n_rows, 1)) * sums[:, -1:]).sum(axis=1, keepdims=True) + first
    return Target(ratios, True, agreement, taken[:, None] == coded, table[:, coded], len(coded), drawn)


def as_amounts(problem: Problem, policy_at: PolicyAt) -> Target:
    """Near amounts are alike. The code measures an amount from the policy's own, so it follows any policy."""
    sample, generator, n_rows = problem.sample, problem.generator(), problem.sample.n_rows
    centre, scale, parts = sample.actions.mean(axis=0), spread_of(sample.actions), []
    for points in chunks(np.arange(len(sample.points))):
        draws = (_draws(policy_at(points), len(points), len(scale), generator) - centre) / scale
        own, taken = draws.mean(axis=0), (sample.actions[points[points < n_rows]] - centre) / scale
        nearness = np.exp(-((draws[:, : len(taken)] - taken) ** 2).mean(axis=2) / (2 * BANDWIDTH**2)).mean(axis=0)
        mean_codes = np.mean([_code(draw, own) for draw in draws], axis=0)
        parts.append((nearness, _code(taken, own[: len(taken)]), mean_codes, draws[0, : len(taken)]))
    nearness, codes, mean_codes, drawn = map(np.concatenate, zip(*parts, strict=True))
    nearness *= nearness > max(0.01 * nearness.max(), 1e-6)  # The rest would only take time.
    return Target(nearness, False, nearness, codes, mean_codes, 2 * len(scale), drawn * scale + centre)


def with_densities(problem: Problem, policy_at: PolicyAt, target: Target) -> Target:
    """Random amounts have true ratios, if the logger's densities are known and enough rows count."""
    sample = problem.sample
    if sample.log_propensities is None or not policy_at(np.arange(1)).has_density:
        return target
    densities = [policy_at(rows).log_prob(sample.actions[rows]) for rows in chunks(np.arange(sample.n_rows))]
    ratios = np.exp((np.concatenate(densities) - sample.log_propensities).clip(max=70))
    return target._replace(ratios=ratios, exact=True) if effective_count(ratios) >= ENOUGH_RATIOS else target


def spread_of(actions: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(actions, axis=0) > 0, actions.std(axis=0), 1e-3 * np.abs(actions[0]) + 1e-9)


def _draws(distribution: Distribution, n_points: int, width: int, generator: np.random.Generator) -> np.ndarray:
    """Each component's draws are evenly spread from a random offset, so their mean is close, and unbiased."""
    offsets = generator.random((n_points, width + 1))
    steps = generator.random((N_DRAWS, width + 1)).argsort(axis=0) / N_DRAWS
    draws = np.array([distribution.sample((offsets + step) % 1) for step in steps])
    return draws[:1] if (draws == draws[0]).all() else draws


def _code(actions: np.ndarray, own: np.ndarray) -> np.ndarray:
    gaps, own = (actions - own).clip(-10, 10), own.clip(-10, 10)
    return np.hstack([gaps, own, gaps**2, gaps * own, own**2], dtype=np.float32)
