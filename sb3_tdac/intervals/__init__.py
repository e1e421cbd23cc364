"""How far to trust a value that was learnt from data. It takes plain arrays, never a model."""
