"""Run a script or notebook under guards, up to where training would begin."""
