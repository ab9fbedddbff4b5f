import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from batchwright import BatchwrightError
from batchwright.model import hardware
from batchwright.model.size import measure
from batchwright.model.source import ModelSource
from batchwright.objectives import OBJECTIVES
from batchwright.training.memory import MemoryBudget, footprint
from support import tiny, training

GIB = 2**30
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def size_of(**config):
    """Llama 2's sizes; with no arguments, the 7B model's."""
    info = ModelSource(name="", config=transformers.LlamaConfig(**config), tokenizer=None)
    return measure(info, OBJECTIVES["causal"])


@pytest.fixture(scope="module")
def seven_billion():
    return size_of()


@pytest.fixture(scope="module")
def settings(model, data, tmp_path_factory):
    from batchwright.training.run import Settings

    result, _ = training.train(model("llama"), data("llama"), tmp_path_factory.mktemp("run"), max_steps=1)
    return replace(Settings(**result.settings), precision="bf16", batch_size=16)


def budget(size, gibibytes, longest=1024):
    card = hardware.Hardware(device="cuda", name="card", device_memory=gibibytes * GIB, host_memory=32 * GIB)
    return MemoryBudget(size=size, hardware=card, local_processes=1, longest=longest)


def test_a_run_that_cannot_fit_stops_before_weights_are_read(tmp_path, data, out, monkeypatch):
    transformers.LlamaConfig().save_pretrained(tmp_path / "large")  # 7B parameters, and no weights
    tiny.tokenizer("llama").save_pretrained(tmp_path / "large")
    monkeypatch.setattr(hardware, "cgroup_headroom", lambda: [30 * GIB])
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    with pytest.raises(
        BatchwrightError, match=r"(?s)needs about 10\d\.\d GiB.* 30\.0 GiB are free.*fit with.*--lora 16"
    ):
        training.train(str(tmp_path / "large"), data("llama"), out)
    with pytest.raises(BatchwrightError, match="Cannot load"):
        training.train(str(tmp_path / "large"), data("llama"), out, memory_check=False)


def test_only_changes_that_would_fit_are_offered(seven_billion, settings):
    with pytest.raises(BatchwrightError) as refusal:
        budget(seven_billion, 10).refuse_unless_it_fits(settings)
    assert re.findall(r"\n  (.*)", refusal.value.cure) == ["--lora 16 --four-bit --gradient-checkpointing"]


def test_a_micro_batch_that_is_too_large_is_the_only_thing_to_change(seven_billion, settings):
    adapted, card = replace(settings, lora=16, micro_batch_tokens=16384), budget(seven_billion, 40)
    with pytest.raises(BatchwrightError) as refusal:
        card.refuse_unless_it_fits(adapted)
    (tokens,) = re.findall(r"\n  --micro-batch-tokens (\d+)\n--no", refusal.value.cure)
    card.refuse_unless_it_fits(replace(adapted, micro_batch_tokens=int(tokens)))


def test_more_memory_and_checkpointing_allow_larger_micro_batches(seven_billion, settings):
    adapted = replace(settings, lora=16)
    small, large = (budget(seven_billion, gibibytes).micro_batch_tokens(adapted) for gibibytes in (24, 80))
    assert small < large < budget(seven_billion, 80).micro_batch_tokens(replace(adapted, gradient_checkpointing=True))


def test_the_manuals_table_of_memory_is_what_the_estimate_gives(seven_billion, settings):
    manual = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text(encoding="utf-8")
    rows = {
        "`--engine ddp`": {"engine": "ddp"},
        "`--engine fsdp`": {"engine": "fsdp"},
        **{f"`--zero-stage {stage}`": {"engine": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
        **{f"`--zero-stage {s} --offload`": {"engine": "deepspeed", "zero_stage": s, "offload": True} for s in (2, 3)},
        "`--lora 16`": {"engine": "ddp", "lora": 16},
        "`--lora 16 --four-bit`": {"engine": "ddp", "lora": 16, "four_bit": True},
        "`--lora 16 --engine fsdp`": {"engine": "fsdp", "lora": 16},
    }
    sizes = {8: seven_billion, 32: size_of(**LLAMA_70B)}
    for flags, changes in rows.items():
        held = [footprint(size, replace(settings, processes=count, **changes)) for count, size in sizes.items()]
        cells = [
            f"{each.device / GIB:,.1f}" + (f" + {each.host / GIB:,.1f} host" if each.host else "") for each in held
        ]
        assert re.search(rf"\| {flags} \|[^|]*\| {re.escape(' | '.join(cells))} \|", manual), (flags, cells)
