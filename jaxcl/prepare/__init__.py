"""A config joined with its data: the runs of a sweep, checked before any training."""
