import functools
from pathlib import Path

import peft
import pytest
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from batchwright.training.engines import trainable
from support import architectures, tiny
from support.runs import sentence
from support.training import rows, same_weights, train

SHORT = {"max_steps": 2, "metric_rows": 0, "learning_rate": 0.01}


def test_a_loaded_model_comes_back_plain_and_can_be_trained_again(tiny_folder, tmp_path):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder("llama")), tiny.tokenizer("llama")
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for run in ("first", "second"):
        batchwright.train(model, rows("llama"), tokenizer=tokenizer, output_dir=tmp_path / run, lora=2, **SHORT)
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    whole = batchwright.train(model, rows("llama"), tokenizer=tokenizer, output_dir=tmp_path / "whole", **SHORT)
    torch.testing.assert_close(type(model).from_pretrained(whole.output_dir).state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_the_adapter_of_a_loaded_classifier_holds_every_layer_that_its_base_lacks(tmp_path, model_type):
    size = {"vocab_size": tiny.VOCABULARY_SIZE, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **size)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    data, tokenizer = rows("bert"), tiny.tokenizer("bert")
    run = batchwright.train(
        model, data, tokenizer=tokenizer, output_dir=tmp_path / "run", eval_data=data, lora=2, **SHORT
    )
    assert batchwright.evaluate(run.output_dir, data)["loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_an_adapter_is_refused_for_another_task_other_labels_or_another_rank(tiny_folder, tmp_path):
    adapter = batchwright.train(
        tiny_folder("llama"), rows("bert"), output_dir=tmp_path / "a", lora=2, **SHORT
    ).output_dir
    renamed = [row | {"label": row["label"] + "er"} for row in rows("bert")]
    for data in (rows("llama"), renamed):
        with pytest.raises(BatchwrightError, match="another task or other labels"):
            batchwright.train(adapter, data, output_dir=tmp_path / "b", **SHORT)
    with pytest.raises(BatchwrightError, match="Pass --lora 2"):
        batchwright.train(adapter, rows("bert"), output_dir=tmp_path / "b", lora=4, **SHORT)
    (adapter / "batchwright.json").unlink()  # as another tool would have saved it
    two_labels = [row for row in rows("bert") if row["label"] != "odd"]
    for data, message in ((rows("llama"), "made for another task"), (two_labels, "does not fit")):
        with pytest.raises(BatchwrightError, match=message):
            batchwright.train(adapter, data, output_dir=tmp_path / "b", **SHORT)


def test_a_loaded_model_that_was_widened_for_the_run_gets_its_type_back(tiny_folder, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder("llama"), dtype=torch.bfloat16)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    options = SHORT | {"lora": 2, "precision": "fp16"}
    batchwright.train(model, rows("llama"), tokenizer=tiny.tokenizer("llama"), output_dir=out, **options)
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert model.config.dtype == torch.bfloat16


def resized(folder, *, tied, from_the_mean):
    """Rows that look learned, <old> among them, and then two tokens that were added later."""
    model, tokenizer = tiny.model("llama", tie_word_embeddings=tied), tiny.tokenizer("llama")
    tokenizer.add_tokens(["<old>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        torch.nn.init.normal_(layer.weight, std=0.1)
    tokenizer.add_tokens(["<new>", "<unused>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=from_the_mean)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


TAGGED = [{"prompt": f"{word}?", "completion": "<new> good<old>"} for word in tiny.WORDS[:4]]


@pytest.mark.parametrize(("tied", "from_the_mean"), [(True, True), (False, False)])
def test_added_tokens_that_are_targets_and_were_never_learned_train_under_lora(tmp_path, out, tied, from_the_mean):
    base, tokenizer = resized(tmp_path / "base", tied=tied, from_the_mean=from_the_mean)
    _, printed = train(tmp_path / "base", TAGGED, out, lora=2, max_steps=12, learning_rate=0.05, eval_fraction=0)
    assert "never to have learned <new>, so" in printed
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(out).merge_and_unload()
    changed = (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist()
    assert tokenizer.convert_ids_to_tokens(changed) == ["<new>"]
    assert merged(**tokenizer("the?", return_tensors="pt")).logits[0, -1].argmax() == changed[0]


@pytest.mark.parametrize("began_without_them", [False, True])
def test_a_resumed_run_trains_the_rows_that_it_began_with(tmp_path, monkeypatch, began_without_them):
    resized(tmp_path / "base", tied=True, from_the_mean=True)
    run = functools.partial(train, tmp_path / "base", TAGGED, lora=2, max_steps=2, eval_fraction=0)
    with monkeypatch.context() as patch:
        if began_without_them:
            patch.setattr(trainable, "added_targets", lambda *_: [])
        run(tmp_path / "unbroken")
        run(tmp_path / "broken", stop_after=1)
    run(tmp_path / "broken", resume=True)
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_lora_says_that_it_leaves_experts_alone(tmp_path, out):
    architectures.build("mixtral", vocab_size=tiny.VOCABULARY_SIZE).save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    _, printed = train(tmp_path / "base", rows("llama"), out, lora=2, max_steps=1)
    assert f"does not adapt the experts ({2 * 4 * 3 * 32 * 48:,} weights)" in printed


def test_a_model_with_bare_lora_layers_inside_is_refused(tmp_path):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), tiny.model("llama"))
    with pytest.raises(BatchwrightError, match="is no PeftModel"):
        batchwright.train(model, rows("llama"), tokenizer=tiny.tokenizer("llama"), output_dir=tmp_path, **SHORT)


@pytest.mark.parametrize("change", ["merged", "trained", "merged under a new adapter"])
def test_a_model_that_changed_in_memory_is_refused_as_an_adapters_base(model, tmp_path, change):
    tokenizer = tiny.tokenizer("llama")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(model("llama", lora=True)).merge_and_unload()
    if change == "trained":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
        batchwright.train(loaded, rows("llama"), tokenizer=tokenizer, output_dir=tmp_path / "first", **SHORT)
    if change == "merged under a new adapter":
        loaded = peft.get_peft_model(loaded, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    with pytest.raises(BatchwrightError, match=r"(?s)has changed since it was loaded.*save_pretrained"):
        batchwright.train(loaded, rows("llama"), tokenizer=tokenizer, output_dir=tmp_path / "run", lora=2, **SHORT)


def test_an_adapter_notices_a_change_in_any_tensor_of_its_base(tmp_path):
    base = tmp_path / "base"
    plain = tiny.model("llama", vocab_size=20_000)
    plain.save_pretrained(base)
    tiny.tokenizer("llama").save_pretrained(base)
    train(str(base), rows("llama"), tmp_path / "run", lora=2, **SHORT)
    plain.model.norm.weight.data[3] = 0
    plain.save_pretrained(base)
    with pytest.raises(BatchwrightError, match="was trained on other weights"):
        batchwright.predict(tmp_path / "run", rows("llama", 1))


def test_sentence_transformers_loads_an_embedding_adapter_with_new_tokens(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    tokenizer = tiny.tokenizer("bert")
    tiny.model("bert", vocab_size=len(tokenizer)).base_model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    pairs = [{"query": f"{sentence(index)} <x>", "positive": sentence(index + 50)} for index in range(12)]
    train(str(tmp_path / "base"), pairs, tmp_path / "run", task="embed", lora=2, add_tokens=["<x>"], **SHORT)
    ours = batchwright.predict(tmp_path / "run", text="the <x> city")[0]["prediction"]
    theirs = sentence_transformers.SentenceTransformer(str(tmp_path / "run")).encode_query("the <x> city")
    assert list(theirs) == pytest.approx(list(ours), abs=1e-5)


def test_a_four_bit_model_serves_as_a_base_until_an_adapter_is_merged_into_it(model, tmp_path):
    pytest.importorskip("bitsandbytes")
    adapter = model("llama", lora=True)
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        Path(adapter).with_name("base"), quantization_config=packing, device_map="cpu"
    )
    options = SHORT | {"tokenizer": tiny.tokenizer("llama"), "lora": 2, "max_steps": 1, "eval_fraction": 0}
    train(loaded, rows("llama"), tmp_path / "first", **options)
    merged = peft.PeftModel.from_pretrained(loaded, adapter).merge_and_unload()
    with pytest.raises(BatchwrightError, match="has changed since it was loaded"):
        train(merged, rows("llama"), tmp_path / "second", **options)
