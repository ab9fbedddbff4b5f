"""From a finding to its cure: edits in the script's own names, a patch that was run, and a `train` command."""
