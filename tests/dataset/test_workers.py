import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial

import psutil
import pytest

from batchwright.dataset import workers
from support import jobs
from support.encoding import hire_at_once


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def pool(trouble=None):
    build = partial(jobs.builder, os.getpid(), trouble)
    return workers.Workers(build(), build)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_results_come_in_order_and_nothing_is_left_behind(monkeypatch, scratch):
    hire_at_once(monkeypatch, 2)
    with pool() as working:
        numbers, processes = zip(*working.map(range(40)), strict=True)
    others = set(processes) - {os.getpid()}
    assert numbers == tuple(range(40)) and others and working.failure is None
    assert not any(map(is_running, others)) and not list(scratch.iterdir())


def test_only_a_few_jobs_are_read_ahead(monkeypatch):
    hire_at_once(monkeypatch, 1)
    read = []
    with pool() as working:
        ahead = [len(read) - number for number, _ in working.map(read.append(n) or n for n in range(300))]
    assert len(ahead) == 300 and max(ahead) <= 9


def test_short_work_hires_nobody(monkeypatch):
    monkeypatch.setattr(workers, "_room_for_workers", lambda: pytest.fail("workers were counted"))
    with pool() as working:
        assert list(working.map(range(5))) == [(number, os.getpid()) for number in range(5)]


@pytest.mark.parametrize(("cores", "gib", "count"), [(1, 64, 0), (8, 64, 7), (8, 3, 2), (8, 0, 0)])
def test_workers_keep_to_the_cores_and_the_memory_at_hand(monkeypatch, cores, gib, count):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr(workers, "host_memory", lambda: gib * 2**30)
    assert workers._room_for_workers() == count


@pytest.mark.parametrize(("trouble", "reason"), [("dies", "exit status 3"), ("cannot start", "no such module")])
def test_the_jobs_of_a_failed_worker_are_done_here_and_the_reason_is_kept(monkeypatch, trouble, reason):
    hire_at_once(monkeypatch, 1)
    with pool(trouble) as working:
        assert [number for number, _ in working.map([0, 9, *range(10, 30)])] == [0, *range(9, 30)]
    assert reason in working.failure


def test_a_job_that_cannot_be_pickled_is_done_here(monkeypatch):
    hire_at_once(monkeypatch, 1)
    given = [0, (number for number in ()), 2]
    with pool() as working:
        assert [job for job, _ in working.map(given)] == given
    assert "pickle" in working.failure


def test_the_error_of_the_earliest_job_is_raised_even_if_reading_fails_sooner(monkeypatch):
    def unreadable():
        yield from (0, 3, 5)
        raise OSError("the file ends")

    hire_at_once(monkeypatch, 1)
    with pytest.raises(ValueError, match="job 3"), pool("raises") as working:
        list(working.map(unreadable()))
    with pytest.raises(OSError, match="ends"), pool() as working:
        list(working.map(unreadable()))


def test_ctrl_c_ends_the_workers(monkeypatch, scratch, request):
    # A shell starts background jobs with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, earlier))
    hire_at_once(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt), pool() as working:
        for _, process in working.map(range(40)):
            if process != os.getpid():
                signal.raise_signal(signal.SIGINT)
    assert not is_running(process) and not list(scratch.iterdir())


def test_a_worker_ends_when_its_input_does(tmp_path):
    """As when the process that started it is killed."""
    (setup := tmp_path / "setup").write_bytes(workers.pickle.dumps(partial(jobs.builder, 0)))
    command = [sys.executable, "-m", workers.serving.__name__, str(setup)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=60, check=True)
    assert ended.stdout == workers.serving.DONE
