from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.grouping import LAYOUTS, LayoutPlan, share_among_ranks
from batchwright.example import Example
from support.heads import HEADS
from support.strategies import causal_steps


@given(causal_steps, st.sampled_from(LAYOUTS), st.integers(1, 12))
def test_no_example_is_repeated_or_dropped(examples, layout, ranks):
    shares = share_among_ranks(examples, LayoutPlan(layout=layout, head=HEADS["causal"]), ranks)
    assert len(shares) == ranks
    assert sorted(id(example) for share in shares for example in share) == sorted(map(id, examples))


def test_examples_with_a_common_prefix_stay_on_one_rank():
    rows = [[schema] * 50 + [question, 9] for question in range(4) for schema in (5, 6)]
    shares = share_among_ranks([Example(r, r) for r in rows], LayoutPlan(layout="shared", head=HEADS["causal"]), 2)
    assert [[example.input_ids[0] for example in share] for share in shares] == [[5] * 4, [6] * 4]


def test_ranks_get_equal_work_rather_than_equal_counts():
    examples = [Example([1] * n, 0) for n in (10, 10, 30, 10)]
    shares = share_among_ranks(examples, LayoutPlan(layout="packed", head=HEADS["classify"]), 2)
    assert [len(share) for share in shares] == [1, 3]
