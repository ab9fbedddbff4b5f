"""The safe kernel: gather the stream's tiles, and give each stack of them to the model's own attention function.

Soft caps, sinks and scaling therefore stay as the model has them. A long tile that needs a mask, or whose scores the
function would keep, is cut into bands of queries. A band keeps nothing and is computed again in backward, so memory is
linear in the length.

Shapes: H heads, T tokens, D head size; a stack has N tiles of Q queries and K keys.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from batchwright.batching.stream import TileStack, bands, cover
from batchwright.model.anatomy import compute_dtype, on_device
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.masks import Reach, StreamMask
from batchwright.model.kernels.sdpa import ALIGNMENT
from batchwright.model.patching import recomputed

# The most queries x keys of a tile that stays in one piece. All heads and layers share a mask, but not their scores.
_MOST_MASKED = 2**24
_MOST_SCORED = 2**22
_BAND_CELLS = 2**21


class Tiles(AttentionKernel):
    name = "tiles"

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = call.mask
        backend = call.mask.scope.backend
        keeps_scores = mask.scope.eager or call.by_distance is not None or not backend.fuses(call.dropout)
        tiling = mask.once(_Tiling, call.causal, call.reach, keeps_scores)
        dtype = query.dtype if mask.scope.eager else compute_dtype(query)
        queries = iter(tiling.queries.split(query))
        gathered = zip(tiling.stacks, tiling.keys.split(key), tiling.keys.split(value), strict=True)
        results = [
            _attend(call, stack, (next(queries), keys, values), hidden)
            for (stack, keys, values), hidden in zip(
                gathered, mask.once(_hidden, tiling, call.causal, dtype), strict=True
            )
        ]
        for band, asking in zip(tiling.bands, queries, strict=True):
            results.append(recomputed(partial(_attend_in_band, call, band, dtype), asking, key, value))
        return tiling.results.take(torch.cat(results) if len(results) > 1 else results[0]).unsqueeze(0)


def _attend(
    call: AttentionCall, stack: TileStack, states: tuple[Tensor, Tensor, Tensor], hidden: Tensor | None
) -> Tensor:
    """[N, H, Q or K, D] each, to [N * Q, H, D]."""
    module = call.module
    scope = call.mask.scope
    options = call.options
    if call.by_distance is not None:
        options = options | {"position_bias": _bias(call.mask, stack, call.by_distance)}
    if scope.eager:
        result = sys.modules[type(module).__module__].eager_attention_forward(module, *states, hidden, **options)[0]
    elif scope.backend.device == "cpu" and call.by_distance is None:
        # transformers would copy each key head for its query heads, which the CPU's kernel does not need.
        result = torch.nn.functional.scaled_dot_product_attention(
            *states, hidden, call.dropout, call.causal and hidden is None, scale=options.get("scaling"), enable_gqa=True
        ).transpose(1, 2)
    else:
        result = sdpa_attention_forward(module, *states, hidden, is_causal=call.causal, **options)[0]
    return torch.flatten(result, 0, 1)


def _attend_in_band(
    call: AttentionCall, band: TileStack, dtype: torch.dtype, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    seen = _Gather([band.keys], call.mask.device)
    return _attend(call, band, (query, seen.split(key)[0], seen.split(value)[0]), _additive(call.mask, band, dtype))


class _Gather:
    """One gather for all stacks keeps backward to one scatter."""

    def __init__(self, indices: list[Any], device: torch.device) -> None:
        flat = np.concatenate([np.empty(0, dtype=np.int64), *(index.ravel() for index in indices)]).clip(min=0)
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
    def __init__(self, mask: StreamMask, causal: bool, reach: Reach | None, keeps_scores: bool) -> None:
        backend = mask.scope.backend
        most = _MOST_SCORED if keeps_scores else _MOST_MASKED
        self.stacks: list[TileStack] = []
        self.bands: list[TileStack] = []
        for stack in cover(mask.queries, mask.keys, tile_tokens=backend.tile_tokens, waste=backend.tile_waste):
            is_long = stack.queries.shape[1] * stack.keys.shape[1] > most
            if is_long and (keeps_scores or _needs_mask(mask, stack, causal)):
                self.bands += bands(stack, mask.queries, mask.keys, reach or Reach(None, None), _BAND_CELLS)
            else:
                self.stacks.append(stack)
        queries = [stack.queries for stack in self.stacks + self.bands]
        self.queries = _Gather(queries, mask.device)
        self.keys = _Gather([stack.keys for stack in self.stacks], mask.device)
        first_results = np.unique(np.concatenate([index.ravel() for index in queries]), return_index=True)[1]
        self.results = _Gather([first_results], mask.device)


def _needs_mask(mask: StreamMask, stack: TileStack, causal: bool) -> bool:
    return not (mask.plain and not mask.scope.eager and stack.whole and (causal or (stack.keys >= 0).all()))


def _hidden(mask: StreamMask, tiling: _Tiling, causal: bool, dtype: torch.dtype) -> list[Tensor | None]:
    return [_additive(mask, stack, dtype) if _needs_mask(mask, stack, causal) else None for stack in tiling.stacks]


def _additive(mask: StreamMask, stack: TileStack, dtype: torch.dtype) -> Tensor:
    """[N, 1, Q, K] Its rows are aligned, or CUDA's kernel would make and keep an aligned copy in every layer."""
    queries = on_device(stack.queries, mask.device)[:, None, :, None]
    keys = on_device(stack.keys, mask.device)[:, None, None, :]
    seen = mask.sees(queries, keys.clamp(min=0)) & (keys >= 0)
    width = stack.keys.shape[1]
    spare = -width % ALIGNMENT if mask.scope.backend.device == "cuda" else 0
    zeros = seen.new_zeros((*seen.shape[:3], width + spare), dtype=dtype)[..., :width]
    # Half of the lowest value leaves room for a score or a bias to be added.
    return zeros.masked_fill_(~seen, torch.finfo(dtype).min / 2)


