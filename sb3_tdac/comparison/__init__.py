"""Many-seed runs, their statistics and plots."""
