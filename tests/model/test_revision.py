"""Against a hub cache that the test fills, with the hub itself turned off."""

import shutil

import pytest

import batchwright
from batchwright.errors import BatchwrightError
from support import tiny, training

NAME, COMMITS = "someone/tiny", {"main": "a" * 40, "old": "b" * 40}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "hub" / "models--someone--tiny"
    (root / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate(COMMITS.items()):
        (root / "refs" / branch).write_text(commit)
        tiny.model("llama", seed).save_pretrained(root / "snapshots" / commit)
        tiny.tokenizer("llama").save_pretrained(root / "snapshots" / commit)
    return root


def test_a_revision_is_trained_and_its_adapter_stays_on_that_commit(repository, data, out):
    rows, short = data("llama"), {"max_target_length": 40}
    old, main = (
        batchwright.evaluate(repository / "snapshots" / COMMITS[b], rows, **short)["loss"] for b in ("old", "main")
    )
    assert batchwright.evaluate(NAME, rows, revision="old", **short)["loss"] == old != main
    result, _ = training.train(NAME, rows, out, revision="old", lora=2, max_steps=1, eval_data=rows, **short)
    assert result.metrics["eval_loss_before"] == pytest.approx(old, rel=1e-6)
    (repository / "refs" / "old").write_text(COMMITS["main"])
    assert batchwright.evaluate(out, rows)["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-6)
    with pytest.raises(BatchwrightError, match=f"--revision names was {COMMITS['old']}"):
        training.train(NAME, rows, out, revision="old", resume=True, eval_data=rows, **short)


def test_a_revision_that_is_absent_or_of_a_folder_is_refused(repository, model, data):
    with pytest.raises(BatchwrightError, match="did not supply the revision 'v9'"):
        batchwright.preview(NAME, data("llama"), revision="v9")
    with pytest.raises(BatchwrightError, match="versions of a hub model"):
        batchwright.preview(model("llama"), data("llama"), revision="main")


@pytest.mark.parametrize("name", ["adapter_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_of_a_model_is_named(name, model, data, tmp_path):
    folder = shutil.copytree(model("llama", lora=True), tmp_path / "adapter")
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(BatchwrightError, match=f"{name} is damaged"):
        batchwright.preview(folder, data("llama"))
