import json
import re
from unittest import mock

import pytest
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from support import tiny
from support.runs import rows, trained, write_lines


def test_a_merged_chat_model_answers_and_stops_in_a_pipeline(tiny_folder, tmp_path):
    """The base has no template, and this one ends a turn with a token that is not its EOS."""
    tokenizer = tiny.tokenizer("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(tmp_path / "base")
    tiny.model("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        encoding="utf-8",
    )
    options = {"lora": 8, "max_steps": 40, "learning_rate": 2e-2, "eval_fraction": 0, "output_dir": tmp_path / "run"}
    batchwright.train(tmp_path / "base", rows("chat_lora"), chat_template=tmp_path / "chat.jinja", **options)

    assert batchwright.export(tmp_path / "run", tmp_path / "out").difference < 1e-4
    assert not list((tmp_path / "out").glob("adapter*"))
    pipe = transformers.pipeline("text-generation", str(tmp_path / "out"))
    assert pipe.model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids("<|im_end|>")
    for row in batchwright.predict(tmp_path / "run", rows("chat_lora", 4)):
        assert row["prediction_stopped"]
        assert pipe(row["messages"][:1])[0]["generated_text"][-1]["content"].strip() == row["prediction"]


def test_a_merged_classifier_keeps_its_labels_and_its_recipe(tiny_folder, tmp_path, run_cli):
    run, data = trained("pair_lora", tiny_folder), rows("pair_lora", 3)
    assert run_cli("export", run, "--output-dir", tmp_path)[0] == 0
    pairs = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in data]
    expected = batchwright.predict(run, data)
    for found in (
        [(row["label"], row["score"]) for row in transformers.pipeline("text-classification", str(tmp_path))(pairs)],
        [(row["prediction"], row["prediction_score"]) for row in batchwright.predict(tmp_path, data)],
    ):
        assert found == [(row["prediction"], pytest.approx(row["prediction_score"], abs=1e-5)) for row in expected]


