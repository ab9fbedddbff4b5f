"""One variable-length call a layer, through CUDA's flash or memory-efficient kernel.

Both lie behind one operator over tensors and offsets, which the compiler leaves whole. A sequence's last query is level
with its last key. Keys are gathered anew in backward, so a layer keeps no more than the stream.

Shapes: H heads, T tokens, D head size, S sequences.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchwright.model import upstream
from batchwright.model.anatomy import compute_dtype
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.masks import CallKind, Scope
from batchwright.model.kernels.sdpa import ANY_FLASH_HEAD, HALF, aligned

# Past both of these, the copies of a long prefix would outweigh the layer. Tiles share those copies.
_MOST_GATHERED_NUMBERS = 2**26
_MOST_COPIES = 4
_NO_MASK = 0
_CAUSAL_FROM_BOTTOM_RIGHT = 2
_STATISTICS_UNIT = 32


class _Varlen(AttentionKernel):
    takes_tensors = True
    is_flash: bool

    def serves(self, kind: CallKind) -> bool:
        return kind.banded and not (kind.changes_scores or kind.has_bias)

    def has_room(self, kind: CallKind, scope: Scope) -> bool:
        offsets = scope.key_offsets(cross=kind.cross)
        heads = kind.key_heads if self.is_flash else kind.heads
        return offsets.keys <= max(_MOST_COPIES * offsets.tokens, _MOST_GATHERED_NUMBERS // (heads * kind.head_size))

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        asking = call.mask.scope.offsets
        seen = call.mask.key_offsets
        reach = call.reach
        assert reach is not None
        dtype = compute_dtype(value)  # under autocast, RoPE leaves queries and keys in fp32
        layout = asking.starts, seen.key_starts, seen.key_index, asking.longest, seen.longest, call.mask.is_rounded
        rules = call.scale(query.shape[3]), call.dropout, reach.before, reach.after, self.is_flash
        output: Tensor = _attend(query.to(dtype), key.to(dtype), value.to(dtype), *layout, *rules)[0]
        return output


@dataclass(frozen=True)
class FlashVarlen(_Varlen):
    """16 bits on Ampere and later. torch's public `varlen_attn` has no dropout, and its arguments vary by release."""

    largest_head: int = ANY_FLASH_HEAD
    name = "variable-length flash attention"
    is_flash = True

    def serves(self, kind: CallKind) -> bool:
        return super().serves(kind) and kind.dtype in HALF and kind.head_size == kind.value_size <= self.largest_head


class EfficientVarlen(_Varlen):
    """Any precision, on any card, on Windows too.

    It is given no window, which its backward places wrongly after a prefix. Nor dropout, whose masks it numbers by
    lengths that forward and backward are told differently.
    """

    name = "variable-length memory-efficient attention"
    is_flash = False

    def serves(self, kind: CallKind) -> bool:
        return super().serves(kind) and kind.plain and not kind.has_dropout


