"""Examples to steps and micro-batches."""
