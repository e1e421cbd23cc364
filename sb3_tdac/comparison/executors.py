"""Until search/lanes.py has switched."""

from sb3_tdac.comparison.runner import LocalProcesses  # noqa: F401
