"""Values of policies from logged rows, with intervals and warnings. It takes plain arrays, never a model."""
