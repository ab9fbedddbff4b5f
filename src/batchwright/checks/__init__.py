"""Find the faults of someone else's training set-up.

    isolation/  starts a process for the script over a disk that forgets, and verifies the files afterwards
    script/     runs a script under guards
    watching/   takes hold of a Trainer, a plain loop or a data loader, and records events
    scanning/   turns every row into a few facts
    rehearsal/  takes real optimizer steps, and records what they do
    rules/      reads the events and the facts, runs experiments on the model, and alone makes findings
    fixes/      says a fix in the script's own names, runs it as a patch, and traces the `train` command

The package is not named `check`, which would hide the function `batchwright.check`.
"""
