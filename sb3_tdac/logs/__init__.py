"""Logged transitions, and their loaders."""
