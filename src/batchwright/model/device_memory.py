"""Telling that a device has run out of memory, and giving back what its allocator holds in reserve."""

import gc

import torch

# Apple's allocator keeps buffers for every shape that it has seen, in memory that the whole machine shares.
_MPS_RESERVE_SHARE = 0.25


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
    """To be called between passes."""
    if device == "mps":
        reserve = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        if reserve > _MPS_RESERVE_SHARE * torch.mps.recommended_max_memory():
            torch.mps.empty_cache()
