"""Faster CPU kernels with the same results as the stock ones, up to rounding."""
