"""The folder works in plain transformers and PEFT."""

import json
import os
import sys

import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import batchwright
from batchwright.run.folder import RunFolder
from batchwright.training import model_files
from support import architectures, tiny, training

FAST = {"learning_rate": 1e-2, "eval_fraction": 0}
PAIRS = [{"prompt": "the capital?", "completion": " a city"}, {"prompt": "how many?", "completion": " count it"}]


def test_a_causal_model_gives_its_answer_and_stops_by_itself(model, out):
    training.train(model("llama"), PAIRS, out, max_steps=40, **FAST)
    tokenizer, trained = (
        kind.from_pretrained(out) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    for row in PAIRS:
        generated = trained.generate(**tokenizer(row["prompt"], return_tensors="pt"))
        assert tokenizer.decode(generated[0]) == f"<s>{row['prompt']}{row['completion']}</s>"
    assert tokenizer.get_vocab() == tiny.tokenizer("llama").get_vocab()


def test_settings_that_suited_the_old_task_are_not_inherited(tmp_path, out):
    base = tmp_path / "base"
    training.save_model(base, "t5", task_specific_params={"summarization": {"prefix": "summarize: ", "min_length": 30}})
    # Transformers would refuse to save a temperature without sampling, but hub models have them.
    inherited = json.loads((base / "generation_config.json").read_bytes())
    inherited |= {
        "num_beams": 4,
        "min_length": 30,
        "no_repeat_ngram_size": 3,
        "temperature": 0.6,
        "_from_model_config": False,
    }
    (base / "generation_config.json").write_text(json.dumps(inherited))
    training.train(str(base), PAIRS, out, max_steps=1, **FAST)

    saved = json.loads((out / "generation_config.json").read_bytes())
    del saved["transformers_version"]
    assert saved.pop("do_sample") is False
    assert saved == {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "max_new_tokens": 64}
    assert not json.loads((out / "config.json").read_bytes()).get("task_specific_params")


def test_a_chat_template_is_saved_with_the_token_that_ends_its_turns(tmp_path, out):
    base, tokenizer = tmp_path / "base", tiny.tokenizer("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tiny.model("llama").save_pretrained(base)
    tokenizer.save_pretrained(base)
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    template += "{{ 'assistant\n' if add_generation_prompt }}"
    (tmp_path / "chat.jinja").write_text(template)
    training.train(
        str(base), PAIRS, out, as_chat=True, chat_template=tmp_path / "chat.jinja", lora=4, max_steps=1, **FAST
    )

    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == template
    stops = transformers.GenerationConfig.from_pretrained(out).eos_token_id
    assert tokenizer.convert_tokens_to_ids("<end>") in torch.tensor(stops)
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(out), peft.PeftModel)


def test_a_classifier_answers_with_label_names(tiny_folder, out):
    rows = [{"text": "good money", "label": "happy"}, {"text": "bad card", "label": "sad"}]
    training.train(tiny_folder("bert"), rows, out, max_steps=30, **FAST)
    classify = transformers.pipeline("text-classification", str(out))
    assert [classify(row["text"])[0]["label"] for row in rows] == ["happy", "sad"]


def test_an_adapter_holds_its_new_head_and_finds_its_base_from_anywhere(tiny_folder, data, out, tmp_path, monkeypatch):
    monkeypatch.chdir(os.path.dirname(tiny_folder("bert")))  # noqa: PTH120
    result, _ = training.train(
        "bert", data("bert"), out, lora=4, max_steps=5, learning_rate=1e-2, eval_data=data("bert")
    )
    monkeypatch.chdir(tmp_path)

    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=3).eval()
    losses = [
        adapted(torch.tensor([example.input_ids]), labels=torch.tensor([example.labels])).loss
        for example in training.examples(tiny_folder("bert"), data("bert"))
    ]
    assert abs(torch.stack(losses).mean() - result.metrics["eval_loss"]) < 1e-5
    assert not (out / "config.json").exists()


def test_generation_stops_where_predict_would(model, out):
    training.train(model("llama"), PAIRS, out, max_steps=1, max_target_length=9, **FAST)
    assert transformers.GenerationConfig.from_pretrained(out).max_new_tokens == 9


@pytest.mark.parametrize("model_type", ["qwen2", "mixtral", "bart"])
def test_a_large_model_is_saved_a_file_at_a_time_and_loads_the_same(tmp_path, monkeypatch, data, model_type):
    plain = architectures.build(model_type, vocab_size=tiny.VOCABULARY_SIZE)
    plain.save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    training.train(tmp_path / "base", data("llama"), tmp_path / "one", max_steps=1, **FAST)
    monkeypatch.setattr(model_files, "BYTES_PER_FILE", 1)
    training.train(tmp_path / "base", data("llama"), tmp_path / "many", max_steps=1, **FAST)

    files = list((tmp_path / "many").glob("model-0*-of-0*.safetensors"))
    stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 3
    torch.testing.assert_close(stored, training.weights(tmp_path / "one"), rtol=0, atol=0)
    one, many = (type(plain).from_pretrained(tmp_path / name).state_dict() for name in ("one", "many"))
    torch.testing.assert_close(many, one, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_no_weights_are_mapped_when_a_model_is_replaced_in_place(tmp_path, data, monkeypatch):
    """Windows would refuse."""
    base, mapped, publish = training.save_model(tmp_path / "base", "llama"), [], RunFolder.publish

    def watched(*arguments, **options):
        mapped.append([each.path for each in psutil.Process().memory_maps() if each.path.startswith(base)])
        return publish(*arguments, **options)

    monkeypatch.setattr(RunFolder, "publish", watched)
    training.train(base, data("llama"), base, overwrite=True, max_steps=1, **FAST)
    assert mapped == [[]]


def test_tied_weights_stay_tied(model, data, out):
    training.train(model("llama", tie_word_embeddings=True), data("llama"), out, max_steps=1, **FAST)
    trained = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert "lm_head.weight" not in training.weights(out)


@pytest.mark.parametrize(("rate", "held_out"), [(1e39, 0), (1e30, 0.3)])
def test_a_run_that_diverges_in_its_last_update_saves_no_model(tiny_folder, tmp_path, rate, held_out):
    options = {"max_steps": 1, "learning_rate": rate, "eval_fraction": held_out}
    with pytest.raises(batchwright.BatchwrightError, match=r"After step 1 .* not finite"):
        batchwright.train(tiny_folder("bert"), training.rows("bert"), output_dir=tmp_path, **options)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_causal_classifier_with_no_pad_token_batches_in_a_pipeline(tiny_folder, tmp_path):
    batchwright.train(tiny_folder("llama"), training.rows("bert"), output_dir=tmp_path, max_steps=1, metric_rows=0)
    classify, texts = transformers.pipeline("text-classification", str(tmp_path)), ["the city", "my card is not good"]
    together, alone = ([result["score"] for result in classify(texts, batch_size=size)] for size in (2, 1))
    assert together == pytest.approx(alone)
