"""Scaled dot-product attention with dropout and a learned bias, a band of queries at a time.

torch's fused CPU kernel takes neither, and its fallback keeps three [Q, K] matrices for each head. This one keeps the
dropout mask alone, recomputes the weights in backward, and skips the keys that a causal band cannot see.

Shapes: N sequences, H key heads with G query heads each, Q queries, K keys, D head size.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchwright.model.cpu.dropout import keep_mask
from batchwright.model.cpu.products import batched_product
from batchwright.model.upstream import softmax_backward

_BAND = 192


class Attention(torch.autograd.Function):
    """query [N, H * G, Q, D]; key and value [N, H, K, D]; bias [N or 1, H * G or 1, Q or 1, K] is added to scores."""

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
        output = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        key, value = key.contiguous(), value.contiguous()
        keeps = []
        for rows, seen in _bands(query, key, causal):
            weights = _weights(_fold(query[:, :, rows] * scale, key), key, bias, rows, seen, causal, query.shape[1])
            if drop:
                keeps.append(keep_mask(weights.shape, drop))
                weights.mul_(keeps[-1])
            band = output[:, :, rows]
            torch.mul(batched_product(weights, value[:, :, seen].mT).view(band.shape), 1 / (1 - drop), out=band)
        ctx.save_for_backward(query, key, value, bias, *keeps)
        ctx.settings = causal, drop, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *keeps = ctx.saved_tensors
        causal, drop, scale = ctx.settings
        for_query, for_key, for_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for_bias = torch.zeros_like(bias) if ctx.needs_input_grad[3] else None
        for index, (rows, seen) in enumerate(_bands(query, key, causal)):
            queries = _fold(query[:, :, rows] * scale, key)
            weights = _weights(queries, key, bias, rows, seen, causal, query.shape[1])
            for_output = _fold(upstream[:, :, rows] / (1 - drop), key)
            for_weights, kept = batched_product(for_output, value[:, :, seen]), weights
            if drop:
                keep = keeps[index].to(weights.dtype)
                for_weights, kept = for_weights.mul_(keep), keep.mul_(weights)
            for_value[:, :, seen] += batched_product(for_output.mT, kept.mT).mT
            for_scores = softmax_backward(for_weights, weights)
            for_key[:, :, seen] += batched_product(queries.mT, for_scores.mT).mT
            band = for_query[:, :, rows]
            torch.mul(batched_product(for_scores, key[:, :, seen].mT).view(band.shape), scale, out=band)
            if for_bias is not None:
                part = _part(for_bias, rows, seen)
                part += for_scores.view(*band.shape[:3], -1).sum_to_size(part.shape)
        return for_query, for_key, for_value, for_bias, None, None, None


def _bands(query: Tensor, key: Tensor, causal: bool) -> Iterator[tuple[slice, slice]]:
    length = query.shape[2]
    size = -(-length // max(1, round(length / _BAND)))
    for start in range(0, length, size):
        end = min(start + size, length)
        yield slice(start, end), slice(0, end if causal else key.shape[2])


def _fold(states: Tensor, key: Tensor) -> Tensor:
    """[N, H * G, Q, D] to [N, H, G * Q, D]: the query heads of one key head go through one product."""
    return states.reshape(*key.shape[:2], -1, states.shape[3])


def _part(bias: Tensor, rows: slice, seen: slice) -> Tensor:
    return bias[:, :, rows if bias.shape[2] > 1 else slice(None), seen]


def _weights(
    queries: Tensor, key: Tensor, bias: Tensor | None, rows: slice, seen: slice, causal: bool, heads: int
) -> Tensor:
    scores = batched_product(queries, key[:, :, seen])
    by_head = scores.view(len(key), heads, -1, scores.shape[3])
    if bias is not None:
        by_head += _part(bias, rows, seen)
    if causal:
        diagonal = by_head[..., rows]
        diagonal += scores.new_full(diagonal.shape[2:], -torch.inf).triu_(1)
    return torch.softmax(scores, dim=-1, out=scores)
