"""The simulators that the benchmarks share, and the scoreboard's list of tasks."""
