"""Before the first step: choose the faster ways, prove each on a real pass, and pay for all that they need just once.

The proof compares the parameters' gradients with those of the way that the layout's probe has granted. All that is
decided here follows from the run's first steps, also in a resumed run.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.batching.grouping import group_examples
from batchwright.batching.layouts import MicroBatch, micro_batch
from batchwright.batching.rounding import SIZES_FOR_GRAPHS, SIZES_FOR_THE_COMPILER
from batchwright.batching.steps import StepSource
from batchwright.errors import brief
from batchwright.example import Example
from batchwright.model.anatomy import blocks
from batchwright.model.comparison import Gradient, gradient_mismatch, rounding
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.fast.acceleration import NO_SECOND_DRAW, Acceleration, Ways, objection
from batchwright.model.fast.compiler import Compiler
from batchwright.model.inspection import jittered
from batchwright.model.kernels.offsets import Offsets
from batchwright.model.patching import dropout_rates, swapped, without_dropout
from batchwright.training.optimizer import LossScale
from batchwright.training.payoff import RunCost
from batchwright.training.step_runner import StepRunner

NEEDS_TILES = "its attention needs tiles"
_PASSES_AHEAD = 128
_MOST_PROVEN_TOKENS = 2048
_SKETCH = 1021
"""A prime, so that it lines up with no matrix's rows."""


def accelerate(runner: StepRunner, steps: StepSource, wanted: Ways | None = None) -> None:
    """Grant the `wanted` ways, or those that the run will earn back, as far as they prove right."""
    engine = runner.engine
    backend = engine.backend
    possible = Ways(
        compiled=runner.ranks.all(backend.compiler is not None) and runner.can_compile,
        replayed=backend.recorder is not None and not engine.settings.engine,
    )
    if possible == Ways() or runner.plan.layout == "padded":
        return
    if wanted is None:
        wanted = _cost(runner, steps).worthwhile(possible)
    compiled = wanted.compiled and possible.compiled
    if compiled and (reason := _objection(runner, replayed=False)):
        runner.observer.notice(f"The model's blocks run uncompiled: {reason}.")
        compiled = False
    replayed = wanted.replayed and possible.replayed
    if replayed and (reason := _objection(runner, replayed=True)):
        runner.observer.notice(f"Passes are not replayed as graphs: {reason}.")
        replayed = False
    compiled = runner.ranks.all(compiled)  # each proof is a collective
    if compiled:
        runner.observer.notice("Compiling the model's blocks, which a run of this length earns back.")
    if compiled or replayed:
        _grant(runner, _proven_group(runner, steps), Ways(compiled, replayed))


def warm_up(runner: StepRunner, steps: StepSource) -> None:
    """Compile every variant and record the sizes of the first steps, so that the steps themselves need not."""
    acceleration = runner.engine.module.acceleration
    if acceleration is None:
        return
    by_size = {_size(batch): batch for batch in _batches_ahead(runner, steps, runner.plan.sizes_per_doubling)[0]}
    batches = sorted(by_size.values(), key=lambda batch: len(batch.stream or ()), reverse=True)
    largest, smallest = batches[0], batches[-1]  # the smallest opens, since the first pass in each mode runs as usual
    if acceleration.compiler:
        with swapped(acceleration, "recorder", None):  # the compiler cannot run during a recording
            runner.rehearse([smallest, largest, smallest])
        acceleration.compiler.is_sealed = True
    if acceleration.recorder:
        opening = [] if acceleration.compiler else [smallest]
        # A graph fits into the memory of a larger one, so each stack's largest comes before its others.
        for_the_decoder = max(batches, key=lambda batch: len(batch.target_stream or ()))
        opening += [] if for_the_decoder is largest else [for_the_decoder]
        runner.rehearse([*opening, *batches])


def _objection(runner: StepRunner, *, replayed: bool) -> str | None:
    module = runner.engine.module
    if module.balancing:
        return "the balancing loss needs each layer's router logits"
    if replayed and (runner.settings.offload_activations or runner.settings.tiled_mlp):
        return "a graph would hold the memory that the run has to save"
    if replayed and runner.settings.gradient_checkpointing and dropout_rates(module):
        return NO_SECOND_DRAW
    return next(filter(None, (objection(stack.core, replayed=replayed) for stack in module.stacks)), None)


def _cost(runner: StepRunner, steps: StepSource) -> RunCost:
    module = runner.engine.module
    batches, steps_seen = _batches_ahead(runner, steps, SIZES_FOR_GRAPHS)
    variants = 1 + bool(dropout_rates(module)) + runner.evaluates
    return RunCost(
        passes=len(batches) * runner.settings.max_steps / steps_seen,
        tokens=sum(batch.computed_tokens for batch in batches) / len(batches),
        sizes=len(set(map(_size, batches))),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        layers=sum(len(blocks(stack.core)) for stack in module.stacks),
        compilations=variants * sum(_kinds_of_block(stack.core) for stack in module.stacks),
        rate=runner.engine.backend.rate,
    )


def _kinds_of_block(core: nn.Module) -> int:
    """Each compiles apart, as does T5's first block, which holds the bias, or one with a window among others."""
    by_weights = {tuple(name for name, _ in block.named_parameters()) for block in blocks(core)}
    return max(len(by_weights), len(set(getattr(getattr(core, "config", None), "layer_types", None) or ())))


