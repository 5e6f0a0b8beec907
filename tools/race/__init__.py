"""jaxcl, Avalanche and a hand-written PyTorch loop on the same work. See `__main__`."""
