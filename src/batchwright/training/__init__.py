"""One loop, its engines and its checkpoints."""
