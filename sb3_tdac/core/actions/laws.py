"""To be deleted once ``tdc/`` imports from ``policies.distributions``."""

from sb3_tdac.policies.distributions import Distribution as Law
from sb3_tdac.policies.distributions import Point

__all__ = ["Law", "Point"]
