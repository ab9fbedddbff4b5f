import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwright.batching.grouping import LAYOUTS, LayoutPlan, computed_tokens_by_layout, economical_micro_batch
from batchwright.example import IGNORE, Example
from support.heads import HEADS
from support.oracle import lay_out
from support.strategies import causal_steps


def plan(layout, **settings):
    return LayoutPlan(layout=layout, head=HEADS["causal"], **settings)


def examples_in(batch):
    rows = zip(batch.inputs["input_ids"], batch.labels, batch.inputs["attention_mask"].sum(1), strict=True)
    return [(ids[:length].tolist(), labels[:length].tolist()) for ids, labels, length in rows]


@given(causal_steps, st.sampled_from(LAYOUTS), st.integers(1, 60))
def test_every_example_arrives_once_and_whole_within_the_budget(examples, layout, budget):
    batches = lay_out(examples, plan(layout), budget)
    assert sorted(e for b in batches for e in examples_in(b)) == sorted((e.input_ids, e.labels) for e in examples)
    for batch in batches:
        assert batch.computed_tokens == (batch.labels.size if layout == "padded" else len(batch.stream))
        assert batch.computed_tokens <= budget or len(batch.labels) == 1
        assert (batch.labels[batch.inputs["attention_mask"] == 0] == IGNORE).all()


@given(causal_steps)
def test_the_shared_layout_computes_each_needed_prefix_exactly_once(examples):
    (batch,) = lay_out(examples, plan("shared"), 10_000)
    last_labels = [np.flatnonzero(np.array(e.labels) != IGNORE)[-1] for e in examples]
    needed = {tuple(e.input_ids[:n]) for e, last in zip(examples, last_labels, strict=True) for n in range(1, last + 1)}
    assert len(batch.stream) == len(needed)


def test_examples_past_a_length_limit_get_a_micro_batch_each():
    examples = [Example([1] * n, [1] * n) for n in (3, 4, 9, 9)]
    for layout in LAYOUTS:
        assert [b.labels.shape for b in lay_out(examples, plan(layout, alone_above=8), 99)] == [(1, 9), (1, 9), (2, 4)]


def test_one_long_example_does_not_make_short_ones_pay_for_padding():
    examples = [Example([1] * n, [1] * n) for n in (900, 10, 10, 12)]
    assert computed_tokens_by_layout(examples, HEADS["causal"], 10_000) == {
        "padded": 936,
        "packed": 932,
        "shared": 899,
    }


def test_micro_batches_are_halved_unless_a_long_prefix_would_be_computed_again():
    def step(prefix, own):
        return [Example(ids := [1] * prefix + [2 + row] * own, ids) for row in range(16)]

    assert economical_micro_batch(step(1, 250), HEADS["causal"], 2048) == 1024
    assert economical_micro_batch(step(600, 60), HEADS["causal"], 2048) == 2048
