"""A padded batch as one row of tokens with no padding and, where asked, each common prefix only once.

Examples are ranked in dictionary order, and each adds the tokens that the one before it does not hold. That lays
the prefix tree out depth first, so the examples that hold any one token have consecutive ranks: `first_rank` to
`last_rank`. Token q may look at token k exactly when q's first rank lies in k's range.

Shapes: B examples, L padded length, T tokens in the stream.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Stream:
    source: Indices
    """[T] Where each token lies in the flattened padded batch."""
    slots: Indices
    """[B, L] Where each padded position lies in the stream; -1 at padding."""
    depth: Indices
    """[T] Each token's place in its example."""
    first_rank: Indices
    last_rank: Indices
    starts: Indices
    """[B + 1] By rank: where the tokens that an example adds begin."""
    prefixes: tuple[Indices, ...]
    """By rank: the tokens that an example takes over from earlier ones."""

    def __len__(self) -> int:
        return len(self.source)


def build_stream(real: NDArray[np.bool_], identities: Indices | None = None) -> Stream:
    """`real` [B, L] marks the tokens to compute. With `identities` [B, L], equal prefixes of them are shared.

    Without, ranks are row numbers, which lets a decoder's stream line up with its encoder's.
    """
    rows, width = real.shape
    columns = [np.flatnonzero(row) for row in real]
    tokens = None if identities is None else [identities[row, columns[row]] for row in range(rows)]
    order = range(rows) if tokens is None else sorted(range(rows), key=lambda row: tokens[row].tolist())

    slots = np.full((rows, width), -1, dtype=np.int64)
    last_rank = np.empty(int(real.sum()), dtype=np.int64)
    source, depth, prefixes, starts = [], [], [], [0]
    path = np.empty(0, dtype=np.int64)
    for rank, row in enumerate(order):
        common = _common_length(tokens[order[rank - 1]], tokens[row]) if tokens is not None and rank else 0
        added = len(columns[row]) - common
        prefixes.append(path[:common])
        path = np.concatenate([path[:common], np.arange(starts[-1], starts[-1] + added)])
        slots[row, columns[row]] = path
        last_rank[path] = rank
        source.append(row * width + columns[row][common:])
        depth.append(np.arange(common, common + added))
        starts.append(starts[-1] + added)
    return Stream(
        source=np.concatenate(source).astype(np.int64),
        slots=slots,
        depth=np.concatenate(depth).astype(np.int64),
        first_rank=np.repeat(np.arange(rows, dtype=np.int64), np.diff(starts)),
        last_rank=last_rank[: starts[-1]],
        starts=np.array(starts, dtype=np.int64),
        prefixes=tuple(prefixes),
    )


def _common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
