"""Against a hub cache that the test fills, with the hub itself turned off."""

import shutil
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.model.files.hub_files import unless_absent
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


def test_an_adapter_and_an_unfinished_run_stay_on_their_commit_when_the_hub_moves_on(repository, data, tmp_path):
    rows = data("llama")
    options = {"lora": 2, "max_steps": 2, "eval_data": rows}
    result, _ = training.train(NAME, rows, tmp_path / "finished", **options)
    training.train(NAME, rows, tmp_path / "stopped", stop_after=1, **options)
    (repository / "refs" / "main").write_text(COMMITS["old"])
    loss = batchwright.evaluate(tmp_path / "finished", rows)["loss"]
    assert loss == pytest.approx(result.metrics["eval_loss"], rel=1e-6)
    with pytest.raises(BatchwrightError, match=f"add --revision {COMMITS['main']}"):
        training.train(NAME, rows, tmp_path / "stopped", resume=True, **options)
    training.train(NAME, rows, tmp_path / "stopped", resume=True, revision=COMMITS["main"], **options)
    assert training.same_weights(tmp_path / "stopped", tmp_path / "finished")


def test_offline_a_file_that_was_never_asked_for_is_not_taken_as_absent(repository):
    pairs = [{"query": f"what is {word}", "positive": word} for word in tiny.WORDS[:12]]
    with pytest.raises(BatchwrightError, match=r"only partly cached.*modules\.json"):
        batchwright.preview(NAME, pairs, task="embed")
    absent = repository / ".no_exist" / COMMITS["main"]
    absent.mkdir(parents=True)
    (absent / "modules.json").touch()
    batchwright.preview(NAME, pairs, task="embed")


def test_a_gated_model_is_named_with_its_address(data, monkeypatch):
    def gated(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(BatchwrightError, match=f"Ask for access at https://huggingface.co/{NAME}"):
        batchwright.preview(NAME, data("llama"))


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirrors_bare_404_means_that_a_file_is_absent_and_its_outage_does_not(status, repository, monkeypatch):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def answer(*_, **__):
        response = Mock(status_code=status)
        raise LocalEntryNotFoundError("not cached") from HfHubHTTPError("no", response=response)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", answer)
    with nullcontext() if status == 404 else pytest.raises(BatchwrightError, match="only partly cached"):
        assert unless_absent(NAME, "modules.json", None) is None
