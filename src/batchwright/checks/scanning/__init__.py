"""Rows to batches to views to sheets to a ledger: every row is read once, and only numbers are kept."""
