import peft
import pytest
import torch
import transformers

import batchwright
from batchwright import BatchwrightError
from support import tiny
from support.training import rows

SHORT = {"max_steps": 2, "metric_rows": 0, "learning_rate": 0.01}


def test_a_loaded_model_comes_back_plain_and_can_be_trained_again(tiny_folder, tmp_path, capsys):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder("llama")), tiny.tokenizer("llama")
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for run in ("first", "second"):
        batchwright.train(model, rows("llama"), tokenizer=tokenizer, output_dir=tmp_path / run, lora=2, **SHORT)
    assert "will be opened on top of" in capsys.readouterr().err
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


def test_a_model_with_bare_lora_layers_inside_is_refused(tmp_path):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), tiny.model("llama"))
    with pytest.raises(BatchwrightError, match="is no PeftModel"):
        batchwright.train(model, rows("llama"), tokenizer=tiny.tokenizer("llama"), output_dir=tmp_path, **SHORT)
