import subprocess
import sys

import pytest
import torch

from batchwright.model.comparison import gradient_mismatch
from batchwright.model.device.device_memory import is_out_of_memory

EXPECTED = {"large": torch.ones(1000), "small": torch.ones(4)}
BF16 = torch.finfo(torch.bfloat16).eps


def off_by(share):
    return EXPECTED | {"small": EXPECTED["small"] * (1 + share)}


@pytest.mark.parametrize(
    ("error", "noise", "step", "passes"),
    [(0.005, 1, 0, True), (0.02, 1, 0, False), (0.1, 0.05, BF16, True), (0.2, 0.05, BF16, False), (-1, 5, BF16, False)],
)
def test_a_gradient_may_differ_by_three_times_the_noise_and_never_be_missing(error, noise, step, passes):
    assert (gradient_mismatch(off_by(error), EXPECTED, lambda: off_by(noise), step) is None) == passes


def test_tf32_is_known_by_either_of_torchs_switches():
    """In a process of its own, since torch remembers which switch was used."""
    program = """
import torch
from batchwright.model.comparison import rounding_of
def step():
    return rounding_of(torch.float32, torch.device("cuda"))
assert step() == 0
torch.set_float32_matmul_precision("high")
assert step() == 2**-10
torch.set_float32_matmul_precision("highest")
assert step() == 0
torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
assert step() == 2**-10
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("message", ["Invalid buffer size: 20.00 GiB", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when"])
def test_each_devices_words_for_too_little_memory_are_known(message):
    assert is_out_of_memory(RuntimeError(message)) and not is_out_of_memory(RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED"))
