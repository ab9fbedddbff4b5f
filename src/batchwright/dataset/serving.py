"""A worker's own side of `workers`."""

import gc
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

DONE = b"done\n"


def answer(compute: Callable[[object], object], file: Path) -> None:
    file.write_bytes(pickle.dumps(compute(pickle.loads(file.read_bytes()))))


def _serve(setup: Path) -> None:
    """Ends when its input does, so it cannot outlive the process that started it."""
    with os.fdopen(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # what a library prints is no answer
        gc.disable()
        compute = pickle.loads(setup.read_bytes())()
        gc.freeze()
        answers.write(DONE)
        for line in sys.stdin:
            answer(compute, setup.with_name(line.strip()))
            answers.write(DONE)
            gc.collect(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
