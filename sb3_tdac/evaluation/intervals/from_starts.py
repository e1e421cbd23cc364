"""What a log says of one policy's discounted value, from starts that the user chooses."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from sklearn.decomposition import PCA

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.spaces import Batch, concatenate, take
from sb3_tdac.evaluation.intervals.assess import Assessment, Assessor
from sb3_tdac.evaluation.intervals.rows import ArrangedRows
from sb3_tdac.evaluation.intervals.sample import Names, Problem
from sb3_tdac.logs.columns import MOST_COLUMNS
from sb3_tdac.policies.policy import BoundPolicy

FEW_COLUMNS = 12  # Beyond them, a network's values say something that the features would not find.
N_COMPONENTS = 16  # that stand for an observation with too many columns


def assess_from_starts(
    rows: ArrangedRows, target: BoundPolicy, gamma: float, starts: Batch, guess: Callable[[Batch], np.ndarray]
) -> Assessment:
    """:param guess: A network's values of some observations, which become a column of wide states."""
    sample, observations = rows.sample(), concatenate([rows.observations, starts])
    points = np.vstack([sample.points, Encoder(rows.observation_space)(starts)])
    if points.shape[1] > MOST_COLUMNS:
        points = PCA(min(N_COMPONENTS, len(points)), svd_solver="randomized", random_state=0).fit_transform(points)
    if points.shape[1] > FEW_COLUMNS:
        points = np.column_stack([points, guess(observations)])
    sample = sample._replace(points=points, starts=np.arange(len(sample.points), len(points)))
    problem = Problem(sample, rows.action_space, gamma, 0, Names(), isinstance(rows.action_space, spaces.Discrete))
    return Assessor(problem)(lambda some: target(take(observations, some)))
