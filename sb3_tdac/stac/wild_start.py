"""
Forgetting a wild first reward or observation.

The normaliser clips an outlier against what came before it, and the first values have nothing before them. So the
statistics are compared with the latest values after 16, 64 and 256 of them, and start again if they dwarf those.
"""

import math

from numpy import ndarray

from sb3_tdac.core.normalization import MEAN, MEAN_SQUARE, OBSERVATIONS, PEAK, REWARDS, SCALE, UNIT, VARIANCE
from sb3_tdac.stac.settings import Book
from tdac_envs.compiler.jit import helper

FIRST_REVIEW, LAST_REVIEW = 16, 256
WILD = 100.0  # times the size of the latest values


@helper
def _next_review(count: float) -> int:
    review = FIRST_REVIEW
    while review < count:
        review *= 4
    return review


@helper
def review_reward(book: Book) -> None:
    """Call it after each update. Only rewards other than 0 count."""
    estimates, stats, count = book.estimates, book.reward_stats, book.counts[REWARDS]
    if estimates.first_size < 0 or count == 0:
        return
    estimates.first_size = estimates.first_size or stats[PEAK]
    estimates.review_at = estimates.review_at or _next_review(count + 1)
    if count > estimates.review_at / 2:
        for reward in book.exchange.rewards:
            estimates.recent_peak = max(estimates.recent_peak, abs(reward))
    if count < estimates.review_at:
        return
    size, estimates.recent_peak, estimates.review_at = estimates.recent_peak, 0.0, 0.0
    if estimates.first_size > WILD * size > 0 and count < 4 * LAST_REVIEW:
        stats[PEAK], stats[MEAN_SQUARE], stats[SCALE], book.counts[REWARDS] = size, size * size, stats[UNIT] * size, 1
        estimates.average_reward = estimates.n_ordinary = estimates.first_size = 0.0
        estimates.warm_since = book.clock[0]
    elif count >= LAST_REVIEW:
        estimates.first_size = -1.0


@helper
def review_observation(book: Book, vector: ndarray) -> None:
    """Call it for each observation before the normaliser takes that in."""
    stats, count = book.observation_stats, book.counts[OBSERVATIONS]
    if count > LAST_REVIEW:
        return
    review, least, greatest = _next_review(count), book.extremes[0], book.extremes[1]
    for j in range(stats.shape[1] * (count >= review / 2)):
        is_first = count == review / 2
        least[j] = vector[j] if is_first else min(least[j], vector[j])
        greatest[j] = vector[j] if is_first else max(greatest[j], vector[j])
        spread = greatest[j] - least[j]
        # A slow signal hardly moves in so few steps, so its own size counts too.
        size = max(abs(least[j]), abs(greatest[j]), 0.0 if spread > 0 else 1.0)
        if count == review and math.sqrt(max(stats[VARIANCE, j], 0.0)) > WILD * size:
            stats[MEAN, j], stats[VARIANCE, j] = least[j] + spread / 2, spread * spread / 4
