"""Errors, spaces, networks, action distributions, normalisation, step rules, randomness and files."""
