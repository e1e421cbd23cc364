"""
Reward centring (Naik et al., 2024), for both backends.

Near ``gamma = 1`` almost all of a value is one constant, which a gradient rule learns at a pace of ``(1 - gamma)^2``.
So a value is ``level + network(s)``, and the level is a running mean that keeps the mean of ``rho delta`` at 0. A step
takes ``span * level`` off its reward. The span is ``1 - discount``; under ``per="step"`` it is 1, and the level is the
reward per step.

The level therefore moves with the weights. By the chain rule that takes a *baseline*, their own mean, off the
auxiliary weights' guesses. Without it TDC would be no gradient method, and would diverge about as often as TD.
"""

import math

from numpy import ndarray

from sb3_tdac.core.normalization import SCALE, UNIT, admit, sample_weight
from sb3_tdac.core.step_rules import ADAGRAD
from tdac_envs.compiler.jit import helper

# The entries of `means`, in the environment's units. SPAN and REWARD are weighted by rho.
LEVEL, BASELINE, SPAN, REWARD, VARIANCE, DEVIATION, AVERAGE_LEVEL = range(7)
N_MEANS = 7
# A change of the unit changes every value, and late in a run the network cannot make up for it. So the unit stays as it
# is while it is right within this factor.
SLACK = 1.5
# Until episodes have ended, the mean span understates how often they do. Near gamma = 1 the level and the unit would
# then overshoot without bound. So one ending is assumed, in this many steps and those so far.
PRIOR_LENGTH = 1000


@helper
def _mean_span(means: ndarray, n_updates: int) -> float:
    return max(means[SPAN], 1 / (PRIOR_LENGTH + n_updates))


@helper
def center(
    means: ndarray, stats: ndarray, counts: ndarray, reward: float, span: float, rho: float, n_updates: int
) -> float:
    """
    Add a reward to the statistics, and return it centred. If rewards are normalised, their unit is their spread.

    :param stats: A ``Normalizer``'s statistics of rewards, with its ``counts``.
    """
    weight = sample_weight(n_updates + 1)
    scale = stats[SCALE]
    reward = admit(stats, counts, reward)
    # The spread is not measured from the level, since the level depends on the network, and so on the unit.
    deviation = reward - span * means[REWARD] / _mean_span(means, n_updates)
    is_first = means[VARIANCE] == 0
    means[VARIANCE] += weight * (deviation * deviation - means[VARIANCE])
    means[DEVIATION] += weight * (abs(deviation) - means[DEVIATION])
    means[REWARD] += weight * (rho * reward - means[REWARD])
    means[SPAN] += weight * (rho * span - means[SPAN])
    if stats[UNIT] > 0 and means[VARIANCE] > 0:
        # A rare reward or ending adds little variance, yet values differ by its whole size, which the ratio measures.
        wanted = max(stats[UNIT] * math.sqrt(means[VARIANCE]), means[VARIANCE] / means[DEVIATION])
        scale = wanted if is_first else min(max(scale, wanted / SLACK), wanted * SLACK)
    stats[SCALE] = scale
    return reward - span * means[LEVEL]


@helper
def move_level(
    means: ndarray,
    weighted_error: float,
    guess_trace: float,
    span: float,
    rho: float,
    rate: float,
    aux_rate: float,
    step_rule: int,
    n_updates: int,
) -> None:
    """
    Move the level by ``rho delta``, and the baseline towards the guess. Both are in the environment's units.

    Neither is slower than a running mean, and no step overshoots.

    :param rate: The level's step size, a multiple of the value weights'. The baseline has the auxiliary weights'.
    """
    if rate == 0:
        return
    weight = sample_weight(n_updates + 1)
    shrink = 1 / math.sqrt(n_updates + 1) if step_rule == ADAGRAD else 1.0
    level_rate = min(weight + shrink * rate, 1.0)
    baseline_rate = min(weight + shrink * aux_rate, 1.0)
    mean_span = _mean_span(means, n_updates)
    gap = guess_trace - rho * means[BASELINE]
    means[LEVEL] += level_rate * weighted_error / max(mean_span, level_rate * rho * span)
    means[BASELINE] += baseline_rate * span * gap / max(mean_span, baseline_rate * rho * span)
    means[AVERAGE_LEVEL] += weight * (means[LEVEL] - means[AVERAGE_LEVEL])
