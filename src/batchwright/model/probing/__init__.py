"""Find out by trial how a model may be run, and how much memory that takes."""
