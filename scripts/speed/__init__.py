"""The rows of ``scripts/speed/benchmark.py``. Each is a function from the options to the lines of a Markdown table."""
