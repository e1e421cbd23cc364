"""The benchmark of policies found from logs, and of fitted simulators."""
