"""Record a function of tensors once for each size, and replay it: the host then launches one graph, not each kernel.

A graph reads and writes fixed addresses. So inputs are copied into fixed buffers, results are copied out of them, and
parameters' gradients are added to `grad` tensors that must stay where they are. Forward and backward are two graphs, so
that anything may run between them. All sizes share one pool of memory, since only one of them is ever between the two.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from batchwright.model import upstream
from batchwright.model.anatomy import without_autocast

Replay = Callable[[], None]

_MOST_GRAPHS = 256


class Recorder(Protocol):
    def queue(self) -> AbstractContextManager[None]:
        """To surround all work that shares tensors with a graph."""

    def refusing_host_reads(self) -> AbstractContextManager[None]:
        """Inside, a read by the host raises an error. In a recording it would also spoil the device's state."""

    def new_pool(self) -> object: ...

    def record(self, work: Callable[[], None], pool: object) -> Replay:
        """`work` is not carried out."""


@dataclass(frozen=True)
class CudaRecorder:
    device: torch.device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def queue(self) -> Iterator[None]:
        """The default stream cannot be recorded, and autograd would return to it for any node that was made there."""
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextmanager
    def refusing_host_reads(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def new_pool(self) -> object:
        torch.cuda.empty_cache()  # a pool cannot draw on what the allocator keeps for others
        return torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], None], pool: Any) -> Replay:
        """Not through `torch.cuda.graph`, which waits for the card and empties its caches for every recording."""
        graph = torch.cuda.CUDAGraph()
        with _nothing_shared_with_other_graphs(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay


@contextmanager
def _nothing_shared_with_other_graphs() -> Iterator[None]:
    """To surround a recording, during which no old graph may be freed.

    Freeing one also frees cuBLAS's workspace for its stream, in torch 2.13. So each takes its own from its pool.
    """
    collects = gc.isenabled()
    gc.disable()
    upstream.release_cublas_workspaces()
    try:
        yield
    finally:
        upstream.release_cublas_workspaces()
        if collects:
            gc.enable()


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """A graph must cast the weights itself, or it would go on using those that it was recorded with."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]
    output: Tensor
    forward: Replay
    grad_output: Tensor
    grad_inputs: list[Tensor | None]
    backward: Replay | None


class Graphs:
    """The graphs of one function, which may depend on nothing that changes but its tensors and its `mode`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._warm: set[Hashable] = set()
        self._largest = 0
        self._anchor = torch.zeros((), requires_grad=True)
        """Ties the output to autograd where no input does, as with token ids."""
        self.awaited: object = None
        """The call whose activations the pool holds."""
        self.clear()

    def __len__(self) -> int:
        return len(self._recordings)

    def __call__(self, function: Callable[..., Tensor], *arguments: object, mode: Hashable, size: int) -> Tensor:
        """`function(*arguments)`. Tensors may lie in tuples and dicts. The call's memory grows with `size`."""
        learns = torch.is_grad_enabled()
        tensors = upstream.tensors_in(arguments)
        key = mode, learns, tuple((each.shape, each.dtype, each.requires_grad) for each in tensors)
        if key not in self._recordings:
            # Smaller graphs fit into what a larger one has freed in the pool, but not the other way round.
            if size > self._largest or len(self) >= _MOST_GRAPHS:
                self._largest = max(size, self._largest)
                self.clear()
            self._recordings[key] = self._record(_FixedCall(function, arguments, self._buffer), (mode, learns))
        recording = self._recordings[key]
        if learns:
            return torch.as_tensor(_Replayed.apply(self, recording, self._anchor, *tensors))
        return self.replay_forward(recording, tensors)

    def replay_forward(self, recording: _Recording, tensors: Sequence[Tensor]) -> Tensor:
        for fixed, given in zip(recording.inputs, tensors, strict=True):
            fixed.copy_(given)
        recording.forward()
        self.awaited = object()
        return recording.output.clone()

    def clear(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._pool: object = None

    def _record(self, call: "_FixedCall", mode: Hashable) -> _Recording:
        if mode not in self._warm:
            self._warm_up(call)
            self._warm.add(mode)
        if self._pool is None:
            self._pool = self._recorder.new_pool()
        forward = self._recorder.record(call.forward, self._pool)
        backward = self._recorder.record(call.backward, self._pool) if call.has_backward else None
        return _Recording(call.inputs, call.output, forward, call.grad_output, call.grad_inputs, backward)

    def _warm_up(self, call: "_FixedCall") -> None:
        """Libraries set themselves up in the first run. The second must not read from the device."""
        device = call.inputs[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for guard in (nullcontext, self._recorder.refusing_host_reads):
                with guard():
                    call.forward()
                    if call.has_backward:
                        call.grad_output.zero_()  # so that nothing is added to any gradient
                        call.backward()

    def _buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Fixed memory of that shape, which all sizes share. It is no view, whose base the compiler would look at."""
        key = name, like.dtype
        if key not in self._buffers or len(self._buffers[key]) < like.numel():
            self._buffers[key] = like.new_empty(like.numel())
        return self._buffers[key][: like.numel()].view(like.shape).data


class _FixedCall:
    """One call of a function, from fixed buffers to fixed buffers."""

    output: Tensor
    grad_output: Tensor

    def __init__(
        self,
        function: Callable[..., Tensor],
        arguments: tuple[object, ...],
        buffer: Callable[[Hashable, Tensor], Tensor],
    ) -> None:
        self._function = function
        self._arguments = arguments
        self._buffer = buffer
        given = upstream.tensors_in(arguments)
        self.inputs = [buffer(("input", number), each).copy_(each.detach()) for number, each in enumerate(given)]
        self.grad_inputs = [
            buffer(("gradient", number), each) if each.requires_grad else None for number, each in enumerate(given)
        ]
        self.has_backward = False

    def forward(self) -> None:
        pairs = zip(self.inputs, self.grad_inputs, strict=True)
        self._leaves = [fixed.detach().requires_grad_(gradient is not None) for fixed, gradient in pairs]
        remaining = iter(self._leaves)
        self._result = self._function(*upstream.map_tensors(lambda _: next(remaining), self._arguments))
        self.has_backward = self._result.requires_grad
        self.output = self._buffer("output", self._result).copy_(self._result.detach())
        self.grad_output = self._buffer("grad_output", self._result) if self.has_backward else self.output

    def backward(self) -> None:
        with without_autocast(self.output.device):
            self._result.backward(self.grad_output)
        for leaf, fixed in zip(self._leaves, self.grad_inputs, strict=True):
            if fixed is not None:
                fixed.copy_(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs, recording: _Recording, _anchor: Tensor, *tensors: Tensor) -> Tensor:
        output = graphs.replay_forward(recording, tensors)
        ctx.graphs = graphs
        ctx.recording = recording
        ctx.call = graphs.awaited
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        recording: _Recording = ctx.recording
        if recording.backward is None:
            return (None,) * (3 + len(recording.inputs))
        if ctx.graphs.awaited is not ctx.call:
            raise RuntimeError("Another pass has overwritten the activations that this backward pass needs.")
        recording.grad_output.copy_(grad_output)
        recording.backward()
        ctx.graphs.awaited = None
        return None, None, None, *(None if each is None else each.clone() for each in recording.grad_inputs)
