"""The model and its loss as one module, which is what every engine wraps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright.batching.layouts import MicroBatch
from batchwright.batching.stream import Indices
from batchwright.example import IGNORE
from batchwright.model.anatomy import on_device, stacks, without_adapter
from batchwright.model.backend import Backend, default_backend
from batchwright.model.cpu.layers import use_cpu_kernels
from batchwright.model.head import LogitRule, chunked_cross_entropy
from batchwright.model.inspection import EmbeddingGradient, Inspection
from batchwright.model.patching import Patches
from batchwright.model.stack import StackPass, named_arguments, run_stack
from batchwright.model.state import keep_state, stateful_layers
from batchwright.objectives.base import Objective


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


class ModelWithLoss(nn.Module):
    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective
        self.shortcuts = Shortcuts()
        self.backend: Backend | None = None
        """The probe chooses one for the weights' device, unless one was put here."""
        self._stateful = stateful_layers(model)

    def forward(self, batch: MicroBatch, inspect: bool = False, gradient: bool = False) -> Any:
        """The loss summed over the batch's supervised items, or an `Inspection`, with its gradient if asked."""
        patches = Patches(self.model)
        if not inspect:
            return self._run(batch, patches, poison=False)[0]
        if not gradient:
            return Inspection(*self._run(batch, patches, poison=True))
        with torch.enable_grad():
            watched = EmbeddingGradient(patches, self.model)
            loss, logits = self._run(batch, patches, poison=False)
            return Inspection(loss.detach(), logits.detach(), watched.of(loss))

    def _run(self, batch: MicroBatch, patches: Patches, *, poison: bool) -> tuple[Tensor, Tensor]:
        device = torch.device(batch.device) if batch.device is not None else next(self.parameters()).device
        read, labels = self.objective.supervised(batch.labels)
        targets = on_device(labels, device)
        owners = np.arange(len(labels)) if read is None else read // batch.labels.shape[1]
        weights = None if batch.weights is None else on_device(batch.weights[owners], device)
        select = read is not None and self.shortcuts.select
        chunked: list[Tensor] = []

        keep_state(patches, self._stateful)
        patches.enter((self.backend or default_backend(device)).running)
        self._patch_stacks(patches, batch, read, poison=poison)
        if select and self.shortcuts.chunk:
            self._patch_projection(patches, targets, weights, chunked.append)
        if self.shortcuts.kernels:
            use_cpu_kernels(patches, self.model, device)
        with patches.applied():
            logits = self.model(**self._inputs(batch, device)).logits

        if read is not None:
            logits = logits.flatten(0, 1) if select else logits.flatten(0, 1)[on_device(read, device)]
        if chunked:
            return chunked[0], logits
        losses = self.objective.losses(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets)
        return (losses if weights is None else losses * weights).sum(), logits

    def _inputs(self, batch: MicroBatch, device: torch.device) -> dict[str, Any]:
        model = without_adapter(self.model)
        inputs: dict[str, Any] = {name: on_device(array, device) for name, array in batch.inputs.items()}
        if self.objective.has_decoder:
            inputs["decoder_input_ids"] = _decoder_inputs(model, on_device(batch.labels, device))
        for setting in ("use_cache", "output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(model.config.get_text_config(), setting, False):
                inputs[setting] = False
        return inputs

    def _patch_stacks(self, patches: Patches, batch: MicroBatch, read: Indices | None, *, poison: bool) -> None:
        shortcuts = self.shortcuts
        needed = read
        if read is None:  # a classifier that reads each example's first token; the probe finds out if it does
            rows, width = batch.inputs["input_ids"].shape
            needed = np.arange(rows) * width
        read, needed = read if shortcuts.select else None, needed if shortcuts.skip_last_mlp else None
        if batch.stream is None and read is None and needed is None:
            return

        def patch(stack: Any, **how: Any) -> None:
            each = StackPass(backend=self.backend, **how)
            patches.wrap(
                stack, "forward", lambda run, *args, **kw: run_stack(stack, run, named_arguments(stack, args, kw), each)
            )

        encoder, decoder = stacks(self.model)
        if decoder is None:
            patch(encoder, stream=batch.stream, read=read, needed=needed, poison=poison)
        else:
            patch(encoder, stream=batch.stream)
            patch(decoder, stream=batch.target_stream, memory=batch.stream, read=read)

    def _patch_projection(
        self, patches: Patches, targets: Tensor, weights: Tensor | None, keep: Callable[[Tensor], None]
    ) -> None:
        model = without_adapter(self.model)
        projection = model.get_output_embeddings()

        # Inside the projection's own forward, an engine that shards its weight has gathered it.
        def project(hidden: Tensor) -> Tensor:
            loss = chunked_cross_entropy(hidden.squeeze(0), projection, targets, LogitRule.of(model), weights)
            keep(loss)
            return ramp(len(projection.weight), hidden.device)[None]

        patches.set(projection, "forward", project)


def ramp(size: int, device: torch.device) -> Tensor:
    """[1, size] Stand-in logits, wide enough to show any scale or cap that the model applies after the projection."""
    return torch.linspace(-200, 200, size, device=device)[None]


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return torch.as_tensor(model.prepare_decoder_input_ids_from_labels(labels=labels))
    shifted = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORE, model.config.pad_token_id)
