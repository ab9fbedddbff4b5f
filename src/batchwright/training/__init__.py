"""One loop, its engines and its checkpoints: from prepared examples to a model folder."""
