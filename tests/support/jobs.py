"""Work for worker processes that start at once, since it imports nothing."""

import os


def builder(owner, trouble=None):
    """Each job is a number. Its result also tells which process computed it."""

    def compute(job):
        if os.getpid() != owner:
            print("what a library prints")
            if job == 9 and trouble == "dies":
                os._exit(3)
        if job in (3, 5) and trouble == "raises":
            raise ValueError(f"job {job} is bad")
        return job, os.getpid()

    if os.getpid() != owner and trouble == "cannot start":
        raise ImportError("no such module")
    return compute
