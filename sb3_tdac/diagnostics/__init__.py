"""Exact and estimated objectives, gradients and errors. They are computed from their definitions."""
