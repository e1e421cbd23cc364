"""The base algorithm, the loops over an environment, and saving."""
