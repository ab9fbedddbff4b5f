import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.grouping import LayoutPlan
from batchwright.batching.layouts import micro_batch
from batchwright.batching.stream import build_stream, cover
from support.heads import HEADS
from support.strategies import causal_steps


@given(causal_steps, st.sampled_from(["packed", "shared"]), st.integers(1, 30), st.sampled_from([0.0, 0.5]))
def test_in_its_tile_every_token_sees_its_own_past_and_nothing_else(examples, layout, tile_tokens, waste):
    stream = micro_batch(examples, LayoutPlan(layout=layout, head=HEADS["causal"])).stream
    past = {token: row[: place + 1].tolist() for row in stream.slots for place, token in enumerate(row) if token >= 0}
    covered = set()
    for stack in cover(stream, stream, tile_tokens=tile_tokens, waste=waste):
        for queries, keys in zip(stack.queries, stack.keys, strict=True):
            keys = keys[keys >= 0]
            for query in queries:
                rank = stream.first_rank[query]
                related = (stream.first_rank[keys] <= rank) & (rank <= stream.last_rank[keys])
                assert keys[related & (stream.depth[keys] <= stream.depth[query])].tolist() == past[query]
                covered.add(query)
    assert covered == set(range(len(stream)))


def test_a_long_prefix_is_not_gathered_once_for_each_example():
    identities = np.zeros((200, 4020), dtype=np.int64)
    identities[:, 4000] = np.arange(200)
    stream = build_stream(np.ones(identities.shape, dtype=bool), identities)
    assert sum(stack.keys.size for stack in cover(stream, stream, tile_tokens=128, waste=0.0)) < 3 * len(stream)
