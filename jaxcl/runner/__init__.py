"""One command from start to finish: its runs, the host loop, checkpoints and progress."""
