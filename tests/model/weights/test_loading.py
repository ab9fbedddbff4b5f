import shutil

import pytest
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.loading import load_model
from batchwright.model.weights.lora import LoraChoices, add_lora
from batchwright.model.weights.new_head import draw_on_the_host
from batchwright.model.weights.size import measure
from support import architectures, tiny, training
from support.heads import HEADS


def load(model, objective, tokenizer=None, **options):
    return load_model(ModelSource.open(model, tokenizer), HEADS[objective], **options)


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


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (["maybe", "no", "yes"], "2 of its 2 labels. New, from random values: 'maybe'."),
        (["yes", "never"], "1 of its 2 labels. New, from random values: 'never'. Dropped: 'no'."),
    ],
)
def test_a_head_keeps_the_rows_of_the_labels_that_it_knows(classifier, labels, said, tmp_path_factory):
    loaded = load(classifier[0], "classify", labels=labels)
    rows = dict(zip(labels, loaded.model.classifier.weight, strict=True))
    for name, old in zip(["no", "yes"], classifier[1], strict=True):
        assert [label for label, row in rows.items() if torch.equal(row, old)] == [name] * (name in labels)
    assert loaded.notices[0].endswith(said)
    loaded.model.save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    again = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert again.config.id2label == dict(enumerate(labels))
    assert loaded.model(torch.tensor([[2, 9, 3]]), labels=torch.tensor([len(labels) - 1])).loss.isfinite()


def test_weights_are_sent_to_the_device_as_they_are_read(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda *_: pytest.fail("the whole model was moved"))
    model = load(tiny_folder("llama"), "causal", dtype=torch.float16, device=torch.device("meta")).model
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float16)}


def body_of(model_type, folder):
    architectures.build(model_type, vocab_size=tiny.VOCABULARY_SIZE).base_model.save_pretrained(folder)
    tiny.tokenizer("bert").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("objective", ["classify", "tag"])
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "roberta", "deberta-v2", "llama", "t5"])
def test_a_head_that_another_device_drew_is_drawn_again_as_the_host_would(model_type, objective, tmp_path):
    body_of(model_type, tmp_path)
    torch.manual_seed(3)
    before = torch.get_rng_state()
    loaded = load(tmp_path, objective, labels=["a", "b"])
    expected = {name: parameter.clone() for name, parameter in loaded.model.named_parameters()}
    new = {name for name, parameter in loaded.model.named_parameters() if parameter in set(loaded.new_parameters)}
    for parameter in loaded.new_parameters:
        parameter.data.normal_()
    draw_on_the_host(loaded.model, new, before)
    torch.testing.assert_close(dict(loaded.model.named_parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert"])
def test_every_layer_of_a_classifiers_head_trains_over_four_bits(model_type, tmp_path):
    pytest.importorskip("bitsandbytes")
    data = training.rows("bert")
    options = {"lora": 2, "four_bit": True, "max_steps": 2, "learning_rate": 1e-2, "eval_data": data}
    run, _ = training.train(body_of(model_type, tmp_path / "base"), data, tmp_path / "run", **options)
    batchwright.export(run.output_dir, tmp_path / "merged")
    for folder in ("run", "merged"):
        assert batchwright.evaluate(tmp_path / folder, data)["loss"] == pytest.approx(run.metrics["eval_loss"], 1e-4)


@pytest.mark.parametrize("objective", ["embed", "masked"])
def test_a_layer_that_the_checkpoint_lacks_is_not_packed(objective, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model("bert").base_model.save_pretrained(tmp_path)
    tiny.tokenizer("bert").save_pretrained(tmp_path)
    model = load(tmp_path, objective, four_bit=True).model
    assert model(torch.tensor([[2, 9, 3]]))[0].isfinite().all()


def test_truncated_adapter_weights_are_a_mistake_with_a_cure(model, tmp_path):
    shutil.copytree(model("llama", lora=True), tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "adapter_model.safetensors"
    for content in (weights.read_bytes()[:-100], weights.read_bytes()[:20], b""):
        weights.write_bytes(content)
        with pytest.raises(BatchwrightError, match="Cannot read the weights of the adapter"):
            load(tmp_path, "causal")


def test_gguf_is_named_whatever_lies_beside_it(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF\x03\0\0\0\xff\xfe")
    additions = [lambda _: None, tiny.model("llama").config.save_pretrained, tiny.tokenizer("llama").save_pretrained]
    for add in additions:
        add(tmp_path)
        for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
            with pytest.raises(BatchwrightError, match=r"(?s)is in GGUF.*made from"):
                load(name, "causal")


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_method_that_needs_a_package_gets_a_cure_that_fits(tiny_folder, tmp_path, method):
    shutil.copytree(tiny_folder("llama"), tmp_path, dirs_exist_ok=True)
    tiny.model("llama", quantization_config={"quant_method": method, "bits": 4}).config.save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match=rf"(?s)quantized with {method}.*pip install.*--four-bit"):
        load(tmp_path, "causal")


def test_weights_missing_from_the_body_are_an_error(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("llama"), tmp_path, dirs_exist_ok=True)
    transformers.AutoConfig.from_pretrained(tmp_path, num_hidden_layers=3).save_pretrained(tmp_path)
    with pytest.raises(BatchwrightError, match=r"missing or misshapen, such as model\.layers\.2"):
        load(tmp_path, "causal")


def test_a_loaded_model_without_the_head_is_refused():
    with pytest.raises(BatchwrightError, match="AutoModelForSequenceClassification"):
        load(tiny.model("llama"), "classify", tiny.tokenizer("llama"), labels=["a", "b"])


def test_an_adapter_opens_with_its_trained_head(tiny_folder, tmp_path):
    adapted = add_lora(load(tiny_folder("bert"), "classify", labels=["a", "b", "c"]), HEADS["classify"], LoraChoices(2))
    assert adapted.new_parameters and all(p.requires_grad for p in adapted.new_parameters)
    adapted.model.save_pretrained(tmp_path)
    opened = load(tmp_path, "classify", tiny.tokenizer("bert"), labels=["a", "b", "c"]).model
    ids = torch.tensor([[2, 9, 3]])
    assert torch.equal(opened.eval()(ids).logits, adapted.model.eval()(ids).logits)


@pytest.mark.parametrize(("kind", "objective"), [("llama", "causal"), ("t5", "seq2seq"), ("bert", "masked")])
def test_sizes_from_the_config_match_the_loaded_model(tiny_folder, kind, objective):
    size, loaded = (
        measure(ModelSource.open(tiny_folder(kind)), HEADS[objective]),
        load(tiny_folder(kind), objective),
    )
    assert size.parameters == loaded.model.num_parameters()
    assert 4 * size.lora_parameters_per_rank == add_lora(loaded, HEADS[objective], LoraChoices(4)).model.num_parameters(
        only_trainable=True
    )
