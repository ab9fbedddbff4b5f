"""A run as a model for other programs, each kind run in its own runtime and compared with the run."""
