"""Record the stability gap of any training loop. Nothing here imports JAX."""
