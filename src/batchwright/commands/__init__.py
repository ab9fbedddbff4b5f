"""One module a command: its Python function and its flags, with no logic of its own.

Heavy imports wait for the call, so that `batchwright --help` is quick.
"""
