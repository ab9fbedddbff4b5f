"""One fused call a layer for what the variable-length kernels refuse: a relative bias, and without flash a window or
dropout.

Each sequence of a rounded stream becomes a row of a padded batch, for attention alone. All rows share one mask.

Shapes: H heads, T tokens, D head size; S rows of Q queries and K keys.
"""

import torch
from torch import Tensor
from torch.nn import functional

from batchwright.model.anatomy import compute_dtype
from batchwright.model.kernels import sdpa
from batchwright.model.kernels.base import AttentionCall, AttentionKernel
from batchwright.model.kernels.masks import CallKind, Scope
from batchwright.model.kernels.offsets import Offsets

# A bias's gradient has a number for each score while it is made. Tiles waste less on longer or more uneven rows.
_MOST_SCORES = 2**29
# Both fit in fp16, and their product, which the kernels hold in fp32, is below any real score.
_QUERY_FLAG = 2.0**8
_PADDING_FLAG = -(2.0**15)


class PaddedRows(AttentionKernel):
    name = "fused attention over padded rows"
    takes_tensors = True

    def serves(self, kind: CallKind) -> bool:
        return kind.fixed_rows and kind.banded and not kind.changes_scores

    def has_room(self, kind: CallKind, scope: Scope) -> bool:
        scores = scope.offsets.longest * scope.key_offsets(cross=kind.cross).longest
        return scope.offsets.sequences * kind.heads * scores <= _MOST_SCORES

    def attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        asking = call.mask.scope.offsets
        seen = call.mask.key_offsets
        dtype = compute_dtype(value)
        queries = _in_rows(query.to(dtype), asking)
        keys = _in_rows(key.to(dtype), seen)
        values = _in_rows(value.to(dtype), seen)
        if not call.causal:  # a causal query never reaches its row's padding
            queries, keys = _with_padding_hidden(queries, keys, seen)
        groups = query.shape[1] // key.shape[1]
        if groups > 1:
            keys = keys.repeat_interleave(groups, 2)
            values = values.repeat_interleave(groups, 2)
        queries, keys, values = (sdpa.aligned(each).transpose(1, 2) for each in (queries, keys, values))
        mask = _shared_mask(call, dtype)
        is_causal = call.causal and mask is None
        scale = call.scale(query.shape[3])
        output = sdpa.stock_attention(queries, keys, values, mask, call.dropout, is_causal, scale=scale)
        return _in_stream(output.transpose(1, 2)[..., : value.shape[3]], asking).unsqueeze(0)


def _in_rows(states: Tensor, offsets: Offsets) -> Tensor:
    """[1, H, T, D] to [S, L, H, D]. A row is padded with the tokens that follow it."""
    index = (offsets.starts[:-1, None] + offsets.places) % offsets.tokens
    return states.squeeze(0).transpose(0, 1).index_select(0, index.flatten()).view(*index.shape, states.shape[1], -1)


def _in_stream(rows: Tensor, offsets: Offsets) -> Tensor:
    """[S, L, H, D] to [T, H, D]."""
    tokens = torch.arange(offsets.tokens, device=rows.device)
    row = (tokens[:, None] >= offsets.starts[1:]).sum(1)
    return rows.flatten(0, 1).index_select(0, row * offsets.longest + tokens - offsets.starts[row])


def _with_padding_hidden(queries: Tensor, keys: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor]:
    """One more number in each head sinks the scores of padded keys. In the mask, each row would need its own."""
    is_padding = offsets.places >= offsets.starts.diff()[:, None]
    flags = (is_padding * _PADDING_FLAG).to(keys.dtype)[:, :, None, None].expand(*keys.shape[:3], 1)
    return functional.pad(queries, (0, 1), value=_QUERY_FLAG), torch.cat([keys, flags], -1)


def _shared_mask(call: AttentionCall, dtype: torch.dtype) -> Tensor | None:
    """[1, H or 1, Q, K] to be added to the scores."""
    reach = call.reach
    assert reach is not None
    if call.by_distance is None and call.mask.plain:
        return None
    places = call.mask.scope.offsets.places
    length = places.shape[0]
    distance = torch.arange(1 - length, length, device=places.device)
    table = (
        places.new_zeros((1, 2 * length - 1), dtype=dtype) if call.by_distance is None else call.by_distance[0, :, 0]
    )
    table = table.to(dtype)
    lowest = torch.finfo(dtype).min / 2
    if reach.before is not None:
        table = table.masked_fill(distance < -reach.before, lowest)
    if reach.after is not None:
        table = table.masked_fill(distance > reach.after, lowest)
    return _toeplitz(table, length).unsqueeze(0)


def _toeplitz(table: Tensor, length: int) -> Tensor:
    """[H, 2L - 1] values by distance to [H, L, L]. Rows of 2L, read as rows of 2L - 1, each move on by one."""
    repeated = functional.pad(table, (0, 1))[:, None].expand(-1, length + 1, -1).flatten(1)
    skewed = repeated[:, length - 1 : length - 1 + length * (2 * length - 1)]
    return skewed.view(-1, length, 2 * length - 1)[:, :, :length].contiguous()
