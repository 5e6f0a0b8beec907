"""Read data sets into labelled arrays. Nothing here imports JAX."""
