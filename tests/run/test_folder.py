"""Nothing in the output folder is lost unasked."""

import shutil
from pathlib import Path

import pytest

import batchwright
from batchwright import BatchwrightError
from batchwright.run.folder import RunFolder
from batchwright.training.step_runner import StepRunner
from batchwright.writing import sealed_script
from support import training

SHORT = {"max_steps": 2, "eval_fraction": 0}


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "README.md", "checkpoints/step-000004/x"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_with_a_model_in_it_is_refused(model, data, out, name, resume):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    with pytest.raises(BatchwrightError, match=rf"(?s)already holds {name.split('/')[0]}.*--overwrite"):
        training.train(model("llama"), data("llama"), out, resume=resume, **SHORT)
    assert list(contents(out).values()) == [b"mine"]


def test_overwrite_replaces_all_of_the_old_run_and_nothing_else(model, data, out):
    training.train(model("llama"), data("llama"), out, max_steps=4, save_every=2, eval_fraction=0)
    mine = [out / "notes.txt", out / "rows.json", out / "checkpoints" / "mine.pt", out / "extra.safetensors.txt"]
    for path in mine:
        path.write_text("mine")
    training.train(model("llama"), data("llama"), out, overwrite=True, lora=2, **SHORT)

    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert [path.name for path in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not (out / "config.json").exists() and not list(out.glob("checkpoints/step-*"))
    assert training.steps(out, "step") == [(1,), (2,)]


def test_overwrite_touches_nothing_until_a_step_has_worked(model, data, out, monkeypatch):
    training.train(model("llama"), data("llama"), out, save_every=1, **SHORT)
    before = contents(out)
    with pytest.raises(BatchwrightError):
        training.train(model("llama"), [{"prompt": "a", "completion": ""}], out, overwrite=True, **SHORT)
    monkeypatch.setattr(StepRunner, "train", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training.train(model("llama"), data("llama"), out, overwrite=True, **SHORT)
    assert contents(out) == before


def test_the_old_model_stays_usable_while_the_new_run_is_unfinished(model, data, out, tmp_path):
    training.train(model("llama"), data("llama"), out, **SHORT)
    shutil.copytree(out, tmp_path / "old")
    training.train(model("llama"), data("llama"), out, overwrite=True, max_steps=3, eval_fraction=0, stop_after=1)
    assert (
        training.same_weights(out, tmp_path / "old")
        and RunFolder(Path(out)).record() == RunFolder(Path(tmp_path / "old")).record()
    )

    result, _ = training.train(model("llama"), data("llama"), out, resume=True, eval_fraction=0)
    assert result.metrics["steps"] == 3 and not training.same_weights(out, tmp_path / "old")


def test_a_model_can_be_trained_in_its_own_folder_but_an_adapter_cannot(model, data, out):
    shutil.copytree(model("llama"), out)
    with pytest.raises(BatchwrightError, match="replace its own base model"):
        training.train(str(out), data("llama"), out, overwrite=True, lora=2, **SHORT)
    training.train(str(out), data("llama"), out, overwrite=True, batch_size=9, **training.ONE_STEP)
    expected = training.plain_update(model("llama"), data("llama"), "llama", batch_size=9)
    assert training.update_error(model("llama"), out, "llama", expected) < 1e-5


def test_two_runs_cannot_share_a_folder(model, data, out):
    with RunFolder(out).locked(), pytest.raises(BatchwrightError, match="Another run is writing"):
        training.train(model("llama"), data("llama"), out, overwrite=True, **SHORT)


def test_a_refused_run_leaves_no_folder_behind(model, tmp_path):
    with pytest.raises(BatchwrightError):
        training.train(model("llama"), tmp_path / "absent.jsonl", tmp_path / "a" / "b")
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_the_folders_place_is_refused(model, data, out):
    out.write_text("mine")
    with pytest.raises(BatchwrightError, match="Cannot write to"):
        training.train(model("llama"), data("llama"), out, overwrite=True)
    assert out.read_text() == "mine"


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_failed_before_any_checkpoint_is_not_in_the_way(model, data, out, resume):
    with pytest.raises(BatchwrightError, match="The step's rows"):
        training.train(
            model("llama"), data("llama"), out, **training.ONE_STEP | {"learning_rate": 1e30, "max_steps": 9}
        )
    assert training.steps(out)
    training.train(model("llama"), data("llama"), out, resume=resume, **SHORT)
    assert training.steps(out, "step") == [(1,), (2,)]


def test_overwrite_sets_aside_a_readme_that_no_run_wrote(model, data, out):
    out.mkdir()
    (out / "README.md").write_text("mine")
    for _ in range(2):
        training.train(model("llama"), data("llama"), out, overwrite=True, **SHORT)
    assert [path.read_text() for path in out.glob("README.old-*")] == ["mine"]


def test_hidden_folders_of_the_users_stay(model, data, out):
    for name in (".exported_model", ".export_backups"):
        (out / name).mkdir(parents=True)
        (out / name / "weights").write_text("mine")
    before = contents(out)
    training.train(model("llama"), data("llama"), out, **SHORT)
    assert before.items() <= contents(out).items()


def test_an_export_takes_the_checkpoints_of_the_run_that_it_replaces(model, data, out):
    training.train(model("llama"), data("llama"), out, save_every=1, **SHORT)
    (out / "model.gguf").write_text("mine")
    batchwright.export(model("llama", lora=True), out, overwrite=True)
    assert not (out / "checkpoints").exists() and (out / "model.gguf").read_text() == "mine"


def test_an_export_takes_the_place_of_one_in_another_format(model, out):
    out.mkdir()
    RunFolder(out).write_page("README.md", "An export's card.\n")
    (out / "model.gguf").write_text("old")
    (out / "Modelfile").write_text(sealed_script("old\n"))
    (out / "predict.py").write_text("old, and edited\n" + sealed_script("old\n"))
    batchwright.export(model("llama", lora=True), out, overwrite=True)
    assert [name for name, content in contents(out).items() if content.startswith(b"old")] == [Path("predict.py")]
