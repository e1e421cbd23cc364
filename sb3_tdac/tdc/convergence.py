"""
Whether learnt values have converged, judged in milliseconds from some of the transitions.

What a short run lacks is mostly a constant, a scale or a bend of the values that it has. So their error is fitted as a
piecewise linear function of themselves, by least-squares TD (Bradtke and Barto, 1996) with the TD errors as rewards.
"""

import numpy as np

from sb3_tdac.tdc.block import Block

VALUES, AVERAGE_REWARD = "values", "reward per step"
N_KNOTS = 32
LEAST_UPDATES = 1000  # Fewer give no standard error to rely on.
TOLERANCE = 0.05  # of a quantity's size
LARGEST_DISCOUNT = 1 - 1e-9  # Endless returns then have a huge error, where they would have none that is defined.


def doubts_of(
    block: Block, values: np.ndarray, next_values: np.ndarray, average_reward: float | None, n_updates: int
) -> dict[str, str]:
    """
    For each quantity that is not to be trusted yet, the reason.

    :param average_reward: Given under ``per="step"``.
    """
    if n_updates < LEAST_UPDATES:
        reason = f"After only {n_updates:,} updates the values have most likely not converged. Learn for longer."
        return dict.fromkeys((VALUES, AVERAGE_REWARD), reason)
    td_errors = block.rewards - (average_reward or 0) + block.discounts * next_values - values
    knots = np.unique(np.quantile(values, np.linspace(0, 1, N_KNOTS), method="nearest"))
    features = _hats(values, knots)
    changes = features - np.minimum(block.discounts, LARGEST_DISCOUNT)[:, None] * _hats(next_values, knots)
    # For each quantity: a map from the fit's weights to its errors, and its size.
    readings = {VALUES: (features, _root_mean_square(values))}
    if average_reward is not None:
        changes += 1  # Differential values have no constant, so the weights' sum stands for the reward's error.
        reward_size = _root_mean_square(block.rewards)
        readings = {
            VALUES: (features - features.mean(axis=0), values.std() + reward_size),
            AVERAGE_REWARD: (np.ones((1, len(knots))), reward_size),
        }
    weighted = features.T * block.ratios
    influence = np.linalg.pinv(weighted @ changes) @ weighted
    fit = influence @ td_errors
    noise = influence * (td_errors - changes @ fit)
    doubts = {}
    for name, (reading, size) in readings.items():
        standard_error = np.sqrt(np.sum(reading @ (noise @ noise.T) * reading) / len(reading))
        bias = _root_mean_square(reading @ fit) - 2 * standard_error
        error = max(bias, 2 * standard_error * np.sqrt(len(values) / n_updates))
        if not error <= TOLERANCE * size:
            doubts[name] = (
                f"After {n_updates:,} updates the model has not converged, or its network cannot represent the values: "
                f"the TD errors show that its {name} may be off by {error:.3g}, at a size of {size:.3g}. Learn for "
                "longer, best in one call, or with a trace_decay."
            )
    return doubts


def _hats(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The weights by which linear interpolation mixes the knots."""
    return np.column_stack([np.interp(points, knots, heights) for heights in np.eye(len(knots))])


def _root_mean_square(numbers: np.ndarray) -> float:
    return np.sqrt(np.mean(numbers**2))
