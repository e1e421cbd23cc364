"""Deciding from a log: the values of candidate policies, their gains, and a verdict on each."""
