"""Load, adapt, measure and save a model's weights."""