@pytest.mark.parametrize(("name", "placeholder"), [("causal", "<q>"), ("seq2seq", "<q>"), ("chat_lora", "<message>")])
def test_the_code_on_the_model_card_gives_the_answer_that_predict_gives(
    name, placeholder, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run, scope = trained(name, tiny_folder), {}
    batchwright.export(run, "plain")
    code = re.search(r"```python\n(.*?)```", (tmp_path / "plain" / "README.md").read_text(encoding="utf-8"), re.S)[1]
    exec(code.replace(placeholder, "the city"), scope)
    answer = scope["result"] if name == "seq2seq" else scope["result"][0]["generated_text"]
    assert answer.strip() == batchwright.predict(run, text="the city")[0]["prediction"].strip()


def test_a_merge_that_loses_the_adapter_is_caught(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    with pytest.raises(BatchwrightError, match="nothing was written"):
        batchwright.export(trained("chat_lora", tiny_folder), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_no_model_is_replaced_unasked_and_the_source_never(tiny_folder, tmp_path):
    run = trained("chat_lora", tiny_folder)
    for source in (run, tiny_folder("llama")):
        with pytest.raises(BatchwrightError, match="Choose another"):
            batchwright.export(run, source, overwrite=True)
    (tmp_path / "adapter_config.json").write_text("{}", encoding="utf-8")
    with pytest.raises(BatchwrightError, match="--overwrite"):
        batchwright.export(run, tmp_path)
    batchwright.export(run, tmp_path, overwrite=True, precision="bf16")
    assert not (tmp_path / "adapter_config.json").exists()
    assert json.loads((tmp_path / "config.json").read_bytes())["dtype"] == "bfloat16"


def test_an_adapter_from_another_tool_is_merged(tiny_folder, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder("llama"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    batchwright.export(tmp_path / "adapter", tmp_path / "out")
    ids, merged = torch.tensor([[0, 9, 8]]), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize(("kind", "outputs"), [("bert", 3), ("bert", 1), ("llama", 5)])
def test_a_classifier_adapter_from_another_tool_keeps_its_head(kind, outputs, tiny_folder, tmp_path):
    import peft

    loader = transformers.AutoModelForSequenceClassification
    base = loader.from_pretrained(tiny_folder(kind), num_labels=outputs)
    if kind == "bert":  # the folder has no pooler, and an adapter would not hold a new one
        base.base_model.save_pretrained(tmp_path / "base")
        tiny.tokenizer(kind).save_pretrained(tmp_path / "base")
        base = loader.from_pretrained(tmp_path / "base", num_labels=outputs)
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    batchwright.export(tmp_path / "adapter", tmp_path / "out")
    ids = torch.tensor([[5, 9, 8]])
    torch.testing.assert_close(loader.from_pretrained(tmp_path / "out")(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize("name", ["seq2seq", "chat_lora"])
def test_the_difference_includes_what_rounding_the_weights_costs(name, tiny_folder, tmp_path):
    run = trained(name, tiny_folder)
    whole, rounded = (batchwright.export(run, tmp_path / kind, precision=kind).difference for kind in ("fp32", "bf16"))
    assert whole < 1e-4 < rounded


def test_weights_that_need_no_rounding_show_no_difference_and_an_overflow_is_refused(tmp_path):
    model = tiny.model("llama").bfloat16().float()
    model.model.norm.weight.data.fill_(2.0**17)
    model.save_pretrained(tmp_path / "run")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "run")
    assert batchwright.export(tmp_path / "run", tmp_path / "bf16", precision="bf16").difference < 1e-6
    with pytest.raises(BatchwrightError, match="not finite"):
        batchwright.export(tmp_path / "run", tmp_path / "fp16", precision="fp16")


def test_an_adapter_that_learned_beside_a_layer_nobody_saved_is_refused(tiny_folder, tmp_path):
    import peft

    base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_folder("bert"))
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    with pytest.raises(BatchwrightError, match=r"bert\.pooler\.dense, which would be random"):
        batchwright.export(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_a_new_masked_head_survives_the_adapter_and_its_merge(kind, tmp_path):
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCABULARY_SIZE, **size)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer("bert").save_pretrained(tmp_path / "base")
    data, options = rows("masked"), {"task": "text", "lora": 2, "max_steps": 3, "learning_rate": 1e-2}
    run = batchwright.train(tmp_path / "base", data, eval_data=data, output_dir=tmp_path / "run", **options)
    batchwright.export(tmp_path / "run", tmp_path / "out")
    for folder in ("run", "out"):
        assert batchwright.evaluate(tmp_path / folder, data)["loss"] == pytest.approx(run.metrics["eval_loss"], 1e-5)


def test_an_export_holds_no_row_no_system_prompt_of_the_rows_and_no_path(tiny_folder, tmp_path):
    system = {"role": "system", "content": "the vault opens at nine"}
    data = [{"messages": [system, *row["messages"]]} for row in rows("chat_lora")]
    file = write_lines(tmp_path / "patients.jsonl", data)
    batchwright.train(tiny_folder("llama"), file, lora=2, max_steps=1, output_dir=tmp_path / "run")
    batchwright.export(tmp_path / "run", tmp_path / "out")
    private = [system["content"], "patients", str(tmp_path.parent), *(row["messages"][1]["content"] for row in data)]
    shipped = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert [text for text in private if text.encode() in shipped] == []


def test_the_card_arrives_with_the_model(tiny_folder, tmp_path, monkeypatch):
    run = trained("chat_lora", tiny_folder)
    batchwright.export(run, tmp_path)
    monkeypatch.setattr("batchwright.exporting.stages.model_card", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        batchwright.export(run, tmp_path, overwrite=True)
    assert "A fine-tune of" in (tmp_path / "README.md").read_text(encoding="utf-8")
