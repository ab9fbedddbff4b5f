"""Attention over a stream, through transformers' attention and mask interfaces.

The mask function hands the model a `StreamMask` in place of a tensor. It carries the model's own rule (causal, sliding
window, chunked), which is then applied to each token's place in its example. The attention function gathers the tiles
and gives each stack of them to the model's own kernel, so soft caps, sinks and biases stay as they are. A model that
handles the mask in any other way fails at once, and the probe falls back.

Shapes: H heads, T tokens, D head size; a stack has N tiles of Q queries and K keys.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from batchwright.batching.stream import Stream
from batchwright.batching.tiles import TileStack, cover
from batchwright.modeling.anatomy import configs, on_device
from batchwright.modeling.patching import Patches

_IMPLEMENTATION = "batchwright"
_SCOPE = "_batchwright_scope"

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' mask function: (batch, head, query place, key place) to whether the key is seen."""


@dataclass(frozen=True)
class Scope:
    """What one pass through one stack attends over."""

    stream: Stream
    memory: Stream | None
    """The encoder's stream, when the stack is a decoder."""
    eager: bool
    tile_tokens: int
    block_sparse: bool


def attend_over(patches: Patches, stack: torch.nn.Module, scope: Scope) -> None:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    for config in configs(stack):
        patches.set(config, "_attn_implementation_internal", _IMPLEMENTATION)
        patches.set(config, _SCOPE, scope)


class StreamMask:
    def __init__(self, scope: Scope, rule: Rule, window: int | None, device: torch.device) -> None:
        self.scope, self.rule, self.device = scope, rule, device
        self.cross = scope.memory is not None and rule is bidirectional_mask_function
        self.queries = scope.stream
        self.keys = scope.memory if self.cross and scope.memory is not None else scope.stream
        self.longest = int(self.queries.depth.max()) + 1
        self.plain = rule in (causal_mask_function, bidirectional_mask_function) or self.longest <= (window or 0)

    @cached_property
    def tiling(self) -> "Tiling":
        return Tiling(self)

    def visibility(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Whether a query sees a key, both given as stream indices."""
        arrays = self.queries.first_rank, self.queries.depth, self.keys.first_rank, self.keys.last_rank, self.keys.depth
        rank, query_depth, first, last, key_depth = (on_device(array, self.device) for array in arrays)
        zero = torch.zeros((), dtype=torch.long, device=self.device)

        def sees(query: Tensor, key: Tensor) -> Tensor:
            same_example = (first[key] <= rank[query]) & (rank[query] <= last[key])
            return same_example & self.rule(zero, zero, query_depth[query], key_depth[key])

        return sees


class Tiling:
    """A mask's tiles as tensors, made once and used by every layer."""

    def __init__(self, mask: StreamMask) -> None:
        self._mask = mask
        # A GPU pays for each call, a CPU for each product.
        waste = 0.05 if mask.device.type == "cpu" else 0.5
        self.stacks = cover(mask.queries, mask.keys, tile_tokens=mask.scope.tile_tokens, waste=waste)
        queries = np.concatenate([stack.queries.ravel() for stack in self.stacks])
        self.query_index = on_device(queries, mask.device)
        self.key_index = on_device(np.concatenate([s.keys.ravel() for s in self.stacks]).clip(min=0), mask.device)
        self.result_index = on_device(np.unique(queries, return_index=True)[1], mask.device)
        self._seen: dict[bool, list[Tensor | None]] = {}

    def seen(self, causal: bool) -> list[Tensor | None]:
        """For each stack, [N, 1, Q, K] booleans; None where the kernel needs no mask."""
        if causal not in self._seen:
            sees = self._mask.visibility()
            self._seen[causal] = [
                None if self._needs_no_mask(stack, causal) else self._visible(stack, sees) for stack in self.stacks
            ]
        return self._seen[causal]

    def _needs_no_mask(self, stack: TileStack, causal: bool) -> bool:
        mask = self._mask
        return mask.plain and not mask.scope.eager and stack.whole and (causal or bool((stack.keys >= 0).all()))

    def _visible(self, stack: TileStack, sees: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        queries = on_device(stack.queries, self._mask.device)[:, None, :, None]
        keys = on_device(stack.keys, self._mask.device)[:, None, None, :]
        return sees(queries, keys.clamp(min=0)) & (keys >= 0)

    def bias(self, stack: TileStack, by_distance: Tensor) -> Tensor:
        """[N, H, Q, K] from a relative bias [1, H, 1, 2 * longest - 1]."""
        mask = self._mask
        distance = mask.keys.depth[stack.keys][:, None, :] - mask.queries.depth[stack.queries][:, :, None]
        index = on_device(distance + mask.longest - 1, mask.device)
        return by_distance[0, :, 0].index_select(1, index.flatten()).view(-1, *index.shape).transpose(0, 1)


def _mask(*, config: Any, mask_function: Rule, device: Any, local_size: int | None = None, **other: Any) -> StreamMask:
    # transformers asks for vmap where a model adds rules of its own to the window.
    window = None if other.get("use_vmap") else local_size
    return StreamMask(getattr(config, _SCOPE), mask_function, window, torch.device(device))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, H, T, D] each, to [1, T, H, D]."""
    mask = attention_mask
    if not isinstance(mask, StreamMask) or (query.shape[2], key.shape[2]) != (len(mask.queries), len(mask.keys)):
        raise NotImplementedError("its attention builds a mask or keys of its own")
    # T5 gives cross-attention a bias of zeros.
    by_distance = None if (bias := options.pop("position_bias", None)) is None or mask.cross else bias
    if by_distance is not None and by_distance.shape[2:] != (1, 2 * mask.longest - 1):
        raise NotImplementedError("its attention bias depends on the place in the batch")
    causal = options.pop("is_causal", None)
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)

    tiling = mask.tiling
    query_shapes, key_shapes = [s.queries.shape for s in tiling.stacks], [s.keys.shape for s in tiling.stacks]
    gathered = zip(
        _gather(query, tiling.query_index, query_shapes),
        _gather(key, tiling.key_index, key_shapes),
        _gather(value, tiling.key_index, key_shapes),
        strict=True,
    )
    results = []
    for stack, tensors, seen in zip(tiling.stacks, gathered, tiling.seen(causal), strict=True):
        extra = {} if by_distance is None else {"position_bias": tiling.bias(stack, by_distance)}
        if mask.scope.eager:
            assert seen is not None
            additive = torch.zeros_like(seen, dtype=query.dtype).masked_fill_(~seen, torch.finfo(query.dtype).min)
            kernel = sys.modules[type(module).__module__].eager_attention_forward
            result = kernel(module, *tensors, additive, **options, **extra)[0]
        else:
            result = sdpa_attention_forward(module, *tensors, seen, is_causal=causal, **options, **extra)[0]
        results.append(result.flatten(0, 1))
    return torch.cat(results).index_select(0, tiling.result_index).unsqueeze(0), None


def _gather(states: Tensor, index: Tensor, shapes: list[Any]) -> list[Tensor]:
    """[1, H, T, D] to one [N, H, length, D] for each stack. One gather for all keeps backward to one scatter."""
    rows = states.squeeze(0).transpose(0, 1).index_select(0, index)
    parts = rows.split([tiles * length for tiles, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]
