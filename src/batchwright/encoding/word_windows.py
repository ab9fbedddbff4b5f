"""Read a long text in overlapping windows of whole words, so that a tagger gives every word a tag.

It imports only the standard library, since a tagger's ONNX export takes this file along.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

OVERLAP = 128


class WordWindow(NamedTuple):
    ids: list[int]
    """With the special tokens around them."""
    starts: dict[int, int]
    """For each word in it, by its index in the text: the index in `ids` of its first token."""


def word_windows(
    words: Sequence[list[int]], head: list[int], tail: list[int], max_length: int | None
) -> list[WordWindow]:
    """Divide the words' ids among windows that overlap by at most 128 tokens, and at most half.

    A word with no tokens is in none. One that is longer than a window keeps its first tokens.
    """
    room = sum(map(len, words)) if max_length is None else max_length - len(head) - len(tail)
    kept = [(index, ids[:room]) for index, ids in enumerate(words) if ids]
    edges = list(accumulate((len(ids) for _, ids in kept), initial=0))
    overlap = min(OVERLAP, room // 2)
    windows = []
    first = 0
    while first < len(kept):
        stop = bisect_right(edges, edges[first] + room) - 1
        body = [token for _, ids in kept[first:stop] for token in ids]
        starts = {kept[n][0]: len(head) + edges[n] - edges[first] for n in range(first, stop)}
        windows.append(WordWindow(head + body + tail, starts))
        if stop == len(kept):
            break
        # The overlap gives way where it would leave no room for the next word.
        first = bisect_left(edges, max(edges[stop] - overlap, edges[stop + 1] - room))
    return windows


def tag_positions(windows: Sequence[WordWindow], words: int) -> list[int | None]:
    """Find each word's tag: the index of its token among those of all windows, one window after another.

    A word takes it from the window in which it lies farthest from an end, and from the earlier of two such.
    A word with no tokens gets None.
    """
    positions: list[int | None] = [None] * words
    contexts = [-1] * words
    before = 0
    for window in windows:
        for word, start in window.starts.items():
            context = min(start, len(window.ids) - 1 - start)
            if context > contexts[word]:
                contexts[word] = context
                positions[word] = before + start
        before += len(window.ids)
    return positions
