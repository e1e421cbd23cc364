"""To be deleted once ``diagnostics/`` imports from ``policies.from_torch``."""

from sb3_tdac.policies.from_torch import as_distribution as as_law

__all__ = ["as_law"]
