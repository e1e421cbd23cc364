"""Until task.py has switched."""

from sb3_tdac.comparison.fingerprint import environment_digests  # noqa: F401
