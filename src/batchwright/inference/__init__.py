"""Predict, evaluate and export."""
