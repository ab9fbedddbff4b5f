"""Files to rows, and which columns mean what."""
