"""A device's back end, with its compiled blocks and replayed graphs."""
