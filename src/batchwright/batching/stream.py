"""A padded batch as one row of tokens with no padding and, where asked, each common prefix only once.

Examples are ranked in dictionary order, and each adds the tokens that the one before it does not hold. That lays
the prefix tree out depth first, so the examples that hold any one token have consecutive ranks: `first_rank` to
`last_rank`. Token q may look at token k exactly when q's first rank lies in k's range.

A few dense tiles cover the stream's attention.
A tile is a run of queries with every key that any of them may see. Short examples share a tile, so that a common
prefix is gathered once for several of them; the longer the prefix, the larger the tile, which keeps the gathered keys
within a small multiple of the stream. Tiles of like shape are then stacked, so one kernel call serves them all.

Shapes: B examples, L padded length, T tokens in the stream.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_BAND_QUERIES = 64, 512  # the fewest and the most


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
    may_share: bool = False
    """Whether common prefixes were looked for."""
    is_rounded: bool = False
    """Whether sequences that nothing reads bring it up to one of a few sizes."""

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
    source = []
    depth = []
    prefixes = []
    starts = [0]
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
        may_share=identities is not None,
    )


def _common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class _Tile:
    queries: Indices
    keys: Indices
    whole: bool


@dataclass(frozen=True)
class TileStack:
    queries: Indices
    """[tiles, Q] Stream indices. A short tile repeats its last query, whose second result is not used."""
    keys: Indices
    """[tiles, K] Stream indices; -1 pads a short tile."""
    whole: bool
    """Each tile is one entire example, so plain attention needs no mask but for padded keys."""


def cover(queries: Stream, keys: Stream, *, tile_tokens: int, waste: float) -> list[TileStack]:
    """`keys` is `queries` itself, or the encoder's stream. Stacking may add the share `waste` to the work."""
    tiles = sorted(_tiles(queries, keys, tile_tokens), key=lambda tile: (tile.whole, len(tile.keys), len(tile.queries)))
    stacks: list[list[_Tile]] = []
    for tile in tiles:
        if stacks and stacks[-1][0].whole == tile.whole and _waste([*stacks[-1], tile]) <= waste:
            stacks[-1].append(tile)
        else:
            stacks.append([tile])
    return [_stack(stack) for stack in stacks]


def bands(
    stack: TileStack, queries: Stream, keys: Stream, reach: tuple[int | None, int | None], cells: int
) -> Iterator[TileStack]:
    """Cut long tiles into runs of queries, each with the keys within `reach` of it: about `cells` pairs in all."""
    before, after = (len(queries) + len(keys) if limit is None else limit for limit in reach)
    for asking, seen in zip(stack.queries, stack.keys, strict=True):
        asking = np.unique(asking)
        seen = seen[seen >= 0]
        depths = keys.depth[seen]
        size = int(np.clip(cells // min(len(seen), before + after + _BAND_QUERIES[1]), *_BAND_QUERIES))
        for band in np.array_split(asking, -(-len(asking) // size)):
            own = queries.depth[band]
            near = np.flatnonzero((depths >= own.min() - before) & (depths <= own.max() + after))
            yield TileStack(band[None], seen[None, near[0] : near[-1] + 1], whole=False)


def _tiles(queries: Stream, keys: Stream, tile_tokens: int) -> Iterator[_Tile]:
    examples = len(queries.prefixes)
    first = 0
    while first < examples:
        if queries.starts[first] == queries.starts[first + 1]:  # a duplicate adds no tokens
            first += 1
            continue
        prefix = keys.prefixes[first]
        limit = max(tile_tokens, len(prefix) // 2)
        end = first + 1
        while end < examples and all(s.starts[end + 1] - s.starts[first] <= limit for s in (queries, keys)):
            end += 1
        own = np.arange(queries.starts[first], queries.starts[end])
        seen = np.concatenate([prefix, np.arange(keys.starts[first], keys.starts[end])])
        if end == first + 1 and 4 * len(prefix) <= len(own):
            # Repeating a short prefix's queries costs less than a mask does.
            yield _Tile(np.concatenate([prefix, own]), seen, whole=True)
        else:
            yield _Tile(own, seen, whole=False)
        first = end


def _waste(tiles: Sequence[_Tile]) -> float:
    stacked = len(tiles) * max(len(tile.queries) for tile in tiles) * max(len(tile.keys) for tile in tiles)
    return stacked / sum(len(tile.queries) * len(tile.keys) for tile in tiles) - 1


def _stack(tiles: Sequence[_Tile]) -> TileStack:
    queries = np.empty((len(tiles), max(len(tile.queries) for tile in tiles)), dtype=np.int64)
    keys = np.full((len(tiles), max(len(tile.keys) for tile in tiles)), -1, dtype=np.int64)
    for row, tile in enumerate(tiles):
        queries[row] = tile.queries[-1]
        queries[row, : len(tile.queries)] = tile.queries
        keys[row, : len(tile.keys)] = tile.keys
    return TileStack(queries, keys, tiles[0].whole)
