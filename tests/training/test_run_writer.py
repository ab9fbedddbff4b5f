"""A full disk does not cost the training."""

import errno
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import transformers

from batchwright import BatchwrightError
from batchwright.run.checkpoints import Checkpoint
from batchwright.run.folder import RunFolder
from batchwright.training import run_writer
from support import training

RUN = {"max_steps": 3, "batch_size": 4, "eval_fraction": 0}


@pytest.fixture(scope="module")
def unbroken(model, data, tmp_path_factory):
    return training.train(model("llama"), data("llama"), tmp_path_factory.mktemp("unbroken"), **RUN)[0].output_dir


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def full(monkeypatch, tmp_path):
    """The folders under which no model can be saved."""
    folders = []
    save = transformers.PreTrainedModel.save_pretrained

    def save_unless_full(model, folder, **options):
        if any(Path(folder).is_relative_to(root) for root in folders):
            no_space()
        save(model, folder, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save_unless_full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return folders


def test_a_model_that_the_disk_refuses_is_saved_on_another(model, data, out, unbroken, full):
    full.append(out)
    with pytest.raises(BatchwrightError, match="No space left") as refusal:
        training.train(model("llama"), data("llama"), out, **RUN)
    spare = Path(re.search(r"is saved in (.*) instead", refusal.value.cure)[1])
    assert training.same_weights(spare, unbroken) and RunFolder(spare).record().metrics["steps"] == 3


def test_a_checkpoint_that_went_to_another_disk_resumes_as_its_cure_says(model, data, out, unbroken, full):
    full.append(out)
    with pytest.raises(BatchwrightError, match="No space left") as refusal:
        training.train(model("llama"), data("llama"), out, stop_after=2, **RUN)
    full.clear()
    shutil.move(*re.search(r"saved as (.*) instead.* move it into (.*), and", refusal.value.cure).groups())
    _, printed = training.train(model("llama"), data("llama"), out, resume=True, **RUN)
    assert "Going on after step 2" in printed and training.same_weights(out, unbroken)


def test_with_every_disk_full_the_run_waits_for_room(model, data, out, unbroken, full, monkeypatch):
    full.append(out.anchor)
    monkeypatch.setattr(run_writer.time, "sleep", lambda _: full.clear())
    _, printed = training.train(model("llama"), data("llama"), out, **RUN)
    assert "Free some space now" in printed and training.same_weights(out, unbroken)


def test_a_run_goes_on_without_a_checkpoint_that_it_can_do_without(model, data, out, unbroken, monkeypatch):
    save = run_writer.RunWriter.save_checkpoint
    monkeypatch.setattr(run_writer.RunWriter, "save_checkpoint", lambda self, **_: save(self, optional=True))
    monkeypatch.setattr("batchwright.run.checkpoints.save_file", no_space)
    _, printed = training.train(model("llama"), data("llama"), out, save_every=1, **RUN)
    assert "Training goes on" in printed and training.same_weights(out, unbroken)


def test_a_log_that_cannot_be_written_for_a_while_loses_no_step(model, data, out, unbroken, monkeypatch):
    monkeypatch.setattr(RunFolder, "append_step", no_space)
    training.train(model("llama"), data("llama"), out, **RUN)
    assert training.steps(out, "step", "loss") == training.steps(unbroken, "step", "loss")


@pytest.mark.slow
def test_sharded_ranks_stay_in_step_when_the_main_one_cannot_write(cluster, model, data, out):
    options = RUN | {"engine": "fsdp", "stop_after": 1}
    with pytest.raises(BatchwrightError, match="No space left") as refusal:
        cluster(2).call(training.train_while_the_disk_is_full, model("llama"), data("llama"), out, **options)
    assert Checkpoint.open(Path(re.search(r"saved as (.*) instead", refusal.value.cure)[1])).is_whole()
