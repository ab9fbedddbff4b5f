import peft
import pytest
import torch
import transformers

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.loading import load_model
from batchwright.options import DataOptions
from support import tiny, training
from support.heads import HEADS

TOKEN = "<sign>"
SHORT = {"add_tokens": TOKEN, "max_steps": 3, "batch_size": 4, "eval_fraction": 0, "learning_rate": 0.01}


def rows(kind):
    field = "text" if kind == "bert" else "completion"
    return [row | {field: f"{row[field]} {TOKEN}"} for row in training.rows(kind)]


def tight(tmp_path, kind, **config):
    """A model with no spare row."""
    return training.save_model(tmp_path / "base", kind, vocab_size=len(tiny.tokenizer(kind)), **config)


def loaded(source, kind):
    return load_model(source, HEADS[training.OBJECTIVE_OF[kind]], training.LABELS if kind == "bert" else ()).model


def test_a_new_token_starts_from_its_pieces_and_a_known_word_stays_as_it_is(tmp_path):
    base, old = tight(tmp_path, "bert"), tiny.tokenizer("bert")
    word, phrase = tiny.WORDS[0], f"{tiny.WORDS[1]} {tiny.WORDS[2]}"
    source = ModelSource.as_asked(base, None, DataOptions(add_tokens=(word, phrase)))
    before, after = (loaded(each, "bert").get_input_embeddings().weight for each in (ModelSource.open(base), source))
    assert torch.equal(after[:-1], before)
    assert torch.allclose(after[-1], before[old.encode(phrase, add_special_tokens=False)].mean(0))
    assert source.tokenizer.encode(f"x{word}x") == old.encode(f"x{word}x")


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    ("kind", "config"), [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("t5", {}), ("bert", {})]
)
def test_the_new_row_is_trained_saved_and_exported(kind, config, lora, tmp_path, out):
    base = tight(tmp_path, kind, **config)
    table = [row | {"prompt": f"{TOKEN} {row['prompt']}"} if "prompt" in row else row for row in rows(kind)]
    result, _ = training.train(base, table, out, lora=lora, **SHORT | {"eval_fraction": None, "eval_data": table})
    merged = batchwright.export(out, tmp_path / "merged").output_dir
    token = transformers.AutoTokenizer.from_pretrained(merged).encode(TOKEN, add_special_tokens=False)[-1]
    start = loaded(ModelSource.as_asked(base, None, DataOptions(add_tokens=(TOKEN,))), kind)
    end = loaded(ModelSource.open(merged), kind)
    assert token == len(tiny.tokenizer(kind))
    for layer in ("get_input_embeddings", "get_output_embeddings")[: 1 if kind == "bert" else 2]:
        assert (getattr(start, layer)().weight[token] - getattr(end, layer)().weight[token]).abs().max() > 1e-3
    for folder in (out, merged):
        assert batchwright.evaluate(folder, table[:12], **({} if kind == "bert" else {"max_target_length": 64}))[
            "loss"
        ] == pytest.approx(result.metrics["eval_loss"], rel=1e-4)


def test_peft_alone_opens_the_adapter_and_it_resumes_to_the_same_bits(tmp_path, out):
    base = tight(tmp_path, "llama")
    training.train(base, rows("llama"), out, lora=2, **SHORT)
    training.train(base, rows("llama"), tmp_path / "parted", lora=2, stop_after=1, **SHORT)
    training.train(base, rows("llama"), tmp_path / "parted", resume=True, **SHORT)
    assert training.same_weights(out, tmp_path / "parted")
    ids = torch.tensor([[5, len(tiny.tokenizer("llama")), 7]])
    ours, theirs = loaded(ModelSource.open(out), "llama"), peft.AutoPeftModelForCausalLM.from_pretrained(out)
    assert torch.allclose(ours(ids).logits, theirs(ids).logits, atol=1e-6)
    with pytest.raises(BatchwrightError, match="cannot take in new tokens"):
        training.train(out, rows("llama"), tmp_path / "more", **SHORT | {"add_tokens": "<other>"})


@pytest.mark.parametrize("lora", [None, 2])
def test_a_loaded_model_and_its_tokenizer_grow_together_or_not_at_all(lora, out):
    tokenizer = tiny.tokenizer("llama").__class__.from_pretrained(tight(out.parent, "llama"))
    size = len(tokenizer)
    model = tiny.model("llama", vocab_size=size)
    before = model.get_input_embeddings().weight.clone()
    training.train(model, rows("llama"), out, tokenizer=tokenizer, lora=lora, **SHORT)
    assert len(tokenizer) == len(model.get_input_embeddings().weight) == model.config.vocab_size == size + (not lora)
    assert not lora or torch.equal(model.get_input_embeddings().weight, before)


def test_a_token_that_no_row_holds_is_pointed_out(model):
    shown = repr(batchwright.preview(model("llama"), rows("llama"), add_tokens=[TOKEN, "<sing>"]))
    assert "No training row holds the token '<sing>'" in shown and "the token '<sign>'" not in shown
