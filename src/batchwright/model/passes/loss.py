"""The model and its loss as one module, which is what every engine wraps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.batching.layouts import MicroBatch
from batchwright.batching.stream import Indices
from batchwright.example import IGNORE
from batchwright.heads import Head
from batchwright.model import upstream
from batchwright.model.anatomy import embeddings, on_device, stacks, width, without_adapter
from batchwright.model.cpu.dispatch import use_cpu_kernels
from batchwright.model.fast.acceleration import AcceleratedStack, Acceleration
from batchwright.model.fast.backend import Backend, default_backend
from batchwright.model.inspection import EmbeddingGradient, Inspection
from batchwright.model.multimodal import language_model, towers
from batchwright.model.passes.accumulation import StepSoFar, embed_in_place
from batchwright.model.passes.balancing import ROUTER_LOGITS, Balancing, holders
from batchwright.model.passes.cross_entropy import (
    FusedSoftmax,
    ItemReader,
    LogitRule,
    Shift,
    chunked_cross_entropy,
    cross_entropies,
    plain_layer,
    read_in_chunks,
)
from batchwright.model.passes.long_examples import offload_activations, run_in_tiles
from batchwright.model.passes.media_inputs import MediaInputs
from batchwright.model.passes.noise import EmbeddingNoise
from batchwright.model.passes.stack import Stack, StackPass, named_arguments
from batchwright.model.passes.state import keep_state, stateful_layers
from batchwright.model.passes.trained_rows import TrainedRows
from batchwright.model.patching import Patches, swapped

if TYPE_CHECKING:
    from batchwright.model_types import Model


_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True, kw_only=True)
class Shortcuts:
    """Work that a model may be spared. All are off until the probe has shown that they change nothing."""

    kernels: bool = False
    """The faster CPU kernels."""
    select: bool = False
    """The head sees supervised positions only."""
    chunk: bool = False
    """The vocabulary projection runs in chunks. Needs `select`."""
    skip_last_mlp: bool = False
    trained_rows: bool = False
    """Rows of the embedding that train alone are looked up alone."""
    boundaries: bool = False
    """The kernels of recurrent layers keep a stream's examples apart."""
    features: bool = False
    """A frozen encoder's output for each image or sound is kept."""
    tile_tokens: int = 0
    """The MLP takes so many tokens at a time, which spares memory; 0 means all."""


