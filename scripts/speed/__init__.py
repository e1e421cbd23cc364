"""The rows of ``benchmark_speed.py``. Each is a function from the options to the lines of a Markdown table."""
