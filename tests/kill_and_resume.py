"""Kill a run at random moments, resume it each time, and compare the result with an unbroken run's, bit for bit.

    python tests/kill_and_resume.py [--kills 20] [--seed 0] [--processes 2 --engine fsdp]

Dropout is on. Every other kill waits for the next write of a checkpoint or of the model, and lands in it.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from support import training
from support.cluster import Cluster

STEPS = 12


def is_writing(folder):
    return (folder / "checkpoints" / ".partial").exists() or (folder / ".batchwright.staging").exists()


def kill_during(cluster, folder, delay, *, in_a_write):
    """Gives what the kill interrupted."""
    time.sleep(delay)
    while in_a_write and not is_writing(folder) and not cluster.has_answered:
        time.sleep(0.0005)
    cluster.close()
    log = folder / "metrics.jsonl"
    steps = log.read_bytes().count(b"\n") if log.exists() else 0
    return f"after step {steps}" + (", in a write" if is_writing(folder) else "")


def kill_and_resume(root, *, kills, seed, processes=None, engine="ddp"):
    """Yields, for each kill, what it interrupted and whether the resumed run matches."""
    rng = random.Random(seed)
    model = training.save_model(root / "model", "t5", dropout_rate=0.1)
    data = training.write_rows(root / "rows.jsonl", training.rows("t5", 30))
    options = {"max_steps": STEPS, "batch_size": 7, "save_every": 2, "eval_every": 5, "eval_fraction": 0.1}
    options |= training.ENGINES[engine] if processes else {}

    cluster = Cluster(processes, root)
    try:
        cluster.call(training.train, model, data, root / "warm-up", **options)
        began = time.monotonic()
        cluster.call(training.train, model, data, root / "unbroken", **options)
        duration = time.monotonic() - began
        expected = training.steps(root / "unbroken", "step", "loss", "eval_loss")
        for number in range(kills):
            folder = root / f"killed-{number}"
            cluster.start(training.train, model, data, folder, **options)
            moment = kill_during(cluster, folder, rng.uniform(0, duration), in_a_write=number % 2 == 1)
            cluster = Cluster(processes, root)
            cluster.call(training.train, model, data, folder, resume=True, **options)
            same_log = training.steps(folder, "step", "loss", "eval_loss") == expected
            yield moment, same_log and training.same_weights(folder, root / "unbroken")
    finally:
        cluster.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--engine", choices=training.ENGINES, default="ddp")
    failures = 0
    with tempfile.TemporaryDirectory() as root:
        os.environ["BATCHWRIGHT_CACHE"] = root
        for moment, matches in kill_and_resume(Path(root), **vars(parser.parse_args())):
            print(f"killed {moment}: {'identical' if matches else 'DIFFERENT'}", flush=True)
            failures += not matches
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
