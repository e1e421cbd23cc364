"""Measurements of `simulate_policies` and of a peer of the search. The search itself is on the scoreboard."""
