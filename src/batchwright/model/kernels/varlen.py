"""One variable-length call a layer, through CUDA's flash or memory-efficient kernel.

The tokens that an example adds to the stream are one sequence of queries. Its keys are the prefix that it takes over,
then those same tokens, so the causal mask is aligned at the bottom right. Keys are gathered anew in backward: a layer
keeps no more than the stream.

Shapes: H heads, T tokens, D head size, S sequences.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype, on_device
from batchwright.model.kernels.base import AttentionCall, GuardedKernel
from batchwright.model.kernels.sdpa import ANY_FLASH_HEAD, HALF, aligned
from batchwright.model.masks import Reach, StreamMask

# Past both of these, the copies of a long prefix would outweigh the layer. Tiles share those copies.
_MOST_GATHERED_NUMBERS, _MOST_COPIES = 2**26, 4
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


class _Sequences:
    def __init__(self, mask: StreamMask, before: int | None) -> None:
        queries, keys = mask.queries, mask.keys
        ranks = np.flatnonzero(np.diff(queries.starts))  # a duplicate adds no tokens
        seen = []
        for rank in ranks:
            prefix = keys.prefixes[rank]
            within_reach = prefix if before is None else prefix[max(0, len(prefix) - before) :]
            seen.append(np.concatenate([within_reach, np.arange(keys.starts[rank], keys.starts[rank + 1])]))
        lengths = np.array([np.diff(queries.starts)[ranks], list(map(len, seen))])
        index = np.concatenate(seen)
        self.gathered = len(index)
        self.index = None if np.array_equal(index, np.arange(len(keys))) else on_device(index, mask.device)
        self.starts = [on_device(np.pad(each.cumsum(), (1, 0)).astype(np.int32), mask.device) for each in lengths]
        """[S + 1] each, for queries and for keys."""
        self.longest: list[int] = lengths.max(1).tolist()


class _Varlen(GuardedKernel):
    """Subclasses see [1, T, H, D] tensors with aligned heads."""

    takes_grouped_keys: bool

    def serves(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> bool:
        changes_scores = any(call.options.get(name) is not None for name in ("softcap", "s_aux"))
        if call.mask.scope.eager or changes_scores or call.by_distance is not None or call.reach is None:
            return False
        most = max(_MOST_COPIES * key.shape[2], _MOST_GATHERED_NUMBERS // (query.shape[1] * query.shape[3]))
        return self._takes(call, query, value) and _sequences(call).gathered <= most

    def forward(self, call: AttentionCall, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        output, *kept = self._forward(call, self._gathered(call, states), call.scale(states[0]))
        return _cut(output, states[2]), (output, *kept)

    def backward(
        self, call: AttentionCall, states: Sequence[Tensor], kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        gathered, index = self._gathered(call, states), _sequences(call).index
        for_query, *for_seen = self._backward(call, gathered, call.scale(states[0]), kept, aligned(for_output))

        def summed(gradient: Tensor, like: Tensor) -> Tensor:
            """In fp32, since a prefix adds up the gradients of many examples."""
            if gradient.shape[2] != like.shape[1]:
                gradient = gradient.unflatten(2, (like.shape[1], -1)).sum(3, dtype=torch.float32)
            if index is None:
                return gradient
            total = gradient.new_zeros((1, like.shape[2], *gradient.shape[2:]), dtype=torch.float32)
            return total.index_add_(1, index, gradient.float())

        gradients = for_query, *map(summed, for_seen, states[1:])
        return [_cut(gradient, like).transpose(1, 2) for gradient, like in zip(gradients, states, strict=True)]

    def _gathered(self, call: AttentionCall, states: Sequence[Tensor]) -> list[Tensor]:
        query, *seen = (aligned(tensor.transpose(1, 2)) for tensor in states)
        if not self.takes_grouped_keys and query.shape[2] != seen[0].shape[2]:
            heads = call.mask.once(_key_heads, query.shape[2], seen[0].shape[2])
            seen = [tensor.index_select(2, heads) for tensor in seen]
        if (index := _sequences(call).index) is not None:
            seen = [tensor.index_select(1, index) for tensor in seen]
        return [query, *seen]

    def _takes(self, call: AttentionCall, query: Tensor, value: Tensor) -> bool:
        raise NotImplementedError

    def _forward(self, call: AttentionCall, states: list[Tensor], scale: float) -> Sequence[Tensor]:
        raise NotImplementedError

    def _backward(
        self, call: AttentionCall, states: list[Tensor], scale: float, kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class FlashVarlen(_Varlen):
    """16 bits on Ampere and later. torch's public `varlen_attn` has no dropout, and its arguments vary by release."""

    largest_head: int = ANY_FLASH_HEAD
    name = "variable-length flash attention"
    takes_grouped_keys = True

    def _takes(self, call: AttentionCall, query: Tensor, value: Tensor) -> bool:
        return compute_dtype(value) in HALF and query.shape[3] == value.shape[3] <= self.largest_head

    def _forward(self, call: AttentionCall, states: list[Tensor], scale: float) -> Sequence[Tensor]:
        shapes, window = self._arguments(call)
        rows = (tensor.squeeze(0) for tensor in states)
        output, *kept = upstream.flash_attention()[0](*rows, *shapes, False, scale=scale, **window)
        return output.unsqueeze(0), *kept[:3]

    def _backward(
        self, call: AttentionCall, states: list[Tensor], scale: float, kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        shapes, window = self._arguments(call)
        rows = (tensor.squeeze(0) for tensor in (for_output, *states, kept[0]))
        gradients = upstream.flash_attention()[1](*rows, kept[1], *shapes, *kept[2:], scale=scale, **window)
        return [gradient.unsqueeze(0) for gradient in gradients]

    def _arguments(self, call: AttentionCall) -> tuple[tuple[Any, ...], dict[str, int | None]]:
        sequences, (before, after) = _sequences(call), _reach(call)
        # With single queries flash takes a route for decoding, whose statistics its backward cannot read.
        longest = max(2, sequences.longest[0]), sequences.longest[1]
        window = {} if before is None else {"window_size_left": before, "window_size_right": after}
        return (*sequences.starts, *longest, call.dropout, after == 0), window


class EfficientVarlen(_Varlen):
    """Any precision, on any card, on Windows too.

    It is given no window, which its backward places wrongly after a prefix. Nor dropout, whose masks it numbers by
    lengths that forward and backward are told differently.
    """

    name = "variable-length memory-efficient attention"
    takes_grouped_keys = False

    def _takes(self, call: AttentionCall, query: Tensor, value: Tensor) -> bool:
        return call.mask.plain and not call.dropout

    def _forward(self, call: AttentionCall, states: list[Tensor], scale: float) -> Sequence[Tensor]:
        sequences, forward = _sequences(call), upstream.efficient_attention()[0]
        shapes = *sequences.starts, *sequences.longest
        return tuple(forward(*states, None, *shapes, 0.0, _kind(call), True, scale=scale)[:4])

    def _backward(
        self, call: AttentionCall, states: list[Tensor], scale: float, kept: Sequence[Tensor], for_output: Tensor
    ) -> Sequence[Tensor]:
        sequences, backward = _sequences(call), upstream.efficient_attention()[1]
        shapes, (output, statistics, *seed) = (*sequences.starts, *sequences.longest), kept
        arguments = for_output, *states, None, output, *shapes, statistics, 0.0, *seed, _kind(call), False
        return tuple(backward(*arguments, scale=scale)[:3])


def _key_heads(mask: StreamMask, heads: int, key_heads: int) -> Tensor:
    """For each query head."""
    return on_device(np.arange(heads) // (heads // key_heads), mask.device)


def _reach(call: AttentionCall) -> Reach:
    assert call.reach is not None
    return call.reach


def _sequences(call: AttentionCall) -> _Sequences:
    return call.mask.once(_Sequences, _reach(call).before)


def _kind(call: AttentionCall) -> int:
    return _CAUSAL_FROM_BOTTOM_RIGHT if call.causal else _NO_MASK


def _cut(states: Tensor, like: Tensor) -> Tensor:
    """Undoes `aligned`."""
    return states if states.shape[-1] == like.shape[-1] else states[..., : like.shape[-1]].contiguous()
