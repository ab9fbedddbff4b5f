"""Scaled dot-product attention as plain products, a band of queries at a time.

torch's fused CPU kernel takes no dropout and no learned bias, and is slow in bf16. Its fallback keeps three [Q, K]
matrices for each head. This one skips the keys that a causal band cannot see. Scores and their softmax are in fp32
whatever the precision. It keeps the dropout mask for backward, and recomputes the weights unless they are few and in
bf16.

Shapes: N sequences, H key heads with G query heads each, Q queries, K keys, D head size.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwright.model.anatomy import without_autocast
from batchwright.model.cpu.dropout import keep_mask
from batchwright.model.cpu.products import batched_product, unrounded_product
from batchwright.model.upstream import softmax_backward

_BAND = 192
# Up to this many keys, a layer's weights in bf16 take less than bf16 saves on its other activations.
_MOST_KEYS_KEPT = 1024


class Attention(torch.autograd.Function):
    """query [N, H * G, Q, D]; key and value [N, H, K, D]; bias [N or 1, H * G or 1, Q or 1, K] is added to scores.

    The precision is the value's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        causal: bool,
        drop: float,
        scale: float,
    ) -> Tensor:
        output = value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        scores = _Scores(query, key, value.dtype, bias, causal, scale)
        may_keep = value.dtype != torch.float32 and any(ctx.needs_input_grad)
        kept: list[Tensor | None] = []
        with without_autocast(query.device):
            for rows, seen in _bands(query, key, causal):
                used = weights = scores.weights(rows, seen)
                keep = keep_mask(weights, drop) if drop else None
                if keep is not None:
                    used = keep.to(weights.dtype).mul_(weights)
                kept += [weights if may_keep and seen <= _MOST_KEYS_KEPT else None, keep]
                band = output[:, :, rows]
                band.copy_(batched_product(used, value[:, :, :seen].mT).view(band.shape))
        ctx.save_for_backward(query, key, value, bias, *kept)
        ctx.settings = causal, drop, scale
        return output.div_(1 - drop) if drop else output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *kept = ctx.saved_tensors
        causal, drop, scale = ctx.settings
        scores = _Scores(query, key, value.dtype, bias, causal, scale)
        grad_output = grad_output / (1 - drop) if drop else grad_output
        keys = key.to(value.dtype)
        for_query = torch.empty_like(query)
        for_key = None
        for_value = None
        for_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        # The last band sees every key, so the others add to its sums.
        for (rows, seen), weights, keep in zip(_bands(query, key, causal)[::-1], kept[-2::-2], kept[::-2], strict=True):
            used = weights = scores.weights(rows, seen) if weights is None else weights
            for_output = _fold(grad_output[:, :, rows], key)
            for_weights = batched_product(for_output, value[:, :, :seen])
            if keep is not None:
                keep = keep.to(weights.dtype)
                for_weights = for_weights.mul_(keep)
                used = keep.mul_(weights)
            for_scores = softmax_backward(for_weights, weights)
            for_value = _add_over_queries(for_value, used, for_output)
            for_key = _add_over_queries(for_key, for_scores, _fold(query[:, :, rows], key).to(value.dtype))
            band = for_query[:, :, rows]
            band.copy_(batched_product(for_scores, keys[:, :, :seen].mT).view(band.shape))
            if for_bias is not None:
                part = _part(for_bias, rows, seen)
                part += for_scores.view(*band.shape[:3], seen).sum_to_size(part.shape)
        assert for_key is not None
        return for_query.mul_(scale), for_key.mul_(scale), for_value, for_bias, None, None, None


@dataclass
class _Scores:
    query: Tensor
    key: Tensor
    dtype: torch.dtype
    bias: Tensor | None
    causal: bool
    scale: float

    @cached_property
    def _scaled_keys(self) -> Tensor:
        return self.key.to(torch.float32, memory_format=torch.contiguous_format, copy=True).mul_(self.scale)

    def weights(self, rows: slice, seen: int) -> Tensor:
        """[N, H, G * rows, seen]"""
        queries = self.query[:, :, rows].to(torch.float32, memory_format=torch.contiguous_format)
        multiply = batched_product if self.dtype == torch.float32 else unrounded_product
        scores = multiply(_fold(queries, self.key), self._scaled_keys[:, :, :seen])
        by_head = scores.view(*queries.shape[:3], seen)
        if self.bias is not None:
            by_head += _part(self.bias, rows, seen)
        if self.causal:
            size = queries.shape[2]
            by_head[..., rows].add_(torch.from_numpy(_future(_BAND)[:size, :size]))
        return torch.softmax(scores, dim=-1, out=scores).to(self.dtype)


@cache
def _future(band: int) -> NDArray[np.float32]:
    return np.triu(np.full((2 * band, 2 * band), -np.inf, dtype=np.float32), 1)


def _bands(query: Tensor, key: Tensor, causal: bool) -> list[tuple[slice, int]]:
    """The queries, and how many keys they see. Bands have one size, since oneDNN prepares each new shape."""
    length = query.shape[2]
    starts = range(0, max(1, length - _BAND // 2), _BAND)
    return [(slice(start, end), end if causal else key.shape[2]) for start, end in pairwise([*starts, length])]


def _fold(states: Tensor, key: Tensor) -> Tensor:
    """[N, H * G, Q, D] to [N, H, G * Q, D]: the query heads of one key head go through one product."""
    return states.reshape(*key.shape[:2], -1, states.shape[3])


def _part(bias: Tensor, rows: slice, seen: int) -> Tensor:
    return bias[:, :, rows if bias.shape[2] > 1 else slice(None), :seen]


def _add_over_queries(total: Tensor | None, by_key: Tensor, states: Tensor) -> Tensor:
    """`total + by_key.mT @ states`. In fp32 a product copies its left operand, so the smaller one goes there."""
    part = batched_product(states.mT, by_key.mT).mT if by_key.dtype == torch.float32 else by_key.mT @ states
    if total is None:
        return part.float()
    total[:, :, : part.shape[2]].add_(part)
    return total
