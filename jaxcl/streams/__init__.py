"""Divide a data set into tasks, and tasks into batches of example indices."""
