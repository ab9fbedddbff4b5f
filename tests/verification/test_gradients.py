from dataclasses import replace
from itertools import islice

import pytest
import torch

from batchwright.model.comparison import worst_error
from batchwright.model.cpu import layers
from batchwright.model.fast import graphs
from batchwright.model.fast.acceleration import Ways
from batchwright.model.kernels import varlen
from batchwright.model.kernels.tiles import Tiles
from batchwright.training import preparing
from batchwright.verification.gradients import check_gradients
from batchwright.verification.rows import awkward_step
from batchwright.verification.specimens import built_in_specimens
from support import wrong_kernels
from support.cards import CARDS, an_h100, operators_of

SPECIMENS = {specimen.name: specimen for specimen in built_in_specimens()}


def checks(name="qwen2", precision="fp32", *, lora=False, known=True):
    specimen = SPECIMENS[name]
    return check_gradients(specimen, awkward_step(specimen, 60), "cpu", precision, lora=lora, known=known)


@pytest.mark.parametrize(
    ("name", "precision", "lora", "layouts"),
    [("t5", "fp32", False, 2), ("bert", "fp16", True, 2)],
)
def test_every_layout_passes_with_and_without_checkpointing(name, precision, lora, layouts):
    found = list(checks(name, precision, lora=lora))
    assert [check.failure for check in found] == [None] * 2 * layouts
    assert len({(check.layout_used, check.checkpointing) for check in found}) == 2 * layouts
    assert all(0 < check.error < 2 * check.noise for check in found)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kernel", [wrong_kernels.WrongOnLongRows, wrong_kernels.WrongBackwardOnLongRows])
def test_a_wrong_kernel_that_gets_past_the_probe_fails(monkeypatch, kernel, precision):
    wrong_kernels.put_in(monkeypatch, kernel())
    shared, packed, padded = islice(checks(precision=precision), 3)
    assert shared.layout_used == "shared" and shared.error > shared.allowed
    assert "differs from the plain model's" in shared.failure and packed.failure and padded.failure is None


def test_a_wrong_kernel_that_the_probe_refuses_fails_although_the_gradient_is_right(monkeypatch):
    wrong_kernels.put_in(monkeypatch, wrong_kernels.WrongScale())
    check = next(checks())
    assert check.layout_used == "padded" and check.error < check.allowed
    assert "Using the padded layout" in check.failure


def test_a_kernel_that_crashes_fails_whether_or_not_another_takes_over(monkeypatch):
    wrong_kernels.put_in(monkeypatch, wrong_kernels.Crashing())
    assert "no kernel image" in next(checks()).failure
    wrong_kernels.put_in(monkeypatch, wrong_kernels.Crashing(), Tiles())
    check = next(checks(known=False))
    assert check.error < check.allowed and "no kernel image" in check.failure


def test_a_wrong_cpu_layer_fails_although_the_probe_turns_it_off(monkeypatch):
    monkeypatch.setattr(layers, "_gated_mlp", lambda module, x: module.down_proj(module.up_proj(x)))
    check = next(checks())
    assert check.error < check.allowed and "shortcuts" in check.failure


def test_a_model_that_cannot_run_at_all_fails_with_the_reason():
    broken = replace(SPECIMENS["t5"], config=type(SPECIMENS["t5"].config)(vocab_size=64, d_model=8, num_layers=1))
    (check,) = check_gradients(broken, awkward_step(broken, 60), "cpu", "fp32", lora=False, known=False)
    assert "plain model failed" in check.failure and "decoder_start_token_id" in check.failure


@pytest.mark.parametrize(
    ("card", "precision", "kernel"), [("H100", "bf16", varlen.FlashVarlen), ("T4", "fp16", varlen.EfficientVarlen)]
)
def test_the_kernels_of_a_card_are_reached_and_pass(monkeypatch, card, precision, kernel):
    monkeypatch.setattr(preparing, "choose_backend", lambda _: CARDS[card].backend([]))
    with operators_of(CARDS[card]):
        check = next(checks("gemma3_text", precision, lora=True))
    assert check.failure is None and kernel.name in check.kernels


def test_the_faster_ways_are_checked_and_a_refusal_of_one_fails(monkeypatch):
    def last_check():
        specimen = SPECIMENS["bert"]
        options = {"lora": False, "known": True, "both_ways": False, "faster": Ways(replayed=True)}
        with an_h100(graphs=True):
            return list(check_gradients(specimen, awkward_step(specimen, 60), "cpu", "fp32", **options))[-1]

    check = last_check()
    assert (check.ways, check.failure) == (("replayed graphs",), None) and "replayed graphs" in check.kernels
    monkeypatch.setattr(graphs._FixedCall, "backward", lambda _: None)
    assert "refused a faster way" in last_check().failure


def test_a_fault_in_one_small_tensor_is_not_lost_and_one_with_no_gradient_is_no_fault():
    truth = {"large": torch.ones(1000, 100), "small": torch.ones(4), "none": torch.zeros(4)}
    assert worst_error(truth | {"small": torch.full((4,), 1.5)}, truth) == pytest.approx(0.5)
    assert worst_error(truth | {"none": torch.full((4,), 1e-8)}, truth) < 1e-6
