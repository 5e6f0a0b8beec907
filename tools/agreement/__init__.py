"""jaxcl and Avalanche on the same weights and batches."""
