"""What jaxcl costs in time and memory. See `__main__`."""
