"""Whole jobs: each module joins the packages below it for one command."""
