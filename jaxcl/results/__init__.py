"""Reading a work directory: traces, and the metrics that follow from them."""
