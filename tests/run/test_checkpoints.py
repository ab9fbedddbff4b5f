"""A checkpoint serves wherever a model does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import batchwright
from batchwright import BatchwrightError
from batchwright.training.step_runner import StepRunner
from support import tiny, training

STEADY = {"schedule": "constant", "warmup": 0, "learning_rate": 0.01, "batch_size": 4, "eval_fraction": 0}


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("llama", {"lora": 2, "add_tokens": ["<x>"]}), ("bert", {"optimizer": "sgd"})]
)
def test_a_checkpoint_is_the_model_of_a_run_that_ended_there(model, data, tmp_path, kind, options):
    rows = data(kind)
    training.train(model(kind), rows, tmp_path / "long", max_steps=5, stop_after=2, **STEADY, **options)
    training.train(model(kind), rows, tmp_path / "short", max_steps=2, **STEADY, **options)
    checkpoint = tmp_path / "long" / "checkpoints" / "step-000002"
    expected = batchwright.evaluate(tmp_path / "short", rows, max_rows=3)
    assert batchwright.evaluate(checkpoint, rows, max_rows=3) == expected
    exported = batchwright.export(checkpoint, tmp_path / "exported").output_dir
    assert batchwright.evaluate(exported, rows, max_rows=3)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    for name, start in (("a", checkpoint), ("b", tmp_path / "short")):
        training.train(str(start), rows, tmp_path / name, max_steps=1, **STEADY)
    assert training.same_weights(tmp_path / "a", tmp_path / "b")


def test_transformers_loads_a_checkpoint_and_no_weight_is_stored_twice(model, data, out):
    training.train(model("llama"), data("llama"), out, max_steps=1, save_every=1, **STEADY)
    checkpoint = out / "checkpoints" / "step-000001"
    at_the_step, final = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (checkpoint, out))
    torch.testing.assert_close(at_the_step.state_dict(), final.state_dict(), rtol=0, atol=0)
    assert all(":exp_avg" in key for key in load_file(checkpoint / "tensors-00001.safetensors"))


def test_a_model_whose_weights_are_saved_in_another_form_resumes_to_the_same_bits(data, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=tiny.VOCABULARY_SIZE, **sizes, **heads)
    base = tmp_path / "base"
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(base)
    tiny.tokenizer("llama").save_pretrained(base)
    training.train(str(base), data("llama"), tmp_path / "whole", max_steps=2, **STEADY)
    training.train(str(base), data("llama"), tmp_path / "parts", max_steps=2, stop_after=1, **STEADY)
    training.train(str(base), data("llama"), tmp_path / "parts", max_steps=2, resume=True, **STEADY)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_run_that_diverges_names_the_checkpoint_to_go_on_from(model, data, out, monkeypatch):
    one_step = StepRunner.train

    def diverging(passes, step, rows):
        if step == 3:
            next(iter(passes.engine.trained.values())).data.fill_(torch.nan)
        return one_step(passes, step, rows)

    monkeypatch.setattr(StepRunner, "train", diverging)
    with pytest.raises(BatchwrightError, match="step-000002 serves as a model"):
        training.train(model("llama"), data("llama"), out, max_steps=4, save_every=1, **STEADY)
    with pytest.raises(BatchwrightError, match=r"give .*step-000002 as the model"):
        batchwright.predict(out, data("llama"))
    checkpoint = out / "checkpoints" / "step-000002"
    with pytest.raises(BatchwrightError, match="would delete it"):
        training.train(str(checkpoint), data("llama"), out, overwrite=True, max_steps=1, **STEADY)
    assert checkpoint.is_dir()
