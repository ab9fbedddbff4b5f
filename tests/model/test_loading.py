import shutil

import pytest
import torch
import transformers

from batchwright import BatchwrightError
from batchwright.model.lora import add_lora
from batchwright.model.size import measure
from batchwright.model.source import ModelSource
from batchwright.objectives import OBJECTIVES
from support import tiny


def load(model, objective, tokenizer=None, **options):
    return ModelSource.open(model, tokenizer).load(OBJECTIVES[objective], **options)


@pytest.fixture
def classifier(tiny_folder, tmp_path):
    model = load(tiny_folder("bert"), "classify", labels=["no", "yes"]).model
    model.save_pretrained(tmp_path)
    tiny.tokenizer("bert").save_pretrained(tmp_path)
    return tmp_path, model.classifier.weight


def test_a_bf16_checkpoint_loads_as_fp32(tmp_path):
    tiny.model("llama").bfloat16().save_pretrained(tmp_path)
    assert {p.dtype for p in load(tmp_path, "causal", tiny.tokenizer("llama")).model.parameters()} == {torch.float32}


def test_a_head_with_the_same_labels_is_kept(classifier):
    loaded = load(classifier[0], "classify", labels=["no", "yes"])
    assert torch.equal(loaded.model.classifier.weight, classifier[1])
    assert loaded.new_parameters == []


@pytest.mark.parametrize("labels", [["cat", "dog"], ["a", "b", "c"]])
def test_a_head_with_other_labels_starts_again(classifier, labels):
    loaded = load(classifier[0], "classify", labels=labels)
    assert not torch.equal(loaded.model.classifier.weight[:2], classifier[1])
    assert [tuple(p.shape) for p in loaded.new_parameters] == [(len(labels), 32), (len(labels),)]
    assert loaded.model.config.id2label == dict(enumerate(labels))


def test_weights_missing_from_the_body_are_an_error(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("llama"), tmp_path, dirs_exist_ok=True)
    transformers.AutoConfig.from_pretrained(tmp_path, num_hidden_layers=3).save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match=r"missing or misshapen, such as model\.layers\.2"):
        load(tmp_path, "causal")


def test_a_loaded_model_without_the_head_is_refused():
    with pytest.raises(BatchwrightError, match="AutoModelForSequenceClassification"):
        load(tiny.model("llama"), "classify", tiny.tokenizer("llama"), labels=["a", "b"])


def test_an_adapter_opens_with_its_trained_head(tiny_folder, tmp_path):
    adapted = add_lora(load(tiny_folder("bert"), "classify", labels=["a", "b", "c"]), OBJECTIVES["classify"], rank=2)
    assert adapted.new_parameters and all(p.requires_grad for p in adapted.new_parameters)
    adapted.model.save_pretrained(tmp_path)
    opened = load(tmp_path, "classify", tiny.tokenizer("bert"), labels=["a", "b", "c"]).model
    ids = torch.tensor([[2, 9, 3]])
    assert torch.equal(opened.eval()(ids).logits, adapted.model.eval()(ids).logits)


@pytest.mark.parametrize(("kind", "objective"), [("llama", "causal"), ("t5", "seq2seq"), ("bert", "masked")])
def test_sizes_from_the_config_match_the_loaded_model(tiny_folder, kind, objective):
    size, loaded = (
        measure(ModelSource.open(tiny_folder(kind)), OBJECTIVES[objective]),
        load(tiny_folder(kind), objective),
    )
    assert size.parameters == loaded.model.num_parameters()
    assert 4 * size.lora_parameters_per_rank == add_lora(loaded, OBJECTIVES[objective], 4).model.num_parameters(
        only_trainable=True
    )
