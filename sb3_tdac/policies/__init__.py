"""Policies that do not learn: tables, functions and frozen models."""
