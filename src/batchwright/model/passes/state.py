"""Models whose result depends on more than the example: on its neighbours in the batch, or on earlier passes.

A short probe sees neither, so both are read from the config and the layers. Here an example's own result is that of a
freshly loaded model that is given it alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from batchwright.model.passes.stack import named_arguments
from batchwright.model.patching import Patches, swapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from batchwright.model_types import Model

_LARGEST_COPIED_BUFFER = 2**16


@dataclass(frozen=True)
class BatchLimit:
    """An example longer than `length` must run alone."""

    length: int
    reason: str

    def notice(self, things: str) -> str:
        which = f"{things} over {self.length:,} tokens" if self.length else things
        return f"{which} run one at a time: {self.reason}."


def batch_limit(model: Model, *, training: bool = True) -> BatchLimit | None:
    limits = [BatchLimit(length, "this model's RoPE depends on length") for length in _rope_limits(model)]
    for layer in stateful_layers(model):
        if _is_block_sparse(layer):
            limits.append(BatchLimit(_longest_in_full(layer), "this model's sparse attention depends on the padding"))
        elif training or getattr(layer, "moe_eval_capacity_token_fraction", 0) < 1:
            limits.append(BatchLimit(0, "in a batch they would compete for the experts' capacity"))
    return min(limits, key=lambda limit: limit.length, default=None)


def _rope_limits(model: Model) -> list[int]:
    """Dynamic and long RoPE change every position's angle once a batch holds a sequence longer than these."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope] if "rope_type" in rope else [kind for kind in rope.values() if isinstance(kind, dict)]
    return [
        kind["original_max_position_embeddings"] if kind["rope_type"] == "longrope" else config.max_position_embeddings
        for kind in kinds
        if kind.get("rope_type") == "longrope" or "dynamic" in kind.get("rope_type", "")
    ]


def stateful_layers(model: nn.Module) -> list[nn.Module]:
    """BigBird's stack, which one short input turns to full attention for good, and routers with a capacity."""
    stack = next(filter(_is_block_sparse, model.modules()), None)
    return [module for module in model.modules() if module is stack or "expert_capacity" in vars(module)]


def keep_state(patches: Patches, layers: list[nn.Module]) -> None:
    """Every call of these layers starts from the state that they have now."""
    for layer in layers:
        keeper = _keep_capacity if "expert_capacity" in vars(layer) else _attend_by_length
        patches.wrap(layer, "forward", partial(keeper, layer))


def _is_block_sparse(module: nn.Module) -> bool:
    return vars(module).get("attention_type") == "block_sparse" and hasattr(module, "set_attention_type")


def _longest_in_full(stack: PreTrainedModel) -> int:
    """Two global blocks, three sliding ones, and twice the random ones."""
    return int((5 + 2 * stack.config.num_random_blocks) * stack.config.block_size)


def _keep_capacity(router: Any, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with swapped(router, "expert_capacity", router.expert_capacity):
        return forward(*args, **kwargs)


def _attend_by_length(stack: PreTrainedModel, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    inputs = named_arguments(stack, args, kwargs)
    patches = Patches(stack)
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    if tokens.shape[1] <= _longest_in_full(stack):
        # The switch builds new layers and gives them the old weights. As patches, gradient checkpointing sees it too.
        with restoring(stack) as before, torch.device("meta"):
            stack.set_attention_type("original_full")
            for change in before.changes():
                patches.set(*change)
    with patches.applied():
        return forward(*args, **kwargs)


class ModelState:
    """What each layer holds apart from its weights: attributes, layers and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._held = [(module, _held_by(module)) for module in model.modules()]
        small = (buffer for buffer in model.buffers() if buffer.numel() <= _LARGEST_COPIED_BUFFER)
        self._contents = [(buffer, buffer.clone()) for buffer in small if not buffer.is_meta]

    def changes(self) -> list[tuple[nn.Module, str, Any]]:
        """With the present values."""
        return [
            (module, name, value)
            for module, held in self._held
            for name, value in _held_by(module).items()
            if name not in held or held[name] is not value
        ]

    def restore(self, *, keep_additions: bool) -> None:
        before = {id(module): held for module, held in self._held}
        for module, name, _ in self.changes():
            if name in before[id(module)]:
                setattr(module, name, before[id(module)][name])
            elif not keep_additions:
                delattr(module, name)
        for buffer, content in self._contents:
            if not torch.equal(buffer, content):
                buffer.detach().copy_(content)


def _held_by(module: nn.Module) -> dict[str, object]:
    return vars(module) | dict(module.named_children()) | dict(module.named_buffers(recurse=False))


@contextmanager
def restoring(model: nn.Module, *, keep_additions: bool = False) -> Iterator[ModelState]:
    """An engine that shards the weights adds attributes of its own during the first pass, which must be kept."""
    state = ModelState(model)
    try:
        yield state
    finally:
        state.restore(keep_additions=keep_additions)
