"""Cover a stream's attention with a few dense tiles.

A tile is a run of queries with every key that any of them may see. Short examples share a tile, so that a common
prefix is gathered once for several of them; the longer the prefix, the larger the tile, which keeps the gathered keys
within a small multiple of the stream. Tiles of like shape are then stacked, so one kernel call serves them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwright.batching.stream import Indices, Stream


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
