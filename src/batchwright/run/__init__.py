"""What a run keeps on disk and uploads."""
