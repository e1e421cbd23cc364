"""What linear statistics tell of a log's actions before any fit: which are test signals, are tied, or act very late."""

from collections.abc import Iterator

import numpy as np
import scipy

from sb3_tdac.fitting.dataset import Dataset, Regressor
from sb3_tdac.fitting.equations import scaling_of

N_LAGS, MOST_ROWS = 16, 20_000  # of the test for feedback
HELD = 0.4  # of the steps, in which a held signal stays as it was
SMOOTH = 0.002  # of its standard deviation, which the past leaves open of a smooth one
ALPHA, NEGLIGIBLE = 1e-3, 0.01  # the level of the test; a share of the variance that is no feedback, even if sure
TIED = 0.05  # of its standard deviation, which the other actions leave open of a tied one
SURE = 4  # standard errors
LONGEST_DEAD_TIME = 1000


def is_test_signal(data: Dataset, place: int) -> bool:
    """
    Steps and PRBS are held, and a sum of sines is smooth. Either is a test signal if the readings add nothing to what
    the earlier actions tell of it. That is Granger's test for feedback, here as a score test with White's variance,
    since a few steps bear all of a held signal's residuals.
    """
    rows = data.rows[data.ages[data.rows] >= N_LAGS][:MOST_ROWS]
    moves = data.values(data.slot(place, -1), data.rows)
    if data.has_many_episodes or len(rows) < 4 * N_LAGS or not moves.any():
        return False
    lags = range(1, N_LAGS + 1)
    earlier = [Regressor(data.slot(at, lag)) for at in range(data.n_seen, data.width) for lag in lags]
    readings = [Regressor(data.slot(at, lag)) for at in range(1, data.n_seen) for lag in (0, 1)]
    both = _residuals(data.read([Regressor(data.slot(place)), *readings], rows), data.read(earlier, rows))
    action, seen = np.split(both, [1], axis=1)
    unexplained = _residuals(action, seen).var()
    if np.mean(moves == 0) <= HELD:  # Only rounding is left of a sum of sines, and that need not be white.
        return action.std() < SMOOTH and unexplained > 0.5
    scores = action * seen
    weights, _, rank, _ = np.linalg.lstsq(scores, np.ones(len(rows)), rcond=1e-6)
    return unexplained > 1 - NEGLIGIBLE or scipy.stats.chi2.sf(scores.sum(0) @ weights, rank) > ALPHA


def is_tied(data: Dataset, place: int) -> bool:
    """Whether a weighted sum of the step's earlier actions gives this one."""
    earlier, action = np.hsplit(data.now[data.rows[:MOST_ROWS], data.n_seen : place + 1], [-1])
    return earlier.size > 0 and np.ptp(action) > 0 and _residuals(action, earlier).std() < TIED


def long_dead_times(data: Dataset, rows: np.ndarray, depth: int) -> Iterator[tuple[int, int]]:
    """An action's place, and a lag beyond ``depth`` at which its moves show in what a reading does unexpectedly."""
    longest = min(LONGEST_DEAD_TIME, int(np.median(data.ages[rows])), len(data) // 5)
    rows = rows[~data.ended[rows]]
    if longest <= depth:
        return
    recent = [Regressor(data.slot(place, lag)) for place in range(data.width) for lag in (0, 1)]
    surprises = np.zeros_like(data.following)
    surprises[rows] = _residuals(data.following[rows], data.read(recent, rows))
    for place in range(data.n_seen, data.width):
        moves = np.zeros(len(data))
        moves[data.rows] = data.values(data.slot(place, -1), data.rows)
        for series in surprises.T:
            sums = np.abs(scipy.signal.correlate(series, moves, method="fft")[len(data) - 1 :][: longest + 1])
            lag = sums.argmax()
            by_chance = SURE * np.linalg.norm(series[lag:] * moves[: len(data) - lag])  # Two rare jumps may coincide.
            if sums[lag] > 1.5 * max(by_chance, sums[: depth + 1].max()):
                yield place, lag


def _residuals(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What a linear fit to ``x`` leaves of each column, in its standard deviations."""
    x, y = ((table - table.mean(0)) * scaling_of(table)[1] for table in (x, y))
    return y - x @ np.linalg.lstsq(x, y)[0]
