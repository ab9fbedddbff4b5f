"""A model's source, its loading, attention, the loss and the probe."""
