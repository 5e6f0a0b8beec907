"""From files to labelled arrays. Nothing here imports JAX."""
