import json

import peft
import pytest

import batchwright
from batchwright.errors import BatchwrightError
from support import training

SHORT = {"max_steps": 3, "batch_size": 4, "eval_fraction": 0}


def adapter(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return config, {name.split(".")[-3] for name in training.weights(folder) if "lora_A" in name}


def test_alpha_dropout_and_targets_reach_the_adapter_and_a_resumed_run(model, data, tmp_path, run_cli):
    options = {"lora": 2, "lora_alpha": 5, "lora_dropout": 0.25, "lora_targets": "q_proj,mlp.up_proj"}
    training.train(model("llama"), data("llama"), tmp_path / "whole", **options, **SHORT)
    config, layers = adapter(tmp_path / "whole")
    assert (config["lora_alpha"], config["lora_dropout"], layers) == (5, 0.25, {"q_proj", "up_proj"})
    training.train(model("llama"), data("llama"), tmp_path / "parted", stop_after=1, **options, **SHORT)
    with pytest.raises(BatchwrightError, match=r"--lora-alpha was 5\.0, and is now 6"):
        training.train(model("llama"), data("llama"), tmp_path / "parted", resume=True, lora_alpha=6, **SHORT)
    training.train(model("llama"), data("llama"), tmp_path / "parted", resume=True, **SHORT)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted")


@pytest.mark.parametrize(
    ("more", "layers"),
    [
        ({}, {"q_proj", "v_proj"}),  # PEFT's own choice for a Llama
        ({"target_modules": ["k_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}, {"k_proj"}),
        ({"target_modules": r".*\.0\..*o_proj", "use_rslora": True}, {"o_proj"}),
    ],
)
def test_a_lora_config_is_followed_stored_and_resumed(more, layers, model, data, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=3, **more)
    result, _ = training.train(model("llama"), data("llama"), tmp_path / "whole", lora=config, **SHORT)
    stored, adapted = adapter(tmp_path / "whole")
    assert (stored["r"], stored["lora_alpha"], result.settings["lora"], adapted) == (2, 3, 2, layers)
    assert all(stored[name] == value for name, value in more.items() if name != "target_modules")
    training.train(model("llama"), data("llama"), tmp_path / "parted", lora=config, stop_after=1, **SHORT)
    training.train(model("llama"), data("llama"), tmp_path / "parted", resume=True, **SHORT)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted")
    assert batchwright.export(tmp_path / "whole", tmp_path / "merged").difference < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 2, "lora_targets": "q_proj,v_prj"}, "no layer 'v_prj'(?s:.*)v_proj"),
        ({"lora_alpha": 4}, "is for LoRA, which is off"),
        ({"lora": peft.LoraConfig(), "lora_alpha": 4}, "beside a LoraConfig"),
        ({"lora": peft.LoraConfig(init_lora_weights="pissa")}, "changes the frozen weights"),
    ],
)
def test_settings_that_would_not_take_effect_are_refused(options, message, model, data, out):
    with pytest.raises(BatchwrightError, match=message):
        training.train(model("llama"), data("llama"), out, **options, **SHORT)
