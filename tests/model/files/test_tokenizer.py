"""The tokens are those of the model's own tokenizer.json."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers

import batchwright
from batchwright.model.files.source import ModelSource
from support import tiny

TEXT = "what is the 2the\n\n1. one"
ROWS = [{"prompt": f"{TEXT} {number} ", "completion": "good"} for number in range(4)]


@pytest.fixture
def published(tmp_path):
    """As SmolLM2's folder: a step in the file that the named class does not build."""
    tiny.model("llama").save_pretrained(tmp_path / "base")
    backend = tiny.tokenizer("llama").backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("h", "isolated"), backend.pre_tokenizer])
    backend.save(str(tmp_path / "base" / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (tmp_path / "base" / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "GPT2Tokenizer", **special})
    )
    assert automatic_ids(tmp_path / "base") != file_ids(tmp_path / "base"), "the fault would go untested"
    return tmp_path / "base"


def automatic_ids(folder, text=TEXT):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def file_ids(folder, text=TEXT):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def test_training_follows_the_file_and_saves_a_folder_whose_auto_tokenizer_does(published, out, capsys):
    wanted = file_ids(published)
    batchwright.train(published, ROWS, output_dir=out, max_steps=1)
    assert "the file is followed" in capsys.readouterr().err
    assert automatic_ids(out) == file_ids(out) == wanted


def test_another_loop_gets_the_tokens_of_the_tokenizer_that_it_saves(published, out):
    from_the_file = transformers.PreTrainedTokenizerFast.from_pretrained(published)
    for given, saved in ((None, transformers.AutoTokenizer.from_pretrained(published)), (from_the_file,) * 2):
        saved.save_pretrained(out)
        wanted = automatic_ids(out)
        assert batchwright.prepare(published, ROWS, tokenizer=given)[0]["input_ids"][: len(wanted)] == wanted


def test_a_run_that_began_with_the_other_tokens_resumes_with_them(published, out, monkeypatch):
    from support import training

    with monkeypatch.context() as patch:  # as the first release did
        open_source = ModelSource.open
        patch.setattr(
            ModelSource, "open", lambda *args, **more: open_source(*args, **more | {"follow_tokenizer_file": False})
        )
        training.train(published, ROWS, out, stop_after=1, max_steps=2)
    assert "follows_tokenizer_file" not in (out / "batchwright.running.json").read_text()
    training.train(published, ROWS, out, resume=True)
    assert ModelSource.open(out).tokenizer.encode(TEXT) == automatic_ids(out) == automatic_ids(published)


@pytest.mark.hub
def test_smollm2_splits_digits_as_published(tmp_path):
    text, source = "Total:\n\n1. one", ModelSource.open("HuggingFaceTB/SmolLM2-135M")
    source.tokenizer.save_pretrained(tmp_path)
    source.config.save_pretrained(tmp_path)
    assert source.tokenizer.encode(text)[:4] == automatic_ids(tmp_path, text)[:4] == [17647, 42, 1116, 33]
