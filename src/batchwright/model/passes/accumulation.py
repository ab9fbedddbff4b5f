"""What the passes of one step share, where one process holds every weight and gradient whole.

Autograd gives each weight a new gradient in every pass, and then adds it to the old one. The vocabulary's matrices are
so large that this costs time and memory, so the head and the embedding add to `grad` themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from batchwright.model.anatomy import compute_dtype, embeddings
from batchwright.model.fast.linears import takes_gradient_in_place
from batchwright.model.patching import Patches

if TYPE_CHECKING:
    from batchwright.model_types import Model


@dataclass(frozen=True)
class StepSoFar:
    factor: float
    """The caller promises one backward pass, of this factor times the loss."""
    copies: dict[Tensor, Tensor] = field(default_factory=dict)
    """The caller empties it when the weights change."""

    def working_copy(self, weight: Tensor) -> Tensor:
        """In the type that products run in."""
        if not weight.is_leaf:
            return weight.detach().to(compute_dtype(weight))
        if weight not in self.copies:
            self.copies[weight] = weight.detach().to(compute_dtype(weight))
        return self.copies[weight]


def gradient_so_far(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def embed_in_place(patches: Patches, model: Model) -> None:
    """On a CPU only: on a GPU, `index_add_` sums in an order that varies."""
    for layer in embeddings(model):
        plain = type(layer) is nn.Embedding and not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse)
        if plain and layer.weight.is_cpu and takes_gradient_in_place(layer.weight):
            patches.wrap(layer, "forward", partial(_embed, layer))


def _embed(layer: nn.Embedding, run: Callable[[Tensor], Tensor], input: Tensor) -> object:
    return _Embedded.apply(layer.weight, layer, run, input)


class _Embedded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _weight: Tensor, layer: nn.Embedding, run: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(ids)
        return run(ids).detach()  # not a view, since a model may scale it in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, ...]:
        ids = ctx.saved_tensors[0].flatten()
        rows = grad_output.flatten(0, -2)
        if ctx.layer.padding_idx is not None:
            rows = rows.masked_fill(ids[:, None] == ctx.layer.padding_idx, 0)
        gradient_so_far(ctx.layer.weight).index_add_(0, ids, rows)
        return None, None, None, None
