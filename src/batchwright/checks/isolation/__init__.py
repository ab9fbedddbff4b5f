"""Check a script in a process of its own, over a disk that forgets, and verify afterwards that no file changed.

Nothing here imports torch: the process is forked before that.
"""
