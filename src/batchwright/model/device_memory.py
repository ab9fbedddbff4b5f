"""Telling that a device has run out of memory, and giving back what its allocator holds in reserve."""

import gc
from itertools import count

import torch

# Apple's GPU keeps buffers and a compiled graph for every shape that it has seen, in memory that the whole machine
# shares. Its own figures miss some of the graphs, so passes are counted as well.
_MPS_RESERVE_SHARE, _MPS_PASSES = 0.25, 50
_passes = count(1)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")  # MPS; CPU; CPU on Windows
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def release_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
    elif device == "mps":
        torch.mps.empty_cache()


def bound_reserve(device: str) -> None:
    """To be called after every pass."""
    if device == "mps":
        reserve = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if next(_passes) % _MPS_PASSES == 0 or reserve > _MPS_RESERVE_SHARE * torch.mps.recommended_max_memory():
            release_memory(device)
