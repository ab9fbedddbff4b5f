import peft
import pytest

import batchwright
from batchwright import BatchwrightError
from support import tiny, training


def test_the_flags_give_the_adapter_of_the_same_loraconfig(model, data, tmp_path):
    base, options = model("llama"), {"max_steps": 2, "eval_fraction": 0}
    config = peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True, use_rslora=True, modules_to_save=["norm"])
    training.train(base, data("llama"), tmp_path / "config", lora=config, **options)
    flags = {"lora": 2, "lora_alpha": 8, "dora": True, "rslora": True, "modules_to_save": "norm"}
    training.train(base, data("llama"), tmp_path / "flags", **flags, **options)
    assert training.same_weights(tmp_path / "config", tmp_path / "flags")
    with pytest.raises(BatchwrightError, match="--dora is for LoRA"):
        training.train(base, data("llama"), tmp_path / "idle", dora=True)
    with pytest.raises(BatchwrightError, match=r"(?s)no layer 'head_lm'.*lm_head"):
        training.train(base, data("llama"), tmp_path / "misspelt", lora=2, modules_to_save="head_lm")


@pytest.mark.parametrize("layers", ["embed_tokens", "lm_head", "embed_tokens,lm_head"])
def test_tied_layers_that_train_in_full_are_exported_as_they_were_scored(layers, model, data, tmp_path):
    options = {
        "add_tokens": ["<a>", "<b>"],
        "lora": 2,
        "max_steps": 2,
        "learning_rate": 0.05,
        "eval_data": data("llama"),
        "max_target_length": 40,
    }
    base = model("llama", tie_word_embeddings=True, vocab_size=len(tiny.tokenizer("llama")))
    if "," not in layers:
        with pytest.raises(BatchwrightError, match="Name both, embed_tokens and lm_head"):
            training.train(base, data("llama"), tmp_path / "run", modules_to_save=layers, **options)
        del options["add_tokens"]
    result, _ = training.train(base, data("llama"), tmp_path / "run", modules_to_save=layers, **options)
    batchwright.export(tmp_path / "run", tmp_path / "merged")
    for folder in ("run", "merged"):
        loss = batchwright.evaluate(tmp_path / folder, data("llama"))["loss"]
        assert loss == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
