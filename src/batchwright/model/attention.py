"""Attention over a stream, through transformers' attention and mask interfaces.

The stream's tiles are gathered, and each stack of them goes to the model's own attention kernel. Soft caps, sinks and
scaling therefore stay as the model has them.

Shapes: H heads, T tokens, D head size; a stack has N tiles of Q queries and K keys.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from batchwright.batching.stream import TileStack, cover
from batchwright.model import block_sparse, upstream
from batchwright.model.anatomy import configs, on_device
from batchwright.model.masks import MaskRule, Scope, StreamMask
from batchwright.model.patching import Patches

_IMPLEMENTATION = "batchwright"
_SCOPE = "_batchwright_scope"


def attend_over(patches: Patches, stack: torch.nn.Module, scope: Scope) -> None:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    for config in configs(stack):
        patches.set(config, upstream.STORED_ATTENTION, _IMPLEMENTATION)
        patches.set(config, _SCOPE, scope)


def _mask(
    *, config: Any, mask_function: MaskRule, device: Any, local_size: int | None = None, **other: Any
) -> StreamMask:
    # transformers asks for vmap where a model adds rules of its own to the window.
    window = None if other.get("use_vmap") else local_size
    return StreamMask(getattr(config, _SCOPE), mask_function, window, torch.device(device))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, T, head size] each, to [1, T, heads, head size]."""
    mask = attention_mask
    if not isinstance(mask, StreamMask) or (query.shape[2], key.shape[2]) != (len(mask.queries), len(mask.keys)):
        raise NotImplementedError("its attention builds a mask or keys of its own")
    # T5 gives cross-attention a bias of zeros.
    by_distance = None if (bias := options.pop("position_bias", None)) is None or mask.cross else bias
    if by_distance is not None and by_distance.shape[2:] != (1, 2 * mask.longest - 1):
        raise NotImplementedError("its attention bias depends on the place in the batch")
    if mask.scope.block_sparse and by_distance is None and block_sparse.supports(options):
        return block_sparse.attend(query, key, value, mask, options), None
    return attend_in_tiles(module, (query, key, value), mask, by_distance, options), None


def attend_in_tiles(
    module: Any, states: tuple[Tensor, ...], mask: StreamMask, by_distance: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """`states` are query, key and value [1, H, T, D]; `by_distance` is a relative bias. Gives [1, T, H, D]."""
    causal = options.pop("is_causal", None)
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    tiling = mask.once(_Tiling)
    query, key, value = states
    gathered = zip(tiling.queries.split(query), tiling.keys.split(key), tiling.keys.split(value), strict=True)
    results = []
    for stack, tensors, hidden in zip(tiling.stacks, gathered, mask.once(_hidden, causal, query.dtype), strict=True):
        if by_distance is not None:
            options["position_bias"] = _bias(mask, stack, by_distance)
        if mask.scope.eager:
            result = sys.modules[type(module).__module__].eager_attention_forward(module, *tensors, hidden, **options)[
                0
            ]
        elif query.is_cpu and by_distance is None:
            # transformers would copy each key head for its query heads, which only CUDA's kernels need.
            result = torch.nn.functional.scaled_dot_product_attention(
                *tensors,
                hidden,
                options.get("dropout", 0.0),
                causal and hidden is None,
                scale=options.get("scaling"),
                enable_gqa=True,
            ).transpose(1, 2)
        else:
            result = sdpa_attention_forward(module, *tensors, hidden, is_causal=causal, **options)[0]
        results.append(result.flatten(0, 1))
    return tiling.results.take(torch.cat(results) if len(results) > 1 else results[0]).unsqueeze(0)


class _Gather:
    """One gather for all stacks keeps backward to one scatter."""

    def __init__(self, indices: list[Any], device: torch.device) -> None:
        flat = np.concatenate([index.ravel() for index in indices]).clip(min=0)
        self._count = len(flat)
        self._index = None if np.array_equal(flat, np.arange(len(flat))) else on_device(flat, device)
        self._shapes = [index.shape for index in indices]

    def take(self, rows: Tensor) -> Tensor:
        if self._index is None:
            return rows if len(rows) == self._count else rows[: self._count]
        return rows.index_select(0, self._index)

    def split(self, states: Tensor) -> list[Tensor]:
        """[1, H, T, D] to one [N, H, length, D] for each stack."""
        parts = self.take(states.squeeze(0).transpose(0, 1)).split([tiles * length for tiles, length in self._shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]


class _Tiling:
    def __init__(self, mask: StreamMask) -> None:
        # A GPU pays for each call, a CPU for each product.
        waste = 0.0 if mask.device.type == "cpu" else 0.5
        self.stacks = cover(mask.queries, mask.keys, tile_tokens=mask.scope.tile_tokens, waste=waste)
        queries = [stack.queries for stack in self.stacks]
        self.queries = _Gather(queries, mask.device)
        self.keys = _Gather([stack.keys for stack in self.stacks], mask.device)
        first_results = np.unique(np.concatenate([index.ravel() for index in queries]), return_index=True)[1]
        self.results = _Gather([first_results], mask.device)


def _hidden(mask: StreamMask, causal: bool, dtype: torch.dtype) -> list[Tensor | None]:
    """For each stack, an additive mask [N, 1, Q, K]; None where the kernel needs none."""
    sees = mask.visibility()

    def additive(stack: TileStack) -> Tensor | None:
        if mask.plain and not mask.scope.eager and stack.whole and (causal or (stack.keys >= 0).all()):
            return None
        queries = on_device(stack.queries, mask.device)[:, None, :, None]
        keys = on_device(stack.keys, mask.device)[:, None, None, :]
        seen = sees(queries, keys.clamp(min=0)) & (keys >= 0)
        # Half of the lowest value leaves room for a score or a bias to be added.
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min / 2)

    return [additive(stack) for stack in mask.once(_Tiling).stacks]


def _bias(mask: StreamMask, stack: TileStack, by_distance: Tensor) -> Tensor:
    """[N or 1, H, Q, K] from a relative bias [1, H, 1, 2 * longest - 1]."""
    table, length = by_distance[0, :, 0].contiguous(), stack.queries.shape[1]
    if stack.whole:
        return torch.unsqueeze(_Toeplitz.apply(table[:, mask.longest - length : mask.longest + length - 1]), 0)
    distance = mask.keys.depth[stack.keys][:, None, :] - mask.queries.depth[stack.queries][:, :, None]
    index = on_device(distance + mask.longest - 1, mask.device)
    return table.index_select(1, index.flatten()).view(-1, *index.shape).transpose(0, 1)


class _Toeplitz(torch.autograd.Function):
    """[H, 2L - 1] values by distance to [H, L, L]. Backward sums the diagonals without a scatter."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.unfold(1, (table.shape[1] + 1) // 2, 1).flip(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        heads, length, _ = upstream.shape
        skewed = upstream.new_zeros(heads, length, 2 * length - 1)
        skewed.as_strided(upstream.shape, (skewed.stride(0), 2 * length - 2, 1), length - 1).copy_(upstream)
        return skewed.sum(1)
