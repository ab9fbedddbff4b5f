"""Loading, attention, the loss and the probe."""
