"""All that depends on the device: its attention kernels, its compiler and graphs, and what one more pass costs.

`choose_backend(device)` makes one, and a `ModelWithLoss` holds it as `backend`. To run with other kernels, replace it:

    module.backend = dataclasses.replace(choose_backend(device), kernels=(kernel,))

where `kernel` is an `AttentionKernel`, for instance a subclass of `Tiles`. Every kernel but the last is tried on the
device before it is used, and gives way if it fails. The last is taken on trust, so only the probe stands between it and
a wrong gradient. After some passes, `backend.kernels_in_use` names those that ran.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from batchwright.batching.grouping import CPU_PASS_COST
from batchwright.errors import brief
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.fast.compiler import can_compile
from batchwright.model.fast.graphs import CudaRecorder, Recorder
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.masks import CallKind, DeviceTraits, Scope
from batchwright.model.kernels.rows import PaddedRows
from batchwright.model.kernels.sdpa import fused_only
from batchwright.model.kernels.tiles import Tiles
from batchwright.model.kernels.trial import disagreement
from batchwright.model.kernels.varlen import EfficientVarlen, FlashVarlen

# Operations a second that one of a card's multiprocessors reaches in a 16-bit training step, from Hopper on and before.
_RATE_ON_HOPPER = 2e12
_RATE_BEFORE = 0.8e12


@dataclass
class KernelHistory:
    """What has become of a back end's kernels, by their names."""

    used: set[str] = field(default_factory=set)
    trials: dict[tuple[str, CallKind], bool] = field(default_factory=dict)
    """Whether it agreed with the safe kernel on that kind of call."""
    given_up: dict[str, str] = field(default_factory=dict)
    """With the reason; for some kind of call, or for all."""
    dropped: set[str] = field(default_factory=set)
    """Those given up for all."""


def _trial(kernel: AttentionKernel, kind: CallKind) -> tuple[str, CallKind]:
    """A trial has no dropout, so one serves for training and for evaluation."""
    return kernel.name, kind._replace(has_dropout=False)


def _warn(notice: str) -> None:
    warnings.warn(f"batchwright: {notice}", stacklevel=2)


