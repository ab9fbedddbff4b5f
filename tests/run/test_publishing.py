"""A command that is killed leaves the old model or the new one, and its leftovers go with the next command."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import batchwright
from batchwright.model.files.source import ModelSource
from batchwright.run.folder import RunFolder
from support.runs import rows, trained


class Killed(BaseException):
    pass


def killing_after(count, monkeypatch, folder):
    """From the `count`-th change to the folder on, nothing more happens to it, as after SIGKILL."""
    changes = iter(range(count))

    def guarded(original):
        def change(path, *args, **kwargs):
            if str(path).startswith(str(folder)) and next(changes, None) is None:
                raise Killed
            return original(path, *args, **kwargs)

        return change

    for owner, name in ((os, "replace"), (os, "rename"), (os, "link"), (os, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))


def model_in(folder):
    return {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors", "tokenizer.json")}


def test_an_export_that_is_killed_at_any_point_leaves_one_whole_model(tiny_folder, tmp_path, monkeypatch):
    first, second = trained("classify", tiny_folder), trained("tag", tiny_folder)
    models = [model_in(first), model_in(batchwright.export(second, tmp_path / "new").output_dir)]
    outcomes = []
    for count in range(99):
        folder = shutil.copytree(first, tmp_path / f"killed-{count}")
        with monkeypatch.context() as patch, suppress(Killed):
            killing_after(count, patch, folder)
            batchwright.export(second, folder, overwrite=True)
            break
        assert not (folder / "config.json").exists() or model_in(folder) in models  # as transformers would see it
        entries = set(folder.rglob("*"))
        source = ModelSource.open(folder)
        assert set(folder.rglob("*")) == entries
        outcomes.append(models.index(model_in(Path(source.name))))
        assert source.record.recipe.columns.task == ("classify", "tag")[outcomes[-1]]
        with RunFolder(folder).locked():
            assert model_in(folder) in models and (folder / "README.md").exists()
            assert [path.name for path in folder.glob(".*") if path.is_dir()] == []
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_the_partial_file_of_a_dead_process_goes_and_that_of_a_live_one_stays(tiny_folder, tmp_path):
    dead, live = (tmp_path / f".out.jsonl.{process}-ab12.partial" for process in (2**22 + 1, os.getpid()))
    dead.touch(), live.touch()
    batchwright.predict(trained("classify", tiny_folder), rows("classify"), output=tmp_path / "out.jsonl")
    assert (dead.exists(), live.exists()) == (False, True)
