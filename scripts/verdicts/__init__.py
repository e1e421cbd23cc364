"""Whether the verdicts of `simulate_policies` can be trusted on awkward simulators."""
