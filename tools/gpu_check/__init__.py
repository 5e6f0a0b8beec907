"""Compiling jaxcl's step for a GPU on a machine that has none. See `__main__`."""
