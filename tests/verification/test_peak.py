import threading
from unittest import mock

import pytest
import torch

from batchwright.model.device import hardware
from batchwright.training.memory import MemoryBudget
from batchwright.verification import peak
from batchwright.verification.specimens import built_in_specimens


@pytest.mark.parametrize(
    ("factor", "known", "failure"), [(0.8, False, "below the peak"), (1.3, True, "above the peak"), (1.3, False, None)]
)
def test_an_estimate_fails_if_it_is_low_or_high_for_a_built_in_model(monkeypatch, factor, known, failure):
    estimate, machine = MemoryBudget.tensor_bytes, hardware.detect(distributed=False)
    monkeypatch.setattr(MemoryBudget, "micro_batch_tokens", lambda *_: 256)
    monkeypatch.setattr(MemoryBudget, "tensor_bytes", lambda *given: factor * estimate(*given))
    check = peak.check_memory(built_in_specimens()[0], 64, machine, "fp32", lora=False, known=known)
    assert failure in check.failure if failure else check.failure is None


def test_the_peak_on_the_host_is_what_was_held_at_once():
    def work():
        held = torch.ones(1000)
        for size in (500, 3000, 500):
            torch.empty(size)
        return held

    assert peak.peak_bytes("cpu", work) == pytest.approx(4 * 4000, abs=64)


def test_a_card_is_asked_for_its_own_peak_above_what_it_held_before():
    with mock.patch.object(torch, "cuda") as card:
        card.memory_allocated.return_value, card.max_memory_allocated.return_value = 10, 75
        assert peak.peak_bytes("cuda", card.work) == 65
    order = ["empty_cache", "memory_allocated", "reset_peak_memory_stats", "work", "max_memory_allocated"]
    assert [call[0] for call in card.method_calls] == order


def test_an_apple_gpu_is_read_while_it_works():
    readings, seen = iter([10, 30, 90]), threading.Event()
    with mock.patch.object(torch, "mps") as device:
        device.current_allocated_memory = lambda: next(readings, None) or seen.set() or 20
        assert peak.peak_bytes("mps", seen.wait) == 80
