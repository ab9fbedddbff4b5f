"""Tokenizes a very long text a slice at a time, since a tokenizer takes some 200 bytes for each character at once.

Each slice starts at a token of the one before, and the two are joined at a token's edge well inside both. So the tokens
are those of the whole text, unless a single word is longer than that overlap.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

LONG_TEXT = 1_000_000
"""In characters. No stretch of a plain text file is longer."""
_SLICE = 100_000
_OVERLAP = 4_000

Span = tuple[int, int]


class PackedOffsets(Sequence[Span]):
    """As a list of pairs, in an eighth of its memory."""

    def __init__(self, offsets: np.ndarray) -> None:
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> list[Span]: ...
    def __getitem__(self, index: int | slice) -> Span | list[Span]:
        if isinstance(index, slice):
            return [(start, end) for start, end in self._offsets[index].tolist()]
        start, end = self._offsets[index].tolist()
        return start, end


def in_slices(backend: object, text: str) -> tuple[list[int], PackedOffsets]:
    """The ids, and the characters that each token covers."""
    ids: list[int] = []
    offsets = []
    numbers: dict[int, int] = {}  # so that equal ids are one object
    for own_ids, own_offsets in _joined_slices(backend, text):
        ids += map(numbers.setdefault, own_ids, own_ids)
        offsets.append(own_offsets)
    return ids, PackedOffsets(np.concatenate(offsets))


def _joined_slices(backend: Any, text: str) -> Iterator[tuple[list[int], np.ndarray]]:
    start = 0
    done = 0  # the tokens that start before this character have been given
    while done < len(text):
        end = start + _SLICE
        encoding = backend.encode(text[start:end], add_special_tokens=False)
        offsets = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2) + start
        starts = offsets[:, 0].tolist()
        first = bisect_left(starts, done)
        last = len(starts) if end >= len(text) else bisect_left(starts, end - _OVERLAP // 2)
        yield encoding.ids[first:last], offsets[first:last]
        if last == len(starts):  # no token starts near the slice's end, so there is no edge to join at
            start = end
            done = end
        else:
            start = starts[bisect_left(starts, end - _OVERLAP)]
            done = starts[last]
