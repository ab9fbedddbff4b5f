"""All that depends on the device: its attention kernels, the size of its tiles, and what one more pass costs.

`choose_backend(device)` makes one, and a `ModelWithLoss` holds it as `backend`. To run with other kernels, replace it:

    module.backend = dataclasses.replace(choose_backend(device), kernels=(kernel,))

where `kernel` is an `AttentionKernel`, for instance a subclass of `Tiles`. Every kernel but the last is tried on the
device before it is used, and gives way if it fails. The last is taken on trust, so only the probe stands between it and
a wrong gradient. After some passes, `backend.kernels_in_use` names those that ran.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from batchwright.batching.grouping import CPU_PASS_COST
from batchwright.model.device_memory import is_out_of_memory
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.block_sparse import BlockSparse
from batchwright.model.kernels.sdpa import fused_only
from batchwright.model.kernels.tiles import Tiles
from batchwright.model.kernels.trial import disagreement, kind_of
from batchwright.model.kernels.varlen import EfficientVarlen, FlashVarlen


@dataclass
class KernelHistory:
    """What has become of a back end's kernels, by their names."""

    used: set[str] = field(default_factory=set)
    passed: set[tuple[Any, ...]] = field(default_factory=set)
    """A name, and a kind of call on which that kernel agreed with the safe one."""
    given_up: dict[str, str] = field(default_factory=dict)
    """With the reason."""


def _warn(notice: str) -> None:
    warnings.warn(f"batchwright: {notice}", stacklevel=2)


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The defaults suit a CPU."""

    device: str = "cpu"
    kernels: tuple[AttentionKernel, ...] = (Tiles(),)
    """For the packed and shared layouts, fastest first. A call goes to the first that serves it."""
    has_flash: bool = False
    tile_tokens: int = 128
    tile_waste: float = 0.0
    """The share of idle work that stacking tiles may add. A GPU pays for each call, a CPU for each product."""
    pass_cost: int = CPU_PASS_COST
    """One more forward and backward pass costs about as much as this many tokens."""
    notify: Callable[[str], None] = _warn
    history: KernelHistory = field(default_factory=KernelHistory)

    @property
    def kernels_in_use(self) -> list[str]:
        return [kernel.name for kernel in self.kernels if kernel.name in self.history.used and self.trusts(kernel)]

    @property
    def safe_kernel(self) -> AttentionKernel:
        return self.kernels[-1]

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host is free while the device works."""
        return self.device != "cpu"

    def fuses(self, dropout: float) -> bool:
        """Whether `scaled_dot_product_attention` can train here without keeping a number for each score."""
        return self.device == "cuda" or (self.device == "cpu" and not dropout)

    def running(self) -> AbstractContextManager[None]:
        """To surround every forward pass, in any layout and in generation."""
        return fused_only(has_flash=self.has_flash) if self.device == "cuda" else nullcontext()

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        states, chosen = (query, key, value), call.mask.kernel_of_layer
        # Gradient checkpointing must repeat a layer with the same kernel, even one that has been given up since.
        if id(call.module) in chosen:
            return chosen[id(call.module)].attend(call, *states)
        kernel, output = self._first_that_works(call, states)
        chosen[id(call.module)] = kernel
        self.history.used.add(kernel.name)
        return output

    def _first_that_works(self, call: AttentionCall, states: tuple[Tensor, ...]) -> tuple[AttentionKernel, Tensor]:
        for kernel in self.kernels[:-1]:
            if self.trusts(kernel) and kernel.serves(call, *states):
                with self.giving_up_on_failure(kernel, "forward"):
                    if self._passes_trial(kernel, call, states):
                        return kernel, kernel.attend(call, *states)
        return self.safe_kernel, self.safe_kernel.attend(call, *states)

    def _passes_trial(self, kernel: AttentionKernel, call: AttentionCall, states: tuple[Tensor, ...]) -> bool:
        if (trial := (kernel.name, *kind_of(call, *states))) not in self.history.passed:
            if reason := disagreement(kernel, call, states):
                self.give_up(kernel, reason)
            self.history.passed.add(trial)
        return self.trusts(kernel)

    def trusts(self, kernel: AttentionKernel) -> bool:
        return kernel.name not in self.history.given_up

    def give_up(self, kernel: AttentionKernel, reason: str) -> None:
        if self.trusts(kernel):
            self.history.given_up[kernel.name] = reason
            successor = next(filter(self.trusts, self.kernels), self.safe_kernel)
            self.notify(f"Using {successor.name}, not {kernel.name}: {reason}.")

    @contextmanager
    def giving_up_on_failure(self, kernel: AttentionKernel, direction: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a compiler, a driver or a card that nobody foresaw can fail in any way
            if is_out_of_memory(error):
                raise
            self.give_up(kernel, f"it failed in {direction} ({brief(error)})")


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def choose_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend()
    if device.type != "cuda":
        return Backend(device=device.type, tile_waste=0.5, pass_cost=512)
    return cuda_backend(
        torch.cuda.get_device_capability(device),
        built_with_flash=torch.backends.cuda.is_flash_attention_available(),
        is_nvidia=torch.version.hip is None,
    )


@cache
def default_backend(device: torch.device) -> Backend:
    """For callers that hold none, such as a model that `speed_up` changed and that may move to another device."""
    return choose_backend(device)


def cuda_backend(capability: tuple[int, int], *, built_with_flash: bool, is_nvidia: bool = True) -> Backend:
    """torch's builds for Windows lack flash. AMD's kernels go by the same names, and follow other rules."""
    has_flash = built_with_flash and is_nvidia and capability >= (8, 0)
    kernels: list[AttentionKernel] = [BlockSparse()] if os.environ.get("BATCHWRIGHT_FLEX") == "1" else []
    if has_flash:
        # Only the data-centre cards have the shared memory for the backward pass of the largest heads.
        kernels.append(FlashVarlen(256) if capability in ((8, 0), (9, 0), (10, 0)) else FlashVarlen())
    if is_nvidia:
        kernels.append(EfficientVarlen())
    return Backend(device="cuda", kernels=(*kernels, Tiles()), has_flash=has_flash, tile_waste=0.5, pass_cost=6144)
