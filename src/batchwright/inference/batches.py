"""Sequences of unequal length as batches, and the test that a batch gave what its rows would alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchwright.modeling.cpu.allocator import keep_freed_memory
from batchwright.modeling.cpu.dispatch import use_cpu_kernels
from batchwright.modeling.patching import Patches

Ids = list[int]
Result = TypeVar("Result")
Notify = Callable[[str], None]

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 8e-2}
# A batch ends where its next row would be mostly padding.
_LEAST_FILL, _FREE_PADDING = 0.6, 8


@dataclass(frozen=True)
class Budget:
    rows: int = 64
    pass_tokens: int = 2048
    """In one forward pass over whole sequences."""
    cache_bytes: int = 2**30
    """For the keys and values of a batch that is being generated."""


def by_length(lengths: Sequence[int], rows: int, tokens: int, *, growth: int = 0) -> list[list[int]]:
    """Indices, longest first, so that a lack of memory shows at once. Each row will grow by up to `growth` tokens."""
    batches: list[list[int]] = []
    width = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index] + growth
        has_room = batches and len(batches[-1]) < rows and (len(batches[-1]) + 1) * width <= tokens
        if has_room and length + _FREE_PADDING >= _LEAST_FILL * width:
            batches[-1].append(index)
        else:
            batches.append([index])
            width = length
    return batches


def padded(rows: Sequence[Ids], fill: int, device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """[B, L] ids and attention mask. The mask follows the lengths, so `fill` may be a token of the text."""
    width = max(map(len, rows))

    def pad(row: Ids, value: int) -> Ids:
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    ids, mask = [pad(row, fill) for row in rows], [pad([1] * len(row), 0) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def pad_id(model: Any) -> int:
    configured = getattr(model.config.get_text_config(), "pad_token_id", None)
    return configured if isinstance(configured, int) and configured >= 0 else 0


def halving(run: Callable[[list[int]], list[Result]], batch: list[int]) -> list[Result]:
    """`run(batch)`, in halves if the device runs out of memory."""
    try:
        return run(batch)
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
    middle = len(batch) // 2
    return halving(run, batch[:middle]) + halving(run, batch[middle:])


def distance(found: Tensor, expected: Tensor) -> float:
    """The worst row's error against the typical row's size."""
    found, expected = found.float().cpu(), expected.float().cpu()
    size = expected.square().sum(-1).mean().sqrt().clamp(min=1e-2)
    return float((found - expected).norm(dim=-1).max() / size)


def tolerance(model: Any) -> float:
    rounded = getattr(model, "is_quantized", False) or torch.get_float32_matmul_precision() != "highest"
    return max(_TOLERANCES.get(model.dtype, 1e-4), 2e-2 if rounded else 0)


@contextmanager
def fast_kernels(model: Any) -> Iterator[None]:
    patches = Patches(model)
    use_cpu_kernels(patches, model, model.device)
    if model.device.type == "cpu":
        patches.enter(keep_freed_memory)
    with patches.applied():
        yield
