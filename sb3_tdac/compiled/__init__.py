"""Numba kernels, and the flat arrays that they work on."""
