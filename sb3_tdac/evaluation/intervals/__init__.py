"""Values of policies from logged rows, with intervals and warnings."""
