"""The faster ways to run a stack on a rounded stream: compiled blocks, and the whole stack replayed as a graph.

Both need a pass that is tensors only. So the first pass in each mode runs as usual, which shows the kinds of attention
that the stack calls for. From then on their kernels are fixed, and a pass has nothing left to decide.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from batchwright.model import upstream
from batchwright.model.anatomy import blocks, compute_dtype, recurrent_layers
from batchwright.model.fast.adapters import fused_forwards
from batchwright.model.fast.backend import Backend, StackScope
from batchwright.model.fast.compiled_blocks import CompiledBlocks, plain_forward
from batchwright.model.fast.compiler import Compiler
from batchwright.model.fast.graphs import Graphs, Recorder, without_cached_casts
from batchwright.model.fast.linears import accumulating_forwards
from batchwright.model.hooks import outside_hooks
from batchwright.model.kernels.masks import CallKind
from batchwright.model.kernels.offsets import Offsets
from batchwright.model.patching import Patches, dropout_rates, recomputed

Forward = Callable[..., Any]

NO_SECOND_DRAW = "a graph cannot draw a checkpointed block's dropout a second time"


@dataclass(frozen=True)
class Ways:
    compiled: bool = False
    replayed: bool = False

    @classmethod
    def of(cls, backend: Backend) -> "Ways":
        """All that the device has."""
        return cls(backend.compiler is not None, backend.recorder is not None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(compress(("compiled blocks", "replayed graphs"), (self.compiled, self.replayed)))


@dataclass(kw_only=True)
class Acceleration:
    """What a model's stacks need in order to take those ways."""

    longest: int = 0
    """Tokens in the run's longest example, if that is known."""
    compiler: Compiler | None = None
    recorder: Recorder | None = None
    adds_in_place: bool = False
    """Whether linear layers may add to `grad` themselves: in a lone process whose `grad` tensors stay."""

    @property
    def compiles(self) -> bool:
        return self.compiler is not None and self.compiler.failure is None

    @property
    def names(self) -> tuple[str, ...]:
        return Ways(self.compiles, self.recorder is not None).names


@dataclass(frozen=True)
class _Habits:
    """What a stack did in the first pass of a mode."""

    kinds: frozenset[CallKind]
    draws: bool
    """Random numbers, as dropout does."""


def objection(core: nn.Module, *, replayed: bool) -> str | None:
    """Why the blocks cannot be compiled, or the whole core be `replayed`, if that is known beforehand."""
    if not blocks(core):
        return "it has no repeated blocks"
    if recurrent_layers(core):
        return "it has recurrent layers"
    if any("forward" in vars(block) for block in blocks(core)):
        return "another library has replaced its blocks' forward"
    parts = [core] if replayed else [part for block in blocks(core) for part in block.children()]
    hooked = outside_hooks(None) or any(outside_hooks(module) for part in parts for module in part.modules())
    if hooked or (replayed and any(map(upstream.has_hooks, core.parameters()))):
        return "it has hooks, which would no longer be called"
    if replayed and any(name.endswith("layerdrop") for _, name in dropout_rates(core)):
        return "it drops whole layers at random"
    return None


