"""Ways to compute attention over a stream. A back end lists those that its device has."""
