"""The schema of a run's config, its limits, and what may change on resume."""
