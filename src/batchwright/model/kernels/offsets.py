"""A stream as tensors, which is all that a compiled block or a recorded graph may know of it.

The tokens that an example adds to the stream are one sequence of queries. Its keys are the prefix that it takes over,
then those same tokens. No number that changes from pass to pass is held as a number: each is the size of a tensor.

Shapes: T tokens, S sequences, K keys of all sequences together, L keys of the longest one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwright.batching.rounding import round_up
from batchwright.batching.stream import Indices, Stream
from batchwright.model.anatomy import on_device

_SHORTEST_ROUNDED = 32


class Offsets(NamedTuple):
    starts: Tensor
    """[S + 1] In int32, as the kernels take them."""
    key_starts: Tensor
    key_index: Tensor | None
    """[K] Each key's place in the stream; None where that is its own. Any past `key_starts[-1]` are spare."""
    depth: Tensor
    """[T] Each token's place in its example."""
    places: Tensor
    """[L] 0, 1, 2, …"""

    @classmethod
    def of(cls, stream: Stream, device: torch.device) -> "Offsets":
        ranks = np.flatnonzero(np.diff(stream.starts))  # a duplicate adds no tokens
        starts = np.append(stream.starts[ranks], len(stream))
        keys = np.diff(starts) + [len(stream.prefixes[rank]) for rank in ranks]
        longest = int(keys.max())
        # A rounded stream gathers its keys even where it shares none, so that every pass is the same program.
        gathers = stream.may_share if stream.is_rounded else keys.sum() > len(stream)
        parts = [stream.depth, np.arange(round_up(longest, 1, _SHORTEST_ROUNDED) if stream.is_rounded else longest)]
        if gathers:
            parts.append(_key_index(stream, ranks))
        bounds = on_device(np.concatenate([starts, [0], keys.cumsum()]).astype(np.int32), device)
        query_starts, key_starts = _apart(bounds, [len(starts)] * 2)
        depth, places, *key_index = _apart(on_device(np.concatenate(parts), device), list(map(len, parts)))
        return cls(query_starts, key_starts, key_index[0] if gathers else None, depth, places)

    @property
    def sequences(self) -> int:
        return self.starts.shape[0] - 1

    @property
    def tokens(self) -> int:
        return self.depth.shape[0]

    @property
    def keys(self) -> int:
        return self.tokens if self.key_index is None else self.key_index.shape[0]

    @property
    def longest(self) -> int:
        return self.places.shape[0]


def _key_index(stream: Stream, ranks: Indices) -> Indices:
    own = (np.arange(stream.starts[rank], stream.starts[rank + 1]) for rank in ranks)
    index = np.concatenate(
        [part for rank, tokens in zip(ranks, own, strict=True) for part in (stream.prefixes[rank], tokens)]
    )
    if not stream.is_rounded:
        return index
    halves = round_up(max(3, -(-2 * len(index) // len(stream))), 2)
    # Spread over the stream, so that their gradients, which are zeros, do not queue for one row.
    return np.concatenate([index, np.arange(halves * len(stream) // 2 - len(index)) % len(stream)])


def _apart(joined: Tensor, sizes: list[int]) -> list[Tensor]:
    """Copies, since the compiler would tie a view's size to its base's."""
    return [part.clone() for part in joined.split(sizes)]
