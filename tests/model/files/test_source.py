import json
from pathlib import Path

import pytest
import transformers

from batchwright import BatchwrightError
from batchwright.model.anatomy import family_of, position_limit
from batchwright.model.files.source import ModelSource
from batchwright.run_files import RUNNING
from support import tiny


@pytest.mark.parametrize(
    ("model_type", "settings", "family", "limit"),
    [
        ("gpt2", {}, "causal", 1024),
        ("bloom", {}, "causal", None),
        ("bert", {}, "encoder", 512),
        ("bert", {"is_decoder": True}, "causal", 512),
        ("roberta", {"max_position_embeddings": 514}, "encoder", 512),
        ("bart", {}, "seq2seq", 1024),
        ("t5", {}, "seq2seq", None),
    ],
)
def test_the_config_decides_family_and_length(model_type, settings, family, limit):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    assert (family_of(config), position_limit(config)) == (family, limit)


def test_t5_sources_default_to_1024_tokens(tiny_folder):
    assert ModelSource.open(tiny_folder("t5")).default_limit == 1024


def test_what_is_not_a_text_model_with_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(BatchwrightError, match="Cannot load the model"):
        ModelSource.open(tmp_path)
    with pytest.raises(BatchwrightError, match="tokenizer="):
        ModelSource.open(tiny.model("llama"))
    with pytest.raises(BatchwrightError, match="not a text model"):
        family_of(transformers.ViTConfig())
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match="tokenizer"):
        ModelSource.open(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "t5", "bert"])
def test_a_folder_without_tokenizer_files_says_so(kind, tmp_path):
    tiny.model(kind).config.save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match="holds no tokenizer"):
        ModelSource.open(tmp_path)


def test_an_adapter_whose_base_has_moved_names_it(tmp_path):
    config = {"base_model_name_or_path": str(tmp_path / "gone")}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(BatchwrightError, match="gone does not exist") as refusal:
        ModelSource.open(tmp_path)
    assert "base_model_name_or_path" in refusal.value.cure


def test_a_checkpoint_or_an_unfinished_run_is_told_from_a_model(tmp_path):
    with pytest.raises(BatchwrightError, match="is a checkpoint"):
        ModelSource.open(Path(__file__).parents[2] / "stored/format-1/finished/checkpoints/step-000002")
    (tmp_path / RUNNING).touch()
    with pytest.raises(BatchwrightError, match="has not finished"):
        ModelSource.open(tmp_path)
