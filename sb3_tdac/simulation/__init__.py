"""Scoring policies on a simulator, all on the same random futures."""
