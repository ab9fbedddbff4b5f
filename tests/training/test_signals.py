"""A run whose terminal or pipe goes away saves its work."""

import os
import signal
from contextlib import redirect_stderr

import pytest

import batchwright
from batchwright.training.step_runner import StepRunner

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and pipes")


def during_step_2(monkeypatch, act):
    train = StepRunner.train
    monkeypatch.setattr(
        StepRunner, "train", lambda passes, step, steps: (step == 2 and act(), train(passes, step, steps))[1]
    )


@pytest.fixture
def train(model, data, out):
    return lambda: batchwright.train(model("llama"), data("llama"), output_dir=out, max_steps=4, metric_rows=0)


@pytest.fixture
def hang_up(monkeypatch):
    """Sets what SIGHUP does outside a run, and sends it during one."""
    before = signal.getsignal(signal.SIGHUP)
    during_step_2(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_hang_up_saves_a_checkpoint(train, out, hang_up):
    hang_up(lambda *_: pytest.fail("the run did not listen"))
    with pytest.raises(SystemExit, match="129"):
        train()
    assert (out / "checkpoints" / "step-000002").is_dir()


def test_under_nohup_a_hang_up_changes_nothing(train, hang_up):
    hang_up(signal.SIG_IGN)
    assert train().metrics["steps"] == 4


@pytest.mark.parametrize("step", [1, 2])
def test_a_closed_pipe_saves_a_checkpoint(train, out, monkeypatch, step):
    reader, writer = os.pipe()
    os.close(reader) if step == 1 else during_step_2(monkeypatch, lambda: os.close(reader))
    with (
        os.fdopen(writer, "w", encoding="utf-8") as pipe,
        redirect_stderr(pipe),
        pytest.raises(SystemExit, match="141"),
    ):
        train()
    assert (out / "checkpoints" / f"step-00000{step}").is_dir()
