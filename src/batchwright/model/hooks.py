"""Hooks that someone else put on a model. They were written for the padded batch, so they must never see a stream."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from batchwright.batching.stream import Stream
from batchwright.model import upstream
from batchwright.model.anatomy import on_device
from batchwright.model.patching import Patches

if TYPE_CHECKING:
    from batchwright.model_types import Model


def outside_hooks(module: nn.Module | None) -> list[Callable[..., Any]]:
    """Those on one module, or with None those on every module, but for the libraries' own that ignore the batch."""
    tables = upstream.global_hooks() if module is None else [vars(module)[name] for name in upstream.HOOKS]
    return [hook for table in tables for hook in table.values() if not upstream.ignores_the_batch(hook)]


def hook_on_a_layer(model: Model) -> str | None:
    """Where a hook would see the stream, if anywhere.

    One on the model itself sees what its caller does, and `embed_padded` serves one on the input embedding.
    """
    if outside_hooks(None):
        return "every module has a hook"
    served = (model, model.get_input_embeddings())
    hooked = (name for name, module in model.named_modules() if outside_hooks(module) and module not in served)
    return next((f"{name} has a hook" for name in hooked), None)


def without_outside_hooks(model: nn.Module) -> Patches:
    patches = Patches(model)
    for module in filter(outside_hooks, model.modules()):
        for name in upstream.HOOKS:
            kept = {key: hook for key, hook in vars(module)[name].items() if upstream.ignores_the_batch(hook)}
            patches.set(module, name, kept)
    return patches


def embed_padded(patches: Patches, embedding: nn.Module, padded_ids: Tensor, stream: Stream) -> None:
    """Call the embedding and its hooks on the padded batch, which costs next to nothing, and pack what they give."""
    slots = on_device(stream.slots, padded_ids.device)
    source = on_device(stream.source, padded_ids.device)

    def call(plain: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        if ids.numel() != len(stream):
            return plain(ids)
        padded = torch.where(slots < 0, padded_ids, ids.flatten()[slots.to(ids.device)].to(slots.device))
        embedded = plain(padded.to(ids.device))
        return embedded.flatten(0, 1)[source.to(embedded.device)].unsqueeze(0)

    patches.wrap(embedding, upstream.CALL_WITH_HOOKS, call)


def wants_its_gradient(tensor: Tensor) -> Callable[[], bool]:
    """Tells later whether the caller has since asked for the tensor's gradient. It does not keep the tensor alive."""
    with tensor.register_hook(lambda _: None) as handle:
        hooks = handle.hooks_dict_ref()
        alive = weakref.ref(tensor)
    ours = set(hooks)

    def is_wanted() -> bool:
        added = (hook for key, hook in hooks.items() if key not in ours)
        return not all(map(upstream.ignores_the_batch, added)) or getattr(alive(), "retains_grad", False)

    return is_wanted
