import pytest
import transformers

from batchwright import BatchwrightError
from batchwright.model_info import describe_model, family_of, position_limit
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
    assert describe_model(tiny_folder("t5")).default_limit == 1024


def test_what_is_not_a_text_model_with_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(BatchwrightError, match="Cannot load the model"):
        describe_model(tmp_path)
    with pytest.raises(BatchwrightError, match="tokenizer="):
        describe_model(tiny.model("llama"))
    with pytest.raises(BatchwrightError, match="not a text model"):
        family_of(transformers.ViTConfig())
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match="tokenizer"):
        describe_model(tmp_path)