class AcceleratedStack:
    def __init__(self, core: nn.Module, acceleration: Acceleration) -> None:
        """`core` is the stack, or the part of it that holds the blocks."""
        self.acceleration = acceleration
        self.graphs: dict[bool, Graphs] = {}
        """With gradients and without, so that an evaluation's larger passes displace none of training's."""
        self._core = core
        self._blocks = list(dict.fromkeys(blocks(core)))
        self._switches = [module for module in core.modules() if hasattr(module, "gradient_checkpointing")]
        layers = list(dict.fromkeys(layer for block in self._blocks for layer in block.modules()))
        self._adapters = fused_forwards(layers)
        self._linears = accumulating_forwards(layers)
        self._compiled = acceleration.compiler and CompiledBlocks(acceleration.compiler)
        self._habits: dict[Hashable, _Habits] = {}
        self._output_type: Callable[..., Any] = dict

    @property
    def is_checkpointed(self) -> bool:
        return any(module.gradient_checkpointing for module in self._switches)

    @property
    def is_fixed(self) -> bool:
        """Whether some pass has had its kernels fixed."""
        return self._output_type is not dict

    def forget(self) -> None:
        """For when the model has changed in a way that no mode shows, such as its dropout."""
        self._habits.clear()
        self.graphs.clear()

    def fix_kernels(self, scope: StackScope) -> bool:
        """False where this pass must run as usual."""
        habits = self._habits.get(self._mode(scope))
        if habits is None or not scope.stream.is_rounded or not self.acceleration.names:
            return False
        kernels = {kind: scope.backend.first_trusted(kind) for kind in habits.kinds}
        if all(kernel.takes_tensors and kernel.has_room(kind, scope) for kind, kernel in kernels.items()):
            scope.kernels = kernels
        return scope.kernels is not None

    @contextmanager
    def watching(self, scope: StackScope) -> Iterator[None]:
        """To surround a pass that runs as usual."""
        if self._mode(scope) in self._habits or not scope.stream.is_rounded:
            yield
            return
        device = scope.offsets.depth.device
        before = _generator_state(device)
        yield
        draws = not torch.equal(before, _generator_state(device))
        self._habits[self._mode(scope)] = _Habits(frozenset(scope.kinds), draws)

    def run(self, scope: StackScope, forward: Forward, /, *args: object, **kwargs: object) -> Any:
        """`forward` of the core, for a scope whose kernels are fixed."""
        mode = self._mode(scope)
        compute = partial(self._compute, scope, forward, self._habits[mode].draws)
        inputs = args, kwargs, scope.offsets, scope.memory_offsets
        if self.acceleration.recorder is None:
            return compute(*inputs)
        if self._habits[mode].draws and self.is_checkpointed:
            raise NotImplementedError(NO_SECOND_DRAW)
        learns = torch.is_grad_enabled()
        if learns not in self.graphs:
            self.graphs[learns] = Graphs(self.acceleration.recorder)
        states = self.graphs[learns](
            lambda *fixed: compute(*fixed).last_hidden_state, *inputs, mode=mode, size=scope.offsets.tokens
        )
        return self._output_type(last_hidden_state=states)

    def _compute(
        self,
        scope: StackScope,
        forward: Forward,
        draws: bool,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        offsets: Offsets,
        memory_offsets: Offsets | None,
    ) -> Any:
        patches = Patches(self._core)
        patches.set(scope, "offsets", offsets)
        patches.set(scope, "memory_offsets", memory_offsets)
        patches.enter(without_cached_casts)
        for block in self._blocks:
            is_checkpointed = block.training and bool(getattr(block, "gradient_checkpointing", False))
            patches.set(block, "forward", partial(self._run_block, block, is_checkpointed, draws))
        for layer, fused in self._adapters + (self._linears if self.acceleration.adds_in_place else []):
            patches.set(layer, "forward", fused)
        for module in self._switches:
            patches.set(module, "gradient_checkpointing", False)  # it happens outside the compiled block
        if self.acceleration.compiles:
            for tensor in upstream.tensors_in((offsets, memory_offsets)):
                upstream.leave_open(tensor, [0])
        with patches.in_force():
            output = forward(*args, **kwargs)
        self._output_type = type(output)
        return output

    def _run_block(
        self, block: nn.Module, is_checkpointed: bool, draws: bool, /, *args: object, **kwargs: object
    ) -> object:
        function = self._compiled.function_for(block, args, kwargs) if self._compiled else partial(plain_forward, block)
        if is_checkpointed:
            return recomputed(partial(function, **kwargs), *args, draws=draws)
        return function(*args, **kwargs)

    def _mode(self, scope: StackScope) -> Hashable:
        return self._core.training, compute_dtype(scope.offsets.depth), scope.stream.may_share, scope.longest_in_run


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