class ModelWithLoss(nn.Module):
    def __init__(self, model: Model, head: Head, media: MediaInputs | None = None) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.media = media
        for tower in towers(without_adapter(model)).values() if media else ():
            upstream.install_output_hooks(tower)
        self.width = width(model)
        """Of a token's embedding. An engine may hide that weight's shape later."""
        self.shortcuts = Shortcuts()
        self.backend: Backend | None = None
        """The probe chooses one for the weights' device, unless one was put here."""
        self.balancing: Balancing | None = None
        """Training sets it where the model asks for it."""
        self.label_smoothing = 0.0
        """It holds for the loss that is learned from, and not for scores or the probe."""
        self.noise: EmbeddingNoise | None = None
        """It is added in training mode."""
        self.offloads_activations = False
        self.acceleration: Acceleration | None = None
        self._fused: FusedSoftmax | None = None
        self._stateful = stateful_layers(model)
        self._batch_norms = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORMS)]

    @cached_property
    def stacks(self) -> list[Stack]:
        """The one that reads the input, and for seq2seq the decoder. Images are merged in before it."""
        found = [stack for stack in stacks(self.model) if stack is not None]
        return [Stack(language_model(stack) if self.media else stack) for stack in found]

    @cached_property
    def _trained_rows(self) -> list[TrainedRows]:
        return [rows for layer in embeddings(self.model) if (rows := TrainedRows.of(layer))]

    def accelerate(self, acceleration: Acceleration | None) -> None:
        """From now on, rounded streams take these ways."""
        self.acceleration = acceleration
        self._fused = FusedSoftmax(acceleration.compiler) if acceleration and acceleration.compiler else None
        for stack in self.stacks:
            stack.accelerated = AcceleratedStack(stack.core, acceleration) if acceleration else None

    def stop_replaying(self, reason: str) -> bool:
        """False if it did not."""
        if self.acceleration is None or self.acceleration.recorder is None:
            return False
        assert self.backend is not None
        self.acceleration.recorder = None
        self.drop_graphs()
        self.backend.notify(f"Passes are not replayed as graphs: {reason}.")
        return True

    def drop_graphs(self) -> None:
        """It frees their memory. They are recorded again as they are needed."""
        for stack in self.stacks:
            if stack.accelerated:
                stack.accelerated.graphs.clear()

    def give_way(self, reason: str) -> bool:
        """Give up the fastest way that is still in use, after a pass has failed. False if none is left."""
        if self.stop_replaying(reason):
            return True
        if self.acceleration and self.acceleration.compiler and self.acceleration.compiles:
            self.acceleration.compiler.give_up(reason)
            return True
        return self.backend is not None and self.backend.drop_faster_kernels(reason)

    def forward(
        self,
        batch: MicroBatch,
        inspect: bool = False,
        gradient: bool = False,
        by_example: bool = False,
        step: StepSoFar | None = None,
        choices: bool = False,
        by_item: ItemReader | None = None,
    ) -> Any:
        """The loss summed over the batch's supervised items, or an `Inspection`, with its gradient if asked.

        `by_example` gives each example's own sum, with no weight. It is for passes with no gradient, as are `choices`,
        which gives how often each expert was chosen, and `by_item`, which gives what it reads from the items' logits.
        """
        patches = Patches(self.model)
        if choices or batch.totals:
            return self._run_with_experts(batch, patches, step)
        if not inspect:
            smoothing = 0.0 if by_example else self.label_smoothing
            return self._run(batch, patches, by_example=by_example, by_item=by_item, step=step, smoothing=smoothing)[0]
        if not gradient:
            return Inspection(*self._run(batch, patches, poison=True))
        with torch.enable_grad():
            watched = EmbeddingGradient(patches, self.model)
            loss, logits = self._run(batch, patches)
            return Inspection(loss.detach(), logits.detach(), watched.of(loss))

    def _run_with_experts(self, batch: MicroBatch, patches: Patches, step: StepSoFar | None) -> Tensor:
        """The loss with its part of the balancing loss. Without the step's totals, the experts' choices."""
        assert self.balancing is not None
        router_logits: list[Tensor] = []

        def keep_router_logits(forward: Callable[..., Any], *args: object, **kwargs: object) -> object:
            output = forward(*args, **kwargs | {ROUTER_LOGITS: True})
            router_logits.extend(output.router_logits)
            # The model would take them for a padded batch's. ZeRO-3 brings back one that is only set to None.
            return type(output)(**{name: value for name, value in output.items() if name != "router_logits"})

        patches.wrap(self.stacks[0].module, "forward", keep_router_logits)
        with swapped(self, "shortcuts", replace(self.shortcuts, skip_last_mlp=False)):
            loss, _ = self._run(batch, patches, step=step, smoothing=self.label_smoothing)
        choices, probabilities = self.balancing.usage(router_logits, holders(batch, loss.device))
        totals = batch.totals
        if totals is None:
            return choices
        if totals.choices is not None:
            choices = on_device(totals.choices, loss.device)
        return loss + totals.items * self.balancing.loss(choices, probabilities, totals.tokens)

    def _run(
        self,
        batch: MicroBatch,
        patches: Patches,
        *,
        poison: bool = False,
        by_example: bool = False,
        by_item: ItemReader | None = None,
        step: StepSoFar | None = None,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        device = torch.device(batch.device) if batch.device is not None else next(self.parameters()).device
        read, labels = self.head.supervised(batch.labels)
        targets = on_device(labels, device)
        total = _Total(batch, read, device, by_example, by_item, step)
        select = read is not None and self.shortcuts.select
        is_accelerated = self.acceleration is not None and batch.stream is not None and batch.stream.is_rounded
        chunked: list[Tensor] = []

        keep_state(patches, self._stateful)
        for layer in self._batch_norms:  # a batch's own statistics would make each example depend on the others
            patches.set(layer, "training", False)
        patches.enter((self.backend or default_backend(device)).running)
        noise = self.noise.of(batch, self.width, device) if self.noise and self.training else None
        self._patch_stacks(patches, batch, read, noise, poison=poison)
        if select and self.shortcuts.chunk:
            self._patch_projection(patches, targets, total, smoothing, chunked.append, fuses=is_accelerated)
        if self.shortcuts.kernels and not is_accelerated:
            use_cpu_kernels(patches, self.model, device)
        if step and not is_accelerated:
            embed_in_place(patches, self.model)
        for rows in self._trained_rows if self.shortcuts.trained_rows else ():
            patches.set(rows.layer, "forward", rows.forward)
        for stack in self.stacks:
            if self.shortcuts.tile_tokens:
                run_in_tiles(patches, stack.core, self.shortcuts.tile_tokens)
            if self.offloads_activations:
                offload_activations(patches, stack.module, device)
        if self.offloads_activations and self.acceleration:  # a compiled block may keep `grad` as an activation
            patches.set(self.acceleration, "adds_in_place", False)
        inputs = self._inputs(batch, device)
        mask = inputs["attention_mask"]
        if self.media:
            inputs = self.media.added_to(inputs, batch.media, cached=self.shortcuts.features)
            if self.media.most_of_any_rank and not (batch.media or self.shortcuts.features):
                self.media.keep_step(patches, self.stacks[0].module)
        is_checkpointed = any(stack.accelerated and stack.accelerated.is_checkpointed for stack in self.stacks)
        with patches.in_force() if is_accelerated and not is_checkpointed else patches.applied():
            logits = self.head.read(self.model(**inputs), mask)

        if read is not None:
            logits = logits.flatten(0, 1) if select else logits.flatten(0, 1)[on_device(read, device)]
        if chunked:
            return chunked[0], logits
        exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
        exact = exact if self.head.temperature == 1 else exact / self.head.temperature
        if by_item:
            return by_item(exact, targets), logits
        if smoothing:
            losses = functional.cross_entropy(exact, targets, reduction="none", label_smoothing=smoothing)
        else:
            losses = self.head.losses(exact, targets)
        if shift := total.shift(smoothing):
            losses = losses + shift.losses(exact.gather(1, shift.ids))
        return total.of(losses), logits

    def _inputs(self, batch: MicroBatch, device: torch.device) -> dict[str, Any]:
        model = without_adapter(self.model)
        inputs: dict[str, object] = {name: on_device(array, device) for name, array in batch.inputs.items()}
        if self.head.has_decoder:
            inputs["decoder_input_ids"] = _decoder_inputs(model, on_device(batch.labels, device))
        for setting in ("use_cache", ROUTER_LOGITS, "output_hidden_states", "output_attentions"):
            if getattr(model.config.get_text_config(), setting, False):
                inputs[setting] = False
        return inputs

    def _patch_stacks(
        self, patches: Patches, batch: MicroBatch, read: Indices | None, noise: Tensor | None, *, poison: bool
    ) -> None:
        shortcuts = self.shortcuts
        needed = read
        if read is None:  # a classifier that reads each example's first token; the probe finds out if it does
            rows, width = batch.inputs["input_ids"].shape
            needed = np.arange(rows) * width
        read = read if shortcuts.select else None
        needed = needed if shortcuts.skip_last_mlp else None
        if batch.stream is None and read is None and needed is None and noise is None:
            return

        def patch(stack: Stack, **how: Any) -> None:
            each = StackPass(backend=self.backend, boundaries=shortcuts.boundaries, **how)
            module = stack.module
            patches.wrap(
                module, "forward", lambda run, *args, **kw: stack.run(run, named_arguments(module, args, kw), each)
            )

        if len(self.stacks) == 1:
            patch(self.stacks[0], stream=batch.stream, read=read, needed=needed, noise=noise, poison=poison)
        else:
            if not batch.media:  # an encoder of sound has nothing to pack
                patch(self.stacks[0], stream=batch.stream, noise=noise)
            patch(self.stacks[1], stream=batch.target_stream, memory=batch.stream, read=read)

    def _patch_projection(
        self,
        patches: Patches,
        targets: Tensor,
        total: _Total,
        smoothing: float,
        keep: Callable[[Tensor], None],
        *,
        fuses: bool,
    ) -> None:
        model = without_adapter(self.model)
        projection = model.get_output_embeddings()
        fused = self._fused if fuses and self.acceleration and self.acceleration.compiles else None
        rule = replace(LogitRule.of(model).at_temperature(self.head.temperature), smoothing=smoothing)

        # Inside the projection's own forward, an engine that shards its weight has gathered it.
        def project(hidden: Tensor) -> Tensor:
            keep(total.in_chunks(hidden.squeeze(0), projection, targets, rule, fused))
            return ramp(len(plain_layer(projection).weight), hidden.device)[None]

        patches.set(projection, "forward", project)


class _Total:
    """From the losses of a batch's items to what was asked of the batch."""

    def __init__(
        self,
        batch: MicroBatch,
        read: Indices | None,
        device: torch.device,
        by_example: bool,
        by_item: ItemReader | None,
        step: StepSoFar | None,
    ) -> None:
        self._batch = batch
        self._read = read
        self._device = device
        self._by_example = by_example
        self._by_item = by_item
        self._step = step

    def shift(self, smoothing: float) -> Shift | None:
        """It moves the part of a target that smoothing leaves at the label."""
        if self._batch.shift is None:
            return None
        ids, amounts = self._batch.shift
        return Shift(on_device(ids, self._device), on_device(amounts * (1 - smoothing), self._device))

    def of(self, losses: Tensor) -> Tensor:
        if self._by_example:
            return self._values(losses)
        if self._batch.loss_of_values:
            return torch.as_tensor(self._batch.loss_of_values(self._values(losses)))
        if (weights := self._weights()) is not None:
            return (losses.view(len(losses), -1) * weights.view(len(weights), -1)).sum()
        # A vector has no loss of its own. Its plain sum would be constant after a norm, and give the probe no gradient.
        return losses.sum() if losses.ndim == 1 else (losses * ramp(losses.shape[1], losses.device).cos()).sum()

    def in_chunks(
        self, hidden: Tensor, projection: nn.Module, targets: Tensor, rule: LogitRule, fused: FusedSoftmax | None
    ) -> Tensor:
        """A chunk's gradient is taken with its logits, so weights that follow from the values need the head twice."""
        arguments = hidden, projection, targets, rule
        if self._by_item:
            return read_in_chunks(*arguments, self._by_item)
        if not (self._by_example or self._batch.loss_of_values):
            return chunked_cross_entropy(*arguments, self._weights(), self._step, fused, self.shift(rule.smoothing))
        values = self._values(cross_entropies(*arguments, self._step, fused))
        if self._by_example or not self._batch.loss_of_values:
            return values
        with torch.enable_grad():
            loss = self._batch.loss_of_values(values.requires_grad_())
            (slopes,) = torch.autograd.grad(loss, values)
        weighed = chunked_cross_entropy(*arguments, slopes[on_device(self._owners(), self._device)], self._step, fused)
        return torch.as_tensor(loss.detach() + (weighed - weighed.detach()))

    def _owners(self) -> Indices:
        """Each item's example."""
        labels = self._batch.labels
        return np.arange(len(labels)) if self._read is None else self._read // labels.shape[1]

    def _weights(self) -> Tensor | None:
        weights = self._batch.item_weights
        if self._batch.weights is not None:
            weights = self._batch.weights[self._owners()] * (1 if weights is None else weights)
        return None if weights is None else on_device(weights, self._device)

    def _values(self, losses: Tensor) -> Tensor:
        if self._read is None:
            return losses
        # Not index_add, whose order of summing varies on a GPU.
        spread = losses.new_zeros(self._batch.labels.size).index_copy(0, on_device(self._read, self._device), losses)
        return spread.view(self._batch.labels.shape).sum(1)


def ramp(size: int, device: torch.device) -> Tensor:
    """[1, size] Stand-in logits, wide enough to show any scale or cap that the model applies after the projection."""
    return torch.linspace(-200, 200, size, device=device)[None]


def _decoder_inputs(model: Model, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return torch.as_tensor(model.prepare_decoder_input_ids_from_labels(labels=labels))
    shifted = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORE, model.config.pad_token_id)
