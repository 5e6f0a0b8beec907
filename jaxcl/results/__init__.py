"""Read a work directory's traces, and compute metrics from them."""
