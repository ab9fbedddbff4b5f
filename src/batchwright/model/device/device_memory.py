"""A device's memory: reading it, telling that it has run out, and giving back what its allocator holds in reserve."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch

# Apple's GPU keeps buffers and a compiled graph for every shape that it has seen, in memory that the whole machine
# shares. Its own figures miss some of the graphs, so passes are counted as well.
_MPS_RESERVE_SHARE = 0.25
_MPS_PASSES = 50
_passes = count(1)
_SIGNS = (
    "out of memory",
    "Invalid buffer size",  # Apple's GPU, for one tensor that is too large
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "Cannot allocate memory",  # in mapping a file
    "not enough memory",  # a CPU under Windows
)


@dataclass(frozen=True)
class PassMemory:
    """What a pass takes beyond what is always held: a line through the two largest passes that were made."""

    held: int
    room: float
    tokens: int
    peak: int
    per_token: float
    is_ample: bool = False
    """Whether every pass that the run may make is sure to fit."""

    def peak_at(self, tokens: int) -> float:
        return self.peak + self.per_token * (tokens - self.tokens)

    @property
    def most_tokens(self) -> float:
        return float("inf") if self.is_ample else self.tokens + (self.room - self.peak) / max(1.0, self.per_token)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _SIGNS)


def held_and_free_on_the_card() -> tuple[int, int]:
    """Bytes in this process's tensors, and those that it can still take."""
    held = torch.cuda.memory_allocated()
    return held, torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held


def peak_on_the_card(work: Callable[[], object]) -> int:
    """The most bytes that `work` held at once."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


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
