"""Models outside an experiment: exported ones, and one that learns while it serves."""
