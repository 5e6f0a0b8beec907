"""What to run first on a new GPU or TPU. See `__main__`."""