def _bias(mask: StreamMask, stack: TileStack, by_distance: Tensor) -> Tensor:
    """[N or 1, H, Q, K] from a relative bias [1, H, 1, 2 * longest - 1]."""
    table = by_distance[0, :, 0].contiguous()
    length = stack.queries.shape[1]
    if stack.whole:
        made = mask.once(_WholeBiases).of(by_distance)
        if length not in made:
            made[length] = _Toeplitz.apply(table[:, mask.longest - length : mask.longest + length - 1]).unsqueeze(0)
        return made[length]
    distance = mask.keys.depth[stack.keys][:, None, :] - mask.queries.depth[stack.queries][:, :, None]
    index = on_device(distance + mask.longest - 1, mask.device)
    return table.index_select(1, index.flatten()).view(-1, *index.shape).transpose(0, 1)


class _WholeBiases:
    """By length. T5 hands one relative bias from layer to layer, so they can share these too."""

    def __init__(self, _mask: StreamMask) -> None:
        self._source: Tensor | None = None
        self._made: dict[int, Tensor] = {}

    def of(self, by_distance: Tensor) -> dict[int, Tensor]:
        if by_distance is not self._source:
            self._source = by_distance
            self._made = {}
        return self._made


class _Toeplitz(torch.autograd.Function):
    """[H, 2L - 1] values by distance to [H, L, L]. Backward sums the diagonals without a scatter."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.unfold(1, (table.shape[1] + 1) // 2, 1).flip(1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        heads, length, _ = grad_output.shape
        skewed = grad_output.new_zeros(heads, length, 2 * length - 1)
        skewed.as_strided(grad_output.shape, (skewed.stride(0), 2 * length - 2, 1), length - 1).copy_(grad_output)
        return skewed.sum(1)
