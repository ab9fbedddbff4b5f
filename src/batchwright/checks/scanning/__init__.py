"""Rows to batches to views to blocks to facts: every row is read once, and only numbers are kept."""
