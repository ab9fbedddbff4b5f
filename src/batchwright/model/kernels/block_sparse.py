"""One FlexAttention call over a whole stream. BATCHWRIGHT_FLEX=1 turns it on, for CUDA.

It gathers nothing, skips the blocks that the mask empties, and takes a soft cap. It has to be compiled, so the compiler
is shown few variants: lengths are rounded up, strides are always the same, and every rule is one function of tensors.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from batchwright.batching.stream import Indices
from batchwright.model.anatomy import on_device
from batchwright.model.kernels.base import AttentionCall, GuardedKernel
from batchwright.model.masks import Reach, StreamMask

_BLOCK, _MULTIPLE = 128, 256
_UNLIMITED = 2**30


class BlockSparse(GuardedKernel):
    name = "FlexAttention"

    def serves(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> bool:
        plain_scores = call.by_distance is None and call.options.get("s_aux") is None
        return plain_scores and not call.dropout and call.reach is not None

    def forward(self, call: AttentionCall, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        cap, query = call.options.get("softcap"), states[0]
        padded = [functional.pad(each, (0, 0, 0, -each.shape[2] % _MULTIPLE)).contiguous() for each in states]
        output = _kernel(compiled=query.is_cuda)(
            *padded,
            score_mod=None if cap is None else lambda score, *_: cap * torch.tanh(score / cap),
            block_mask=call.mask.once(block_mask, call.reach),
            scale=call.scale(query),
            enable_gqa=True,
        )
        return output[:, :, : query.shape[2]].transpose(1, 2).contiguous(), ()

    def backward(
        self, call: AttentionCall, states: Sequence[Tensor], kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        """Its backward can be reached only through a forward, so that is repeated here, where a failure is caught."""
        leaves = [tensor.detach().requires_grad_() for tensor in states]
        with torch.enable_grad():
            return torch.autograd.grad(self.forward(call, leaves)[0], leaves, for_output)


def block_mask(mask: StreamMask, reach: Reach) -> Any:
    """torch's `create_block_mask` would make a [T, T] array on the way."""
    from torch.nn.attention.flex_attention import BlockMask

    limits = np.array([_UNLIMITED if limit is None else limit for limit in reach])
    # Padding has rank -1, and so sees other padding only.
    arrays = [np.pad(array, (0, -len(array) % _MULTIPLE), constant_values=-1) for array in mask.places]
    rank, query_depth, first, last, key_depth, reaches = (on_device(each, mask.device) for each in (*arrays, limits))

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = query_depth[query] - key_depth[key]
        return (
            (first[key] <= rank[query]) & (rank[query] <= last[key]) & (behind <= reaches[0]) & (-behind <= reaches[1])
        )

    live = _live_blocks(arrays, *limits)
    counts, order = live.sum(1), np.argsort(~live, axis=1, kind="stable")
    blocks = (on_device(each.astype(np.int32)[None, None], mask.device) for each in (counts, order))
    return BlockMask.from_kv_blocks(next(blocks), next(blocks), BLOCK_SIZE=_BLOCK, mask_mod=sees)


def _live_blocks(places: Sequence[Indices], before: int, after: int) -> Any:
    """[query blocks, key blocks] From the ends of runs: stretches that lie within one block and one example."""
    rank, query_depth, first, last, key_depth = places

    def runs(ranks: Indices) -> tuple[Indices, Indices]:
        starts = np.union1d(np.arange(0, len(ranks), _BLOCK), np.flatnonzero(np.diff(ranks)) + 1)
        return starts, np.append(starts[1:], len(ranks)) - 1

    (query, query_end), (key, key_end) = runs(rank), runs(first)
    related = (first[key] <= rank[query, None]) & (rank[query, None] <= last[key])
    behind, ahead = query_depth[query, None] - key_depth[key_end], key_depth[key] - query_depth[query_end, None]
    rows, columns = np.nonzero(related & (behind <= before) & (ahead <= after))
    live = np.zeros((len(rank) // _BLOCK, len(first) // _BLOCK), dtype=bool)
    live[query[rows] // _BLOCK, key[columns] // _BLOCK] = True
    return live


@cache
def _kernel(*, compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    # Past the limit on recompiling, `fullgraph` raises. Without it torch would run on uncompiled, and hold every score.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True) if compiled else flex_attention
