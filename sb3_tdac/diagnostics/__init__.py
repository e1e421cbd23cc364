"""Exact and estimated objectives, gradients and errors. Nothing here uses update code."""
