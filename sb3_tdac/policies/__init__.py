"""
Policies that do not learn, in every form that a user has them, and the two ways to ask one.

A ``Player`` acts step by step in an environment. A ``BoundPolicy`` gives the distribution of the actions at any batch
of observations, which a log and importance ratios need; a policy with a memory has none.
"""
