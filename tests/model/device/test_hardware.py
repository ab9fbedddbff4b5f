import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from batchwright import BatchwrightError
from batchwright.model.device import hardware
from batchwright.options import ScaleOptions
from batchwright.training import ranks
from batchwright.training.options import choose_engine
from batchwright.training.ranks import Ranks

GIB = 2**30


@pytest.fixture
def cards(monkeypatch):
    """`cards(7, 8)`: pretend to see GPUs of these generations."""

    def pretend(*generations):
        properties = [
            SimpleNamespace(name="card", major=major, minor=0, total_memory=16 * GIB) for major in generations
        ]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(generations))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(generations))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_90", "compute_90"])
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)

    return pretend


def precision(requested="auto", model_type="llama"):
    return hardware.choose_precision(
        requested, hardware.detect(distributed=True), SimpleNamespace(model_type=model_type)
    )


@pytest.mark.parametrize(
    ("generations", "model_type", "expected"),
    [
        ((), "llama", "fp32"),
        ((6,), "llama", "fp32"),
        ((7,), "llama", "fp16"),
        ((7,), "t5", "fp32"),
        ((7,), "gemma3_text", "fp32"),
        ((8,), "t5", "bf16"),
        ((9, 7), "llama", "fp16"),
    ],
)
def test_auto_precision_follows_the_oldest_card(cards, generations, model_type, expected):
    cards(*generations)
    assert precision(model_type=model_type) == expected


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_on_a_cpu_follows_its_instructions(cards, monkeypatch, native, expected):
    cards()
    monkeypatch.delenv("BATCHWRIGHT_CPU_BF16")
    monkeypatch.setattr(hardware.upstream, "has_avx512_bf16", lambda: native)
    assert precision() == expected


def test_bf16_is_refused_on_a_card_that_would_emulate_it(cards):
    cards(7)
    with pytest.raises(BatchwrightError, match="no native bf16"):
        precision("bf16")


def test_a_card_that_this_build_has_no_kernels_for_is_refused_with_one_that_has(cards, monkeypatch):
    cards(8, 7)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    with pytest.raises(BatchwrightError, match=r"(?s)no kernels for a card as old.*cu126"):
        precision()
    cards(8, 12)
    assert precision() == "bf16"


def test_an_apple_gpu_is_used_by_one_process_in_fp32(cards, monkeypatch):
    cards()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: GIB)
    found = hardware.detect(distributed=False)
    assert (found.device, hardware.choose_precision("auto", found, None)) == ("mps", "fp32")
    assert hardware.detect(distributed=True).device == "cpu"


@pytest.mark.parametrize(
    ("has_driver", "built_for", "environment", "said"),
    [
        (True, None, {}, "built without CUDA. To use the card, run: pip install"),
        (True, "13.0", {}, "at least 13.0"),
        (False, None, {}, None),
        (True, None, {"ACCELERATE_USE_CPU": "1"}, None),
        (True, "13.0", {"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_a_card_that_torch_cannot_see_is_pointed_out(cards, monkeypatch, has_driver, built_for, environment, said):
    cards()
    monkeypatch.setattr(hardware.os, "environ", environment)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: has_driver and name == "nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", built_for)
    notices = hardware.detect(distributed=True).notices
    assert said in notices[0] if said else not notices


def test_the_readme_installs_the_build_that_the_notice_names():
    assert hardware.CUDA_BUILDS in (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_two_cards_meet_through_gloo_where_there_is_no_nccl(cards, monkeypatch, has_nccl, backend):
    cards(8, 8)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(ranks, "_claim_gpu", lambda _: None)
    with (
        mock.patch.dict(os.environ, RANK="1", LOCAL_RANK="1", WORLD_SIZE="2"),
        mock.patch.object(ranks, "dist") as distributed,
    ):
        distributed.is_initialized.return_value = False
        ranks.join.__wrapped__()
    assert distributed.init_process_group.call_args.args[0] == backend


def test_every_visible_gpu_gets_a_process_by_default(cards, monkeypatch):
    cards(8, 8, 8)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert choose_engine(ScaleOptions(), Ranks()).processes == 1  # as on Windows, where gloo crashes on a card
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    chosen = choose_engine(ScaleOptions(), Ranks())
    assert (chosen.processes, chosen.engine) == (3, "ddp")
    assert choose_engine(ScaleOptions(processes=1), Ranks()).engine is None
    with pytest.raises(BatchwrightError, match="4 processes on this machine, but only 3"):
        choose_engine(ScaleOptions(processes=4), Ranks())


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "900", "a/memory.stat": "anon 200\nfile 600"}, [700]),
        ("0::/", {"memory.max": "500\n"}, [500]),
        (
            "3:cpu:/x\n4:memory:/docker/1",
            {"memory/memory.limit_in_bytes": "800", "memory/memory.stat": "total_rss 50"},
            [750],
        ),
        ("", {}, []),
    ],
)
def test_container_limits_are_found_at_every_level(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.cgroup_headroom(tmp_path, tmp_path / "membership") == expected