def _batches_ahead(runner: StepRunner, steps: StepSource, sizes_per_doubling: int) -> tuple[list[MicroBatch], int]:
    """This rank's passes in the first steps, rounded, and the number of those steps."""
    rounding_runner = replace(runner, plan=replace(runner.plan, sizes_per_doubling=sizes_per_doubling))
    batches: list[MicroBatch] = []
    step = 0
    while step < runner.settings.max_steps and runner.ranks.max(len(batches)) < _PASSES_AHEAD:
        step += 1
        share = rounding_runner.lay_out(steps.stored_examples(step))
        batches += share.batches + share.fillers
    return batches, step


def _size(batch: MicroBatch) -> Hashable:
    streams = (Offsets.of(stream, torch.device("cpu")) for stream in (batch.stream, batch.target_stream) if stream)
    return tuple((each.tokens, each.sequences, each.keys, each.longest) for each in streams)


def _proven_group(runner: StepRunner, steps: StepSource) -> list[Example]:
    """The same on every rank."""
    tokens = min(_MOST_PROVEN_TOKENS, 2 ** int(math.log2(runner.max_tokens)))
    return max(group_examples(steps.stored_examples(1), runner.plan, tokens), key=len)


def _grant(runner: StepRunner, group: list[Example], ways: Ways) -> None:
    engine = runner.engine
    backend = engine.backend
    plan = replace(runner.plan, sizes_per_doubling=SIZES_FOR_GRAPHS if ways.replayed else SIZES_FOR_THE_COMPILER)
    compiler = Compiler(backend.compiler, backend.notify) if ways.compiled and backend.compiler else None
    acceleration = Acceleration(longest=runner.longest, compiler=compiler, adds_in_place=ways.replayed)
    engine.module.accelerate(acceleration)
    if ways.replayed:
        engine.fix_gradients()
    with without_dropout(engine.module):
        proof = _GradientProof(runner, micro_batch(group, runner.plan), micro_batch(group, plan))
        if compiler and (reason := proof.mismatch()):
            compiler.give_up(reason)
        if ways.replayed:
            acceleration.recorder = backend.recorder
            if reason := proof.mismatch():
                engine.module.stop_replaying(reason)
    for stack in engine.module.stacks:
        assert stack.accelerated is not None
        stack.accelerated.forget()
    if runner.ranks.max(len(acceleration.names)):
        runner.plan = replace(
            plan, sizes_per_doubling=SIZES_FOR_GRAPHS if acceleration.recorder else SIZES_FOR_THE_COMPILER
        )
    else:
        engine.module.accelerate(None)


class _GradientProof:
    def __init__(self, runner: StepRunner, plain: MicroBatch, rounded: MicroBatch) -> None:
        self._engine = runner.engine
        self._ranks = runner.ranks
        self._plain = plain
        self._rounded = rounded
        self._step = rounding(self._engine.module, runner.settings.precision)
        self._seeds = iter(range(2**31))
        self._scale = LossScale() if runner.scale else LossScale(1.0)
        self._weight = 1 / plain.computed_tokens
        self._expected = self._gradient(plain)
        while runner.scale and not self._ranks.all(_is_finite(self._expected)) and self._scale.lower():
            self._expected = self._gradient(plain)

    def mismatch(self) -> str | None:
        """Why the ways that are on give another gradient, or None."""
        stacks = [stack.accelerated for stack in self._engine.module.stacks if stack.accelerated]
        found: Gradient = {}
        failure = None
        try:
            if not all(stack.is_fixed for stack in stacks):
                self._gradient(self._rounded)  # the first rounded pass runs as usual
            found = self._gradient(self._rounded)
            if not all(stack.is_fixed for stack in stacks):
                failure = NEEDS_TILES
        except Exception as error:  # a compiler, a driver or an architecture that nobody foresaw can fail in any way
            failure = "there is too little memory" if is_out_of_memory(error) else f"a pass failed ({brief(error)})"
        self._engine.clear_gradients()
        if not self._ranks.all(failure is None):
            return failure or "a pass failed on another process"
        return gradient_mismatch(found, self._expected, self._noisy, self._step, self._ranks.all)

    def _noisy(self) -> Gradient:
        with jittered(self._engine.module.model, self._step / 2, next(self._seeds)).applied():
            return self._gradient(self._plain)

    def _gradient(self, batch: MicroBatch) -> Gradient:
        engine = self._engine
        with engine.accumulating(1):
            engine.accumulate(batch, self._weight, self._scale.value, last=False)
        sketches = dict(zip(engine.trained, map(_sketch, engine.gradients()), strict=True))
        engine.clear_gradients()
        return sketches


def _sketch(gradient: Tensor) -> Tensor:
    """The gradient folded into a few sums, whose relative error is about its own. A copy might not fit."""
    flat = gradient.flatten()
    whole = len(flat) - len(flat) % _SKETCH
    return flat[:whole].view(-1, _SKETCH).sum(0) + functional.pad(flat[whole:], (0, whole + _SKETCH - len(flat)))


def _is_finite(gradient: Gradient) -> bool:
    return bool(torch.stack(list(gradient.values())).isfinite().all())
