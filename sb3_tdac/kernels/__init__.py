"""Numba primitives on plain arrays."""
