"""Which rows to keep from training, so as to evaluate on them.

Rows with the same input form a group and stay together. Groups are ordered by a hash of the seed and their input, so
the rows' order has no say, and are taken in turn while they fit and while training keeps every label.
"""

from itertools import pairwise

import numpy as np

from batchwright.encoding.store import ExampleStore

FEWEST_ROWS = 10
_USUAL_LEAST, _MOST = 32, 1000


def held_out_size(rows: int, fraction: float | None) -> int:
    """By default a twentieth, within bounds: enough for a steady loss, and little beside the training."""
    if fraction is not None:
        return min(max(1, round(fraction * rows)), rows - 1)
    return min(_MOST, max(rows // 20, min(rows // FEWEST_ROWS, _USUAL_LEAST)))


def choose_held_out(store: ExampleStore, size: int, seed: int) -> np.ndarray:
    """A mask over the rows, with `size` of them set where the groups and labels allow it."""
    ranks = _scrambled(store.per_row("input_key").to_numpy(), seed)
    order = np.argsort(ranks, kind="stable")
    edges = np.flatnonzero(np.concatenate([[True], np.diff(ranks[order]) != 0, [True]]))
    labels = _LabelStock(store)
    held = np.zeros(len(store), dtype=bool)
    # Where every group is larger than the size, one whole group is better than none.
    for room, one_only in ((size, False), (len(store) // 2, True)):
        for start, end in pairwise(edges):
            if end - start <= room and labels.take(order[start:end]):
                held[order[start:end]] = True
                room -= int(end - start)
                if room == 0 or one_only:
                    break
        if held.any() or size == 0:
            break
    return held


class _LabelStock:
    """How many training rows each label has left."""

    def __init__(self, store: ExampleStore) -> None:
        nothing = np.empty(0, dtype=np.int64)
        rows, ids = store.label_ids() if store.recipe.objective.named_labels else (nothing, nothing)
        self._ids: np.ndarray = ids
        self._edges = np.searchsorted(rows, np.arange(len(store) + 1))
        self._left = np.bincount(self._ids)

    def take(self, rows: np.ndarray) -> bool:
        if not len(self._ids):
            return True
        wanted = np.concatenate([self._ids[self._edges[row] : self._edges[row + 1]] for row in rows])
        ids, counts = np.unique(wanted, return_counts=True)
        if (self._left[ids] <= counts).any():
            return False
        self._left[ids] -= counts
        return True


def _scrambled(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's mixing step. It is one-to-one, so different inputs stay different."""
    mixed: np.ndarray = keys + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed
