"""What a run prints and writes for people: its plan, its results, its page and its model card."""
