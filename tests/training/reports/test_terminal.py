"""What a run says of itself."""

import peft
import transformers

from support import tiny, training

SHORT = {"max_steps": 1, "eval_fraction": 0}


def test_the_plan_says_what_trains(model, data, tmp_path):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    frozen = sum(weight.numel() for weight in loaded.model.layers[0].requires_grad_(False).parameters())
    _, printed = training.train(loaded, data("llama"), tmp_path / "a", tokenizer=tiny.tokenizer("llama"), **SHORT)
    assert f"with {frozen:,} of them frozen" in printed
    dora = peft.LoraConfig(r=2, use_dora=True)
    assert "DoRA of rank 2" in training.train(model("llama"), data("llama"), tmp_path / "b", lora=dora, **SHORT)[1]


def test_a_run_that_made_the_model_worse_says_so(model, data, tmp_path):
    options = {"max_steps": 2, "eval_data": data("llama")}
    _, printed = training.train(model("llama"), data("llama"), tmp_path / "worse", learning_rate=1, **options)
    assert "Warning: the eval loss rose" in printed
    assert "the eval loss rose" in (tmp_path / "worse" / "report.html").read_text(encoding="utf-8")
    assert "rose" not in training.train(model("llama"), data("llama"), tmp_path / "better", **options)[1]
