"""Run a script or notebook under guards, as far as its first optimizer steps."""
