"""To be deleted once ``tdc/`` imports from ``intervals.sample``."""

from sb3_tdac.evaluation.intervals.sample import ArrangedRows as ArrangedRows
