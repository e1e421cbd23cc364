"""What each of STAC's mechanisms buys."""
