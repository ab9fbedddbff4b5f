"""The tensors that training steps hold at their peak, against the estimate by which `train` sizes its passes.

The steps are the worst that the estimate allows for: every pass is full, every token is learned, and the second step
holds both the optimizer's moments and an earlier pass's gradients.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import torch

from batchwright.errors import brief
from batchwright.model.device.device_memory import held_and_free_on_the_card, peak_on_the_card, release_memory
from batchwright.model.device.hardware import Hardware
from batchwright.options import Precision
from batchwright.verification.rehearsal import memory_budget, rehearsal, usual_settings
from batchwright.verification.results import MemoryCheck
from batchwright.verification.rows import RowShape, random_steps
from batchwright.verification.specimens import Specimen

PASSES = 2
STEPS = 2
_LOWEST = 0.95
_HIGHEST = 1.15
"""The estimate, as a share of the peak."""
_ROOM_ON_A_CARD = 6 * 2**30
"""For a pass. It is little enough that the measuring, and no fixed limit, decides the size."""
_SECONDS_BETWEEN_READINGS = 0.002


def check_memory(
    specimen: Specimen, length: int, hardware: Hardware, precision: Precision, *, lora: bool, known: bool
) -> MemoryCheck:
    """LoRA comes with checkpointing, as where memory is short. For a `known` model, a high estimate fails too."""
    prompt = length // 2 if specimen.head.has_decoder else 2
    shape = RowShape(rows=1, prompt=(prompt - 1, prompt), answer=(length - prompt, length - prompt)).within(specimen)
    checkpointing = lora and specimen.outline.supports_gradient_checkpointing
    budget = memory_budget(specimen, hardware, shape)
    settings = usual_settings(precision, rows=2**20, steps=STEPS, lora=lora, checkpointing=checkpointing)
    per_pass = max(1, budget.micro_batch_tokens(settings) // shape.longest)
    settings = replace(
        settings,
        batch_size=PASSES * per_pass,
        micro_batch_tokens=per_pass * shape.longest,
        memory_for_passes=_ROOM_ON_A_CARD if budget.is_measured else None,
    )
    steps = random_steps(specimen, replace(shape, rows=settings.batch_size), STEPS)
    check = MemoryCheck(
        lora=lora,
        checkpointing=checkpointing,
        micro_batch_tokens=settings.micro_batch_tokens,
        estimated_bytes=int(budget.tensor_bytes(settings)),
    )
    tokens = 0

    def train() -> None:
        nonlocal check, tokens
        with rehearsal(specimen, specimen.build(hardware.device, settings.weight_dtype(None)), settings, steps) as run:
            if memory := run.runner.memory:
                largest = max(batch.computed_tokens for batch in run.runner.lay_out(steps[0]).batches)
                foreseen = int(memory.held - held_before + memory.peak_at(largest))
                check = replace(check, micro_batch_tokens=run.runner.max_tokens, estimated_bytes=foreseen)
                torch.cuda.reset_peak_memory_stats()  # the measuring itself is no step
            for number in range(STEPS):
                run.step(number + 1)
        tokens = run.runner.max_tokens

    release_memory(hardware.device)
    held_before = held_and_free_on_the_card()[0] if budget.is_measured else 0
    try:
        peak = peak_bytes(hardware.device, train)
    except Exception as error:  # a kernel or a driver can fail in any way, and that is a result
        return replace(check, failure=f"A step failed ({brief(error)}).")
    failure = None
    share = check.estimated_bytes / max(1, peak)
    if tokens < check.micro_batch_tokens:
        failure = "The device ran out of memory in a pass that the estimate said would fit."
    elif share < _LOWEST:
        failure = f"The estimate is {1 - share:.0%} below the peak."
    elif share > _HIGHEST and known and hardware.device != "mps":
        failure = f"The estimate is {share - 1:.0%} above the peak."
    return replace(check, measured_bytes=peak, failure=failure)


def peak_bytes(device: str, work: Callable[[], object]) -> int:
    """The most that torch's allocator held for `work` at once."""
    release_memory(device)
    return {"cuda": peak_on_the_card, "mps": _by_readings, "cpu": _on_the_host}[device](work)


def _on_the_host(work: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces its start and its stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    changes = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return int(max(accumulate(size for _, size in sorted(changes, key=lambda change: change[0]))))


def _by_readings(work: Callable[[], object]) -> int:
    """Apple's allocator keeps no peak, so a short one may be missed."""
    readings = [torch.mps.current_allocated_memory()]
    done = threading.Event()

    def take_readings() -> None:
        while not done.wait(_SECONDS_BETWEEN_READINGS):
            readings.append(torch.mps.current_allocated_memory())

    reader = threading.Thread(target=take_readings, daemon=True)
    reader.start()
    try:
        work()
    finally:
        done.set()
        reader.join()
    return max(readings) - readings[0]
