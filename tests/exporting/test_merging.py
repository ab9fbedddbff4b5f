"""The merge is done in fp32 and a block at a time, on a host that is too small for the model in fp32."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import batchwright
from batchwright.exporting import merging
from batchwright.model.device import hardware
from batchwright.model.files.source import ModelSource
from batchwright.model.weights.loading import auto_class, load_model
from batchwright.model.weights.lora import LoraChoices, add_lora
from support import architectures, tiny, training
from support.heads import HEADS

USUAL = ("qwen2", "gpt2", "t5", "bert")


@pytest.fixture(autouse=True)
def _small_host(monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 1)
    monkeypatch.setattr(merging, "host_memory", lambda: 1, raising=False)


def save_adapter(folder, model_type, **more):
    """A small update to a base in bf16. Gives the model in fp32."""
    objective = HEADS[architectures.ARCHITECTURES[model_type][0]]
    size = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), tiny.VOCABULARY_SIZE)
    architectures.build(model_type, **size).bfloat16().save_pretrained(folder / "base")
    tiny.tokenizer("llama" if objective.generates else "bert").save_pretrained(folder / "base")
    loaded = load_model(ModelSource.open(folder / "base"), objective)
    adapted = add_lora(loaded, objective, LoraChoices(2, more=more)).model.eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 1e-3 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter")
    return objective, adapted


def assert_merged_in_fp32(folder, objective, adapted):
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(auto_class(objective).from_pretrained(folder).state_dict(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in USUAL else (pytest.mark.slow, pytest.mark.exhaustive))
        for name in architectures.ARCHITECTURES
        if name != "marian"  # its positions are made in the type of its weights; any host holds it in fp32
    ],
)
def test_a_small_update_to_weights_in_bf16_is_kept_whole(model_type, tmp_path, monkeypatch):
    objective, adapted = save_adapter(tmp_path, model_type)
    monkeypatch.setattr(merging, "BYTES_PER_FILE", 1, raising=False)
    assert batchwright.export(tmp_path / "adapter", tmp_path / "out").difference < 1e-4
    assert_merged_in_fp32(tmp_path / "out", objective, adapted)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1


@pytest.mark.parametrize(
    "more", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["input_layernorm", "lm_head"]}]
)
def test_so_is_that_of_another_kind_of_adapter(more, tmp_path):
    objective, adapted = save_adapter(tmp_path, "llama", **more)
    batchwright.export(tmp_path / "adapter", tmp_path / "out")
    assert_merged_in_fp32(tmp_path / "out", objective, adapted)


def test_narrow_weights_are_rounded_once_after_the_merge(tmp_path):
    _, adapted = save_adapter(tmp_path, "llama")
    batchwright.export(tmp_path / "adapter", tmp_path / "out", precision="fp16")
    expected = adapted.merge_and_unload().half().state_dict()
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(expected), rtol=0, atol=0)


def test_one_block_at_a_time_is_in_fp32_and_no_card_is_used(tmp_path, monkeypatch):
    save_adapter(tmp_path, "llama")
    layers, widened = [], []
    merge = peft.tuners.lora.Linear.merge

    def watched(tuner, **options):
        layers.append(tuner.base_layer)
        widened.append(sum(layer.weight.dtype == torch.float32 for layer in layers))
        merge(tuner, **options)

    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", watched)
    monkeypatch.setattr(hardware, "detect", lambda **_: pytest.fail("a device was looked for"))
    batchwright.export(tmp_path / "adapter", tmp_path / "out")
    assert widened == [1, 2, 3, 4, 5, 6, 7] * 2


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_an_adapter_over_four_bits_is_merged_with_its_added_tokens(model_type, tmp_path):
    pytest.importorskip("bitsandbytes")
    tokenizer = tiny.tokenizer("llama")
    tokenizer.save_pretrained(tmp_path / "base")
    architectures.build(model_type, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    data = [row | {"completion": " <new> card"} for row in training.rows("llama")]
    options = {"lora": 2, "four_bit": True, "add_tokens": ["<new>"], "max_steps": 2, "learning_rate": 1e-2}
    run, _ = training.train(tmp_path / "base", data, tmp_path / "run", eval_data=data, memory_check=False, **options)
    batchwright.export(run.output_dir, tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_bytes())
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    loss = batchwright.evaluate(merged, data, tokenizer=tmp_path / "out")["loss"]
    assert loss == pytest.approx(run.metrics["eval_loss"], 1e-4)


def test_the_chat_template_gives_the_system_prompt_of_the_run(tiny_folder, tmp_path, prompts_fed):
    system = 'Say "{{ yes }}" to {% raw %},\n\\n always'
    options = {"system": system, "input": "prompt", "target": "completion", "max_steps": 1, "memory_check": False}
    training.train(tiny_folder("llama"), training.rows("llama"), tmp_path / "run", **options)
    batchwright.export(tmp_path / "run", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    question = {"role": "user", "content": "which city"}
    for own in (None, "Be brief."):
        chat = [{"role": "system", "content": own}, question] if own else [question]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert [ids] == prompts_fed(tmp_path / "run", text="which city", system=own)
