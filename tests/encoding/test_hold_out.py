import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwright.data.records import joined
from batchwright.encoding.hold_out import held_out_size
from support.encoding import prepared, questions


def inputs(result, split):
    return {joined(record.inputs[0]).lower() for record in result.sources[0].rows(split)}


@pytest.mark.parametrize(
    ("rows", "fraction", "size"),
    [(9, None, 0), (10, None, 1), (500, None, 32), (2000, None, 100), (10**6, None, 1000), (5, 0.01, 1), (2, 0.99, 1)],
)
def test_the_size_grows_with_the_data_up_to_a_cap(rows, fraction, size):
    assert held_out_size(rows, fraction) == size


@pytest.mark.parametrize("task", ["classify", "multilabel"])
@settings(max_examples=20)
@given(
    rows=st.lists(st.tuples(st.integers(0, 15), st.booleans(), st.sampled_from("aaabbcde")), min_size=5, max_size=30),
    seed=st.integers(0, 2**32 - 1),
)
def test_no_input_is_on_both_sides_and_training_keeps_every_label(task, rows, seed):
    rows = [{"text": f"{'City' if upper else 'city'} {number}", "label": label} for number, upper, label in rows]
    rows.append({"text": "river", "label": "rare"})
    result = prepared("bert", rows, task=task, seed=seed, eval_fraction=0.4)
    assert not inputs(result, "train") & inputs(result, "eval")
    assert all(result.summary.train.label_counts.values())
    assert len(result.train) + len(result.eval or ()) == len(rows)


@pytest.mark.parametrize(("kind", "as_chat"), [("llama", False), ("t5", False), ("llama", True)])
def test_rows_that_share_a_prompt_stay_together(kind, as_chat):
    rows = [{"prompt": f"question {number % 10}", "completion": f"answer {number}"} for number in range(40)]
    result = prepared(kind, rows, eval_fraction=0.2, as_chat=as_chat)
    held = [row.source_row % 10 for row in result.eval]
    assert len(held) == 8 and len(set(held)) == 2


def test_the_seed_decides_the_split_and_the_order_of_the_rows_does_not():
    rows = questions(100)
    held = inputs(prepared("llama", rows), "eval")
    assert len(held) == 10
    assert inputs(prepared("llama", rows[::-1]), "eval") == held != inputs(prepared("llama", rows, seed=1), "eval")


def test_one_whole_group_is_held_out_where_all_exceed_the_size():
    result = prepared("llama", questions(4) * 5)
    assert len(result.eval) == 5 and "not 2" in result.summary.notices[-1]


@pytest.mark.parametrize("rows", [questions(3), questions(1) * 20], ids=["few", "all alike"])
def test_data_that_cannot_be_split_is_all_trained_on_and_says_so(rows):
    result = prepared("llama", rows)
    assert result.eval is None and len(result.train) == len(rows)
    assert "No rows are held out" in result.summary.notices[-1]


def test_a_fraction_of_zero_holds_nothing_out():
    assert prepared("llama", questions(50), eval_fraction=0).eval is None
