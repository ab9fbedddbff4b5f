"""Rows to examples, and the store that holds them."""
