"""Benchmarks of the TDC family."""
