"""A simulator fitted to a log."""
