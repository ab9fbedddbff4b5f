from types import SimpleNamespace

import pytest
import transformers

from batchwright.inference.predictor import in_training_precision
from batchwright.model.device.hardware import Hardware
from batchwright.options import InferenceOptions
from support.heads import HEADS

H100 = Hardware(device="cuda", name="H100", device_memory=1, host_memory=1, native_bf16=True, fast_fp16=True)
T4 = Hardware(device="cuda", name="T4", device_memory=1, host_memory=1, fast_fp16=True)
CPU = Hardware(device="cpu", name="CPU", device_memory=1, host_memory=1, native_bf16=True)


@pytest.mark.parametrize(
    ("machine", "objective", "trained", "asked", "expected"),
    [
        (H100, "causal", "bf16", "auto", "bf16"),
        (T4, "causal", "fp16", "auto", "fp16"),
        (H100, "causal", "bf16", "fp32", "fp32"),
        (H100, "causal", "fp32", "auto", "auto"),
        (H100, "causal", None, "auto", "auto"),
        (H100, "prefer", "bf16", "auto", "auto"),
        (H100, "regress", "bf16", "auto", "auto"),
        (T4, "causal", "bf16", "auto", "auto"),
        (CPU, "causal", "bf16", "auto", "auto"),
    ],
)
def test_on_a_card_a_run_writes_in_the_precision_of_its_training(machine, objective, trained, asked, expected):
    record = trained and SimpleNamespace(settings={"precision": trained})
    source = SimpleNamespace(record=record, config=transformers.LlamaConfig())
    options = in_training_precision(InferenceOptions(precision=asked), source, HEADS[objective], machine)
    assert options.precision == expected
