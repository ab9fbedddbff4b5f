"""Take real optimizer steps, and record what any sound training keeps to. The weights are put back afterwards."""
