"""What the machine offers, and what is left of its memory."""
