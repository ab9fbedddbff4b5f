"""Find the faults of someone else's training set-up.

    script/     runs a script under guards, up to where training would begin
    subjects/   takes hold of a Trainer, a plain loop or a data loader
    scanning/   turns every row into a few numbers, in a ledger
    rules/      reads the ledgers, runs experiments on the model, and gives findings

A rule is an entry in catalogue.toml and a function in one of the families that rules/__init__.py lists.
"""
