import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwright.data.records import joined
from batchwright.dataset.hold_out import held_out_size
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


def held(result, source=0):
    return [row.source_row for row in result.sources[source].eval]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"input": "Q: {prompt} A:"}),
        ("llama", {"as_chat": True}),
        ("llama", {"input": "Q: {prompt}", "system": "be brief"}),
        ("t5", {"input": "summary: {prompt}"}),
    ],
)
def test_neither_the_template_nor_the_model_has_a_say(kind, options):
    rows = questions(60)
    assert held(prepared(kind, rows, **options)) == held(prepared("llama", rows))


def test_every_class_that_has_two_rows_is_held_out_and_the_others_are_named():
    sizes = {"a": 200, "b": 60, "c": 20, "d": 8, "e": 4, "f": 3, "g": 2, "h": 2, "lone": 1}
    rows = [{"text": f"{label} {n}", "label": label} for label, size in sizes.items() for n in range(size)]
    for seed in range(3):
        summary = prepared("bert", rows, seed=seed).summary
        assert summary.eval.rows == 30
        assert [label for label, count in summary.eval.label_counts.items() if not count] == ["lone"]
        assert any(notice.endswith("over the others: 'lone'.") for notice in summary.notices)


def test_the_usual_number_grows_for_many_classes_and_a_given_share_does_not():
    rows = [{"text": f"city {n}", "label": f"class {n % 20}"} for n in range(100)]
    assert list(prepared("bert", rows).summary.eval.label_counts.values()) == [1] * 20
    assert len(prepared("bert", rows, eval_fraction=0.1).eval) == 10


def test_rows_that_differ_only_in_their_system_prompts_are_still_held_out():
    rows = [{"system": f"text {n}", "prompt": "summary", "completion": f"answer {n}"} for n in range(30)]
    assert len(prepared("llama", rows, as_chat=True).eval) == 3
