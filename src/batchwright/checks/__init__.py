"""Capture a user's training script and apply rules to it."""