@dataclass(frozen=True, kw_only=True)
class Backend(DeviceTraits):
    """The defaults suit a CPU."""

    kernels: tuple[AttentionKernel, ...] = (Tiles(),)
    """For the packed and shared layouts, fastest first. A call goes to the first that serves it."""
    has_flash: bool = False
    pass_cost: int = CPU_PASS_COST
    """One more forward and backward pass costs about as much as this many tokens."""
    compiler: str | None = None
    """torch.compile's back end, where compiled blocks can run."""
    recorder: Recorder | None = None
    """Where passes can be recorded as graphs."""
    rate: float = 1e11
    """Operations a second in a training step, roughly. It is never timed, so that a resumed run plans alike."""
    notify: Callable[[str], None] = _warn
    history: KernelHistory = field(default_factory=KernelHistory)

    @property
    def kernels_in_use(self) -> list[str]:
        return [kernel.name for kernel in self.kernels if kernel.name in self.history.used - self.history.dropped]

    @property
    def safe_kernel(self) -> AttentionKernel:
        return self.kernels[-1]

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host is free while the device works."""
        return self.device != "cpu"

    def running(self) -> AbstractContextManager[None]:
        """To surround every forward pass, in any layout and in generation."""
        return fused_only(has_flash=self.has_flash) if self.device == "cuda" else nullcontext()

    def kernel_for(self, call: AttentionCall, kind: CallKind) -> AttentionKernel:
        """The kernel for one call. A kernel is tried before its first call of each kind."""
        call.mask.scope.kinds.add(kind)
        for kernel in self._candidates(kind):
            if _trial(kernel, kind) not in self.history.trials:
                self._try(kernel, call, kind)
            if self.history.trials[_trial(kernel, kind)]:
                break
        kernel = self.first_trusted(kind)
        if not kernel.has_room(kind, call.mask.scope):
            kernel = self.safe_kernel
        self.history.used.add(kernel.name)
        return kernel

    def first_trusted(self, kind: CallKind) -> AttentionKernel:
        passed = (kernel for kernel in self._candidates(kind) if self.history.trials.get(_trial(kernel, kind)))
        return next(passed, self.safe_kernel)

    def drop_faster_kernels(self, reason: str) -> bool:
        """Leave only the safe kernel. False if no other one had run."""
        faster = [name for name in self.kernels_in_use if name != self.safe_kernel.name]
        if faster:
            self.history.dropped.update(kernel.name for kernel in self.kernels[:-1])
            self.history.given_up.update(dict.fromkeys(faster, reason))
            self.notify(f"Using {self.safe_kernel.name}, not {' or '.join(faster)}: {reason}.")
        return bool(faster)

    def _candidates(self, kind: CallKind) -> Iterator[AttentionKernel]:
        return (each for each in self.kernels[:-1] if each.name not in self.history.dropped and each.serves(kind))

    def _try(self, kernel: AttentionKernel, call: AttentionCall, kind: CallKind) -> None:
        try:
            reason = disagreement(kernel, self.safe_kernel, call, kind)
        except Exception as error:  # a driver or a card that nobody foresaw can fail in any way
            if is_out_of_memory(error):
                raise
            reason = f"it failed ({brief(error)})"
        self.history.trials[_trial(kernel, kind)] = reason is None
        if reason is not None and kernel.name not in self.history.given_up:
            self.history.given_up[kernel.name] = reason
            untried = (each for each in self._candidates(kind) if self.history.trials.get(_trial(each, kind), True))
            self.notify(f"Using {next(untried, self.safe_kernel).name}, not {kernel.name}: {reason}.")


@dataclass(kw_only=True)
class StackScope(Scope):
    """A pass through a model's stack, in which each call's kernel is still to be chosen."""

    backend: Backend
    kernels: dict[CallKind, AttentionKernel] | None = None
    """Where they are fixed beforehand. Otherwise the back end chooses at each call."""

    def kernel_for(self, call: AttentionCall, kind: CallKind) -> AttentionKernel:
        return self.backend.kernel_for(call, kind) if self.kernels is None else self.kernels[kind]


def choose_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend()
    if device.type != "cuda":
        return Backend(device=device.type, tile_waste=0.5, pass_cost=512)
    card = torch.cuda.get_device_properties(device)
    backend = cuda_backend(
        (card.major, card.minor),
        built_with_flash=torch.backends.cuda.is_flash_attention_available(),
        is_nvidia=torch.version.hip is None,
    )
    return replace(
        backend,
        compiler="inductor" if can_compile((card.major, card.minor)) else None,
        recorder=CudaRecorder(device),
        rate=card.multi_processor_count * (_RATE_ON_HOPPER if card.major in (9, 10) else _RATE_BEFORE),
    )


@cache
def default_backend(device: torch.device) -> Backend:
    """For callers that hold none, such as a model that `speed_up` changed and that may move to another device."""
    return choose_backend(device)


def cuda_backend(capability: tuple[int, int], *, built_with_flash: bool, is_nvidia: bool = True) -> Backend:
    """torch's builds for Windows lack flash. AMD's kernels go by the same names, and follow other rules."""
    has_flash = built_with_flash and is_nvidia and capability >= (8, 0)
    kernels: list[AttentionKernel] = []
    if has_flash:
        # Only the data-centre cards have the shared memory for the backward pass of the largest heads.
        kernels.append(FlashVarlen(256) if capability in ((8, 0), (9, 0), (10, 0)) else FlashVarlen())
    if is_nvidia:
        kernels += [EfficientVarlen(), PaddedRows()]
    return Backend(device="cuda", kernels=(*kernels, Tiles()), has_flash=has_flash, tile_waste=0.5, pass_cost=6144)
