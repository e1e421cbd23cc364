"""One command that judges any change to a learner or the search. docs/benchmarks.md is its manual."""
