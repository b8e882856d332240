"""A run's life: starting, resuming, requeueing, warm starts, evaluation and comparison."""
