"""Arguments to one library call."""
