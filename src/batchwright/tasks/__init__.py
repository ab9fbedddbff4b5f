"""Rows to examples: one module per task."""
