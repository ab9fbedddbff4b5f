"""Start a run's processes on this machine, and watch them.

The launcher pickles the run into a private folder, through which it also hears of progress, errors and the outcome.
When one rank fails it kills the rest; when the launcher dies, each rank ends itself.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch

from batchwright.errors import BatchwrightError
from batchwright.training import worker
from batchwright.training.run import Observer, Run, Stopped
from batchwright.training.signals import StopRequest, exit_for

_POLL_SECONDS = 0.05


def launch(run: Run, observer: Observer, stop: StopRequest, *, answers: bool = False) -> Stopped | None:
    """With `answers`, each step waits until the observer has heard of it."""
    with tempfile.TemporaryDirectory(prefix="batchwright-", ignore_cleanup_errors=True) as name, stop.listening():
        scratch = Path(name)
        _write_run(run, scratch / worker.RUN)
        (scratch / worker.EVENTS).touch()
        if answers:
            (scratch / worker.ANSWERS).touch()
        processes: list[subprocess.Popen[bytes]] = []
        try:
            processes.extend(_start(rank, run.settings.processes, scratch) for rank in range(run.settings.processes))
            _watch(processes, scratch, observer, stop)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
        stopped: Stopped | None = pickle.loads((scratch / worker.OUTCOME).read_bytes())
    return stopped and replace(stopped, signal=stop.signal or stopped.signal)


def _write_run(run: Run, path: Path) -> None:
    try:
        torch.save(replace(run, dataset=run.dataset.without_tables()), path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise BatchwrightError(
            f"The loaded model or tokenizer cannot be sent to other processes: {error}",
            "Pass its name or folder instead, or processes=1.",
        ) from error


def _start(rank: int, count: int, scratch: Path) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": max(1, torch.get_num_threads() // count), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    for loopback in {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}:
        defaults["GLOO_SOCKET_IFNAME"] = loopback  # ranks of one machine have no reason to listen on its network
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    environment = defaults | dict(os.environ) | own | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-m", worker.__name__, str(scratch), str(os.getpid())],
        env={name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
    )


def _watch(processes: list[subprocess.Popen[bytes]], scratch: Path, observer: Observer, stop: StopRequest) -> None:
    training = False
    answers = (scratch / worker.ANSWERS).exists()
    with (scratch / worker.EVENTS).open("rb") as events:
        while True:
            codes = [process.poll() for process in processes]
            heard = _relay(events, observer)
            training |= "began" in heard
            if any(codes):
                raise _failure(codes, scratch)
            if None not in codes:
                return
            if stop and not training and not stop.is_patient:  # there is nothing to save yet
                raise exit_for(stop.signal)
            if stop:
                (scratch / worker.STOP).touch()
            if answers and "stepped" in heard:  # after the stop, which a callback's error asks for
                with (scratch / worker.ANSWERS).open("ab") as file:
                    file.write(worker.END if heard["stepped"] else worker.GO_ON)
            time.sleep(_POLL_SECONDS / 10 if answers else _POLL_SECONDS)


def _relay(events: BinaryIO, observer: Observer) -> dict[str, object]:
    """Pass on the events that are written in full. Gives the observer's last answer to each kind."""
    answers = {}
    while (line := events.readline()).endswith(b"\n"):
        name, arguments = json.loads(line)
        answers[name] = getattr(observer, name)(*arguments)
    events.seek(-len(line), os.SEEK_CUR)
    return answers


def _failure(codes: list[int | None], scratch: Path) -> Exception:
    """The first cause. A rank that dies takes the others' connections with it, and they fail too."""
    rank, code = max(enumerate(codes), key=lambda item: (item[1] not in (None, 0, worker.FAILED), bool(item[1])))
    reports = sorted(scratch.glob(f"{worker.FAILURE}*"))
    if reports and code in (worker.FAILED, -signal.SIGABRT):
        error: Exception = pickle.loads(reports[0].read_bytes())
        return error
    assert code is not None
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
    return BatchwrightError(
        f"Process {rank} {how}, so the others were stopped.",
        "If the system ran out of memory, lower --micro-batch-tokens or --processes. --resume goes on from the newest "
        "checkpoint.",
    )
