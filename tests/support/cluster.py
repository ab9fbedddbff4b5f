"""Ranks that stay up for many runs, as torchrun would start them. Importing torch is paid for once, before the fork."""

import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

_PRELOADED = [
    "batchwright.api.train_run",
    "batchwright.training.engines.fsdp",
    "batchwright.training.engines.zero",
    "peft",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "t5", "bert")),
]
_TIMEOUT = 120


def process_context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def become_rank(rank, count, meeting_place, environment):
    from batchwright.training import ranks

    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks.dist.init_process_group("gloo", Path(meeting_place).as_uri(), world_size=count, rank=rank)


class Cluster:
    def __init__(self, count, folder):
        context, self.count = process_context(), count
        environment = dict(os.environ, CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="1")
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, count, folder / "meeting", environment))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def is_up(self):
        return all(process.is_alive() for process in self._processes)

    def call(self, function, *args, **kwargs):
        """What the function gives on each rank. Any failure but a user's mistake ends the cluster."""
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        results = []
        while len(results) < self.count:
            ready = multiprocessing.connection.wait(self._pipes, _TIMEOUT)
            outcome, value = ready[0].recv() if ready else ("crashed", "The ranks hang.")
            if outcome == "crashed":
                self.close()
                raise RuntimeError(value)
            results.append((self._pipes.index(ready[0]), outcome, value))
        if mistakes := [value for _, outcome, value in results if outcome == "refused"]:
            assert len(mistakes) == self.count, "every rank must hear of a mistake"
            raise mistakes[0]
        return [value for _, _, value in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, *place):
    from batchwright import BatchwrightError

    become_rank(*place)
    with suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send(("done", function(*args, **kwargs)))
            except BatchwrightError as error:
                pipe.send(("refused", error))
            except BaseException:
                pipe.send(("crashed", traceback.format_exc()))
