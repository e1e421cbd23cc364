"""What a log says of one policy's discounted value, from starts that the user chooses."""

from collections.abc import Callable

import numpy as np
import scipy

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.spaces import Batch, take
from sb3_tdac.fixed.policy import BoundPolicy
from sb3_tdac.intervals.actions import Laws, action_coder, read_target
from sb3_tdac.intervals.assess import Assessment, assess
from sb3_tdac.intervals.fixed_point import Problem
from sb3_tdac.intervals.rows import ArrangedRows
from sb3_tdac.intervals.sample import Sample
from sb3_tdac.intervals.support import Names
from sb3_tdac.intervals.units import Units
from sb3_tdac.logs.columns import MOST_COLUMNS

FEW_COLUMNS = 12  # Beyond them, a network's values say something that the features would not find.
N_COMPONENTS = 16  # that stand for an observation with too many columns


def assess_from_starts(
    rows: ArrangedRows, target: BoundPolicy, gamma: float, starts: Batch, guess: Callable[[Batch], np.ndarray]
) -> Assessment:
    """:param guess: A network's values of some observations, which become a column of wide states."""
    generator, observations, n_rows = np.random.default_rng(0), rows.observations, len(rows)
    sample = rows.sample()._replace(starts=Encoder(rows.observation_space)(starts), start_rows=None)
    if sample.states.shape[1] > MOST_COLUMNS:
        sample = _compressed(sample, generator)
    if sample.states.shape[1] > FEW_COLUMNS:
        sample = _with_column(sample, *np.split(guess(observations), 2), guess(starts))
    laws = Laws(
        lambda some: target(take(observations, some)),
        lambda some: target(take(observations, some + n_rows)),
        lambda some: target(take(starts, some)),
    )
    actions = action_coder(rows.action_space, sample.actions, True, generator)
    problem = Problem(sample, actions, Units(sample.episodes, generator), gamma)
    return assess(problem, [read_target(actions, sample, laws, generator)], Names(), generator)[0]


def _compressed(sample: Sample, generator: np.random.Generator) -> Sample:
    """On roughly the first principal components, by one step of randomised subspace iteration."""
    centred = sample.states - sample.states.mean(axis=0)
    sketch = centred @ generator.normal(size=(centred.shape[1], N_COMPONENTS))
    axes = scipy.linalg.svd(centred.T @ sketch, full_matrices=False)[0]
    return sample._replace(**{name: getattr(sample, name) @ axes for name in ("states", "next_states", "starts")})


def _with_column(sample: Sample, *columns: np.ndarray) -> Sample:
    names = zip(("states", "next_states", "starts"), columns, strict=True)
    return sample._replace(**{name: np.column_stack([getattr(sample, name), column]) for name, column in names})