@torch.library.custom_op("batchwright::attend", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    key_starts: Tensor,
    key_index: Tensor | None,
    longest: int,
    most_keys: int,
    has_spare_keys: bool,
    scale: float,
    dropout: float,
    before: int | None,
    after: int | None,
    is_flash: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """[1, H, T, D] each, to the result [1, T, H, D], the softmax's statistics and the dropout's seed."""
    states = _gathered(query, key, value, key_index, repeats_heads=not is_flash)
    if is_flash:
        layout = starts, key_starts, _two_or_more(longest), most_keys
        rows = (each.squeeze(0) for each in states)
        output, statistics, seed, *_ = upstream.flash_attention()[0](
            *rows, *layout, dropout, after == 0, False, scale=scale, **_window(before, after)
        )
        return _cut(output.unsqueeze(0), value), statistics, seed.view(torch.int64)
    output, statistics, *_ = upstream.efficient_attention()[0](
        *states, None, starts, key_starts, longest, most_keys, 0.0, _mask_type(after), True, scale=scale
    )
    return _cut(output, value), statistics, query.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("batchwright::attend_backward", mutates_args=())
def _attend_backward(
    grad_output: Tensor,
    output: Tensor,
    statistics: Tensor,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    key_starts: Tensor,
    key_index: Tensor | None,
    longest: int,
    most_keys: int,
    has_spare_keys: bool,
    scale: float,
    dropout: float,
    before: int | None,
    after: int | None,
    is_flash: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    states = _gathered(query, key, value, key_index, repeats_heads=not is_flash)
    given = aligned(grad_output), *states, aligned(output)
    if is_flash:
        layout = starts, key_starts, _two_or_more(longest), most_keys
        state = seed.view(torch.uint64)
        rules = dropout, after == 0, state, state[:0]
        found = upstream.flash_attention()[1](
            *(each.squeeze(0) for each in given), statistics, *layout, *rules, scale=scale, **_window(before, after)
        )
        grad_query, *grad_seen = (each.unsqueeze(0) for each in found)
    else:
        layout = starts, key_starts, min(longest, states[0].shape[1]), min(most_keys, states[1].shape[1])
        rest = statistics, 0.0, seed, seed, _mask_type(after), False  # with no dropout, no seed is read
        found = upstream.efficient_attention()[1](*given[:4], None, given[4], *layout, *rest, scale=scale)
        grad_query, *grad_seen = found[:3]
    if has_spare_keys and key_index is not None:  # no kernel writes their rows
        is_spare = (torch.arange(len(key_index), device=key.device) >= key_starts[-1]).view(-1, 1, 1)
        grad_seen = [gradient.masked_fill_(is_spare, 0) for gradient in grad_seen]
    return (
        _cut(grad_query, query).transpose(1, 2),
        _cut(_summed(grad_seen[0], key, key_index), key).transpose(1, 2),
        _cut(_summed(grad_seen[1], value, key_index), value).transpose(1, 2),
    )


def _gathered(query: Tensor, key: Tensor, value: Tensor, index: Tensor | None, *, repeats_heads: bool) -> list[Tensor]:
    """[1, T or K, H, D] each, with aligned heads. Keys and values are those of each sequence in turn."""
    query, *seen = (aligned(each.transpose(1, 2)) for each in (query, key, value))
    groups = query.shape[2] // seen[0].shape[2]
    if repeats_heads and groups > 1:
        seen = [each.repeat_interleave(groups, 2) for each in seen]
    return [query, *(each if index is None else each.index_select(1, index) for each in seen)]


def _summed(gradient: Tensor, like: Tensor, index: Tensor | None) -> Tensor:
    """Undoes the gathering. It adds in fp32, since a prefix takes the gradients of many examples."""
    if gradient.shape[2] != like.shape[1]:
        gradient = gradient.view(*gradient.shape[:2], like.shape[1], -1, gradient.shape[3]).sum(3, dtype=torch.float32)
    if index is not None:
        total = gradient.new_zeros((1, like.shape[2], *gradient.shape[2:]), dtype=torch.float32)
        gradient = total.index_add_(1, index, gradient.float())
    return gradient.to(like.dtype)


def _cut(states: Tensor, like: Tensor) -> Tensor:
    """Undoes `aligned`."""
    return (states if states.shape[-1] == like.shape[-1] else states[..., : like.shape[-1]]).contiguous()


def _two_or_more(longest: int) -> int:
    """With single queries flash takes a route for decoding, whose statistics its backward cannot read."""
    return max(2, longest)


def _window(before: int | None, after: int | None) -> dict[str, int | None]:
    return {} if before is None else {"window_size_left": before, "window_size_right": after}


def _mask_type(after: int | None) -> int:
    return _CAUSAL_FROM_BOTTOM_RIGHT if after == 0 else _NO_MASK


@_attend.register_fake
def _shapes(query: Tensor, _key: Tensor, value: Tensor, starts: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, tokens, _ = query.shape
    longest = rest[2]
    is_flash = rest[-1]
    padded = (longest + _STATISTICS_UNIT - 1) // _STATISTICS_UNIT * _STATISTICS_UNIT
    statistics = (heads, tokens) if is_flash else (starts.shape[0] - 1, heads, padded)
    return (
        query.new_empty(1, tokens, heads, value.shape[3]),
        query.new_empty(statistics, dtype=torch.float32),
        query.new_empty(2, dtype=torch.int64),
    )


@_attend_backward.register_fake
def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(states.new_empty(states.transpose(1, 2).shape).transpose(1, 2) for states in arguments[4:7])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.numbers = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad_output.contiguous(), *ctx.saved_tensors, *ctx.numbers), *[None] * 11


_attend.register_autograd(_backward, setup_context=_keep)
