import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.rounding import SIZES_FOR_GRAPHS, round_up, rounded
from batchwright.batching.stream import build_stream
from batchwright.example import padded_rows
from batchwright.model.kernels.offsets import Offsets

ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=90), min_size=1, max_size=40)


def stream_of(rows, *, shared):
    real = padded_rows([[1] * len(row) for row in rows], 0).astype(bool)
    return build_stream(real, padded_rows(rows, 0) if shared else None)


def test_there_are_few_sizes_and_none_adds_over_an_eighth():
    sizes = {tokens: round_up(tokens, SIZES_FOR_GRAPHS, 64) for tokens in range(513, 16385)}
    assert len(set(sizes.values())) == 5 * SIZES_FOR_GRAPHS
    assert all(tokens <= size <= 1.125 * tokens for tokens, size in sizes.items())


@given(ROWS, st.booleans())
def test_rounding_keeps_each_example_and_adds_only_sequences_that_have_tokens(rows, shared):
    stream = stream_of(rows, shared=shared)
    longer = rounded(stream, SIZES_FOR_GRAPHS)
    assert len(longer) % 64 == 0 and np.array_equal(longer.source[: len(stream)], stream.source)
    assert np.array_equal(longer.slots, stream.slots) and longer.last_rank[len(stream) :].min() >= len(rows)
    offsets = Offsets.of(longer, torch.device("cpu"))
    assert offsets.starts.diff().min() > 0 and offsets.key_starts.diff().max() <= offsets.longest
    assert offsets.starts[-1] == offsets.tokens and offsets.key_starts[-1] <= offsets.keys
    assert (offsets.key_index is not None) == shared


@given(ROWS)
def test_duplicates_do_not_change_the_number_of_sequences(rows):
    streams = stream_of(rows, shared=False), stream_of([rows[0]] * len(rows), shared=True)
    assert len({Offsets.of(rounded(each, SIZES_FOR_GRAPHS), torch.device("cpu")).sequences for each in streams}) == 1
