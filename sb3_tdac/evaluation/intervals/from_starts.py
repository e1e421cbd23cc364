"""To be deleted once ``tdc/`` imports from ``intervals.assess``."""

from sb3_tdac.evaluation.intervals.assess import assess_from_starts as assess_from_starts
