"""Ranks that stay up for many runs, as torchrun would start them. Importing torch is paid for once, before the fork."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
import uuid
from contextlib import suppress

_PRELOADED = [
    "batchwright.training.stages",
    "batchwright.training.engines.fsdp",
    "batchwright.training.engines.zero",
    "pandas",
    "peft",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "t5", "bert")),
]
_TIMEOUT = 180


class Cluster:
    def __init__(self, count, folder):
        """With `count` None, one plain process that is no rank."""
        context, meeting_place = _process_context(), folder / f"meeting-{uuid.uuid4()}"
        environment = dict(os.environ, ACCELERATE_USE_CPU="1")
        self._pipes, self._processes = [], []
        for rank in range(count or 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, environment, rank, count, meeting_place))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def is_up(self):
        return all(process.is_alive() for process in self._processes)

    @property
    def has_answered(self):
        return any(pipe.poll() for pipe in self._pipes)

    def start(self, function, *args, **kwargs):
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))

    def call(self, function, *args, **kwargs):
        """What the function gives on each rank. Any failure but a user's mistake ends the cluster."""
        self.start(function, *args, **kwargs)
        results = []
        while len(results) < len(self._pipes):
            ready = multiprocessing.connection.wait(self._pipes, _TIMEOUT)
            outcome, value = ready[0].recv() if ready else ("crashed", "The ranks hang.")
            if outcome == "crashed":
                self.close()
                raise RuntimeError(value)
            results.append((self._pipes.index(ready[0]), outcome, value))
        if mistakes := [value for _, outcome, value in results if outcome == "refused"]:
            assert len(mistakes) == len(results), "every rank must hear of a mistake"
            raise mistakes[0]
        return [value for _, _, value in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _process_context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _become_rank(rank, count, meeting_place):
    import deepspeed
    import torch.distributed

    # DeepSpeed refuses fp16 on a CPU without instructions for it. torch emulates them, which is enough for a test.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", meeting_place.as_uri(), world_size=count, rank=rank)


def _serve(pipe, environment, rank, count, meeting_place):
    from batchwright import BatchwrightError

    os.environ.update(environment)
    if count:
        _become_rank(rank, count, meeting_place)
    with suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send(("done", function(*args, **kwargs)))
            except BatchwrightError as error:
                pipe.send(("refused", error))
            except BaseException:
                pipe.send(("crashed", traceback.format_exc()))
