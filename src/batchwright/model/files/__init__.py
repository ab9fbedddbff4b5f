"""All that is known of a model before its weights are read."""
