"""Find the faults of someone else's training set-up.

    script/     runs a script under guards, up to where training would begin
    watching/   takes hold of a Trainer, a plain loop or a data loader, and records events
    scanning/   turns every row into a few facts
    rules/      reads the events and the facts, runs experiments on the model, and alone makes findings

The package is not named `check`, which would hide the function `batchwright.check`.
"""
