"""The benchmark of `evaluate_policies`."""
