"""The quickstart, figures, benchmarks and tools. Run one from the root: ``python -m scripts.figures.garnet``."""
