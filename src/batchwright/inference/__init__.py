"""Predict, evaluate and chat."""
