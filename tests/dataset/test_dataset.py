import json
import pickle

import pytest
import transformers

import batchwright
from batchwright.data import reading
from batchwright.dataset.settling import encoder_for
from batchwright.errors import BatchwrightError
from batchwright.recipe import Recipe
from support.encoding import decode, new_tokenizer, prepared, questions, sides, source_of, tiny_source

LONG = " ".join(["the river is in the city"] * 20)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 7)
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(tmp_path / "cache"))


def labelled(*labels):
    return [{"text": f"city {number}", "label": label} for number, label in enumerate(labels)]


def said(result):
    return "\n".join(result.summary.notices)


def jsonl(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")
    return path


ROWS = {
    "generate": questions(20),
    "text": [{"text": f"{number} {LONG}"} for number in range(3)],
    "classify": labelled(*["good", "bad"] * 10),
    "multilabel": labelled(*[["good"], ["bad", "good"]] * 10),
    "regress": labelled(*(number / 7 for number in range(20))),
    "tag": [{"tokens": ["the", f"x{number}"], "tags": ["O", "B-X"]} for number in range(20)],
}


@pytest.mark.parametrize(
    ("kind", "task"),
    [("llama", "generate"), ("t5", "generate"), ("llama", "text"), ("llama", "classify"), ("t5", "classify")]
    + [("bert", task) for task in ROWS if task != "generate"],
)
def test_the_store_gives_back_what_a_restored_recipe_encodes(kind, task):
    result = prepared(kind, ROWS[task], task=task, max_length=24, hold_out=False)
    recipe = Recipe.from_json(json.loads(json.dumps(result.recipe.to_json())))
    assert recipe == result.recipe
    encoded = encoder_for(tiny_source(kind), recipe).encode(list(result.sources[0].rows("train")))
    expected = [example for row in encoded for example in row.examples]
    store = pickle.loads(pickle.dumps(result.train))
    assert store.examples(range(len(store))) == expected
    assert store.tokens == sum(store.task.head.tokens(example) for example in expected)
    assert store.supervised().tolist() == [store.task.head.items(example) for example in expected]
    assert json.loads(json.dumps(result.summary.to_json()))["train"]["examples"] == len(expected)


def test_blocks_of_text_count_as_rows_and_know_their_source():
    store = prepared("bert", ROWS["text"], max_length=64, hold_out=False).train
    assert [row.source_row for row in store] == [0, 0, 1, 1, 2, 2]


def test_a_chats_examples_stay_in_one_row(tmp_path):
    template = tmp_path / "last-turns.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content if loop.last or m.role != 'assistant' else 'gone' }}</s>"
        "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    turns = [{"role": role, "content": "city"} for role in ("user", "assistant") * 2]
    rows = [{"messages": [{"role": "system", "content": "x"}, *turns[2:]]}] + [
        {"messages": [{"role": "user", "content": str(number)}, *turns[1:]]} for number in range(19)
    ]
    result = prepared("llama", rows, chat_template=template, eval_fraction=0.5)
    for store in (result.train, result.eval):
        assert [len(row.examples) for row in store] == [2 if row.source_row else 1 for row in store]
        assert store.to_dataset()["input_ids"] == [example.input_ids for example in store.examples(range(len(store)))]


def test_a_late_answer_with_its_own_space_moves_every_newline_to_the_answers():
    result = prepared("llama", [*questions(20), {"prompt": "what:", "completion": " city"}], hold_out=False)
    first, last = ([decode("llama", side) for side in sides(example)] for example in result.train.examples([0, 20]))
    assert (first, last) == (["<s>question 0:", "\nanswer 0</s>"], ["<s>what:", " city</s>"])
    assert result.recipe.newline == "answer" and len(result.train) == 21


def test_the_first_bad_row_stops_the_run_with_its_place(tmp_path):
    path = jsonl(tmp_path / "rows.jsonl", [*questions(2), {"prompt": "what", "completion": "</s>"}, "{broken"])
    with pytest.raises(BatchwrightError, match=r"(?s)rows\.jsonl, line 3, column 'completion'.*--bad-rows skip"):
        prepared("llama", path)


def test_skipped_rows_are_counted_and_listed_and_keep_their_numbers(tmp_path):
    path = jsonl(tmp_path / "rows.jsonl", [*questions(2), {"prompt": "what"}, "{broken", *questions(1)])
    result = prepared("llama", path, bad_rows="skip")
    assert [row.source_row for row in result.train] == [0, 1, 4]
    assert result.train.place(2).endswith("line 5") and result.summary.train.skipped == 2
    assert "line 3" in said(result) and "line 4" in said(result)


def test_data_whose_rows_are_all_skipped_is_refused():
    with pytest.raises(BatchwrightError, match="no usable rows"):
        prepared("llama", [{"prompt": "what", "completion": "</s>"}], bad_rows="skip")


def test_cuts_and_unknown_characters_are_counted_and_shown():
    rows = [{"prompt": LONG, "completion": "a < b"}, {"prompt": "what", "completion": LONG}, *questions(1)]
    result = prepared("t5", rows, max_length=11, max_target_length=20, hold_out=False)
    train = result.summary.train
    assert {part: (cut.rows, cut.tokens) for part, cut in train.cuts.items()} == {"input": (1, 110), "answer": (1, 101)}
    assert (train.unknown["answer"].rows, train.unknown["answer"].characters) == (1, "<")
    assert "cut in 1 of the 3 rows" in said(result) and "1 of the 3 answers" in said(result)
    assert [kind for kind, _ in result.summary.example] == ["context", "cut", "context", "learned"]
    assert "".join(text for _, text in result.summary.example) == f"{LONG}</s>\n→ a <unk> b</s>"


@pytest.mark.parametrize(
    ("kind", "task", "learned"),
    [
        ("sentencepiece", "generate", ["answer 0</s>"]),
        ("bert", "classify", ["good"]),
        ("bert", "multilabel", ["good"]),
        ("bert", "regress", ["0.0"]),
        ("bert", "tag", ["/O", "/B-X"]),
    ],
)
def test_the_shown_example_marks_what_is_learned(kind, task, learned):
    segments = prepared(kind, ROWS[task], task=task, hold_out=False).summary.example
    assert [text for kind, text in segments if kind == "learned"] == learned


def test_default_lengths_cut_only_what_the_model_cannot_take():
    rows = [{"prompt": "7" * count + "\n", "completion": "7"} for count in (508, 600, 1100)]
    assert prepared("llama", rows).train.lengths().tolist() == [512, 512, 512]
    assert prepared("llama", rows).summary.train.cuts["input"].rows == 2
    assert prepared("t5", rows).train.lengths().tolist() == [510, 602, 1024]
    assert prepared("t5", rows, max_length=2000).train.longest == 1102


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("generate", {"max_length": 513}, "only 512"),
        ("classify", {"max_target_length": 5}, "has none"),
        ("generate", {"chat_template": "absent.jinja"}, "--as-chat"),
        ("generate", {"chat_template": "absent.jinja", "as_chat": True}, "absent.jinja"),
        ("generate", {"eval_data": questions(1), "eval_fraction": 0.1}, "both"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(task, options, cause):
    with pytest.raises(BatchwrightError, match=cause):
        prepared("llama", ROWS[task], task=task, **options)


def test_a_token_beyond_the_models_vocabulary_is_named():
    tokenizer = new_tokenizer("llama")
    info = source_of(transformers.LlamaConfig(vocab_size=len(tokenizer)), tokenizer)
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(BatchwrightError, match="3: the token '<new>'"):
        prepared(info, [*questions(2), {"prompt": "what", "completion": "<new>"}])


@pytest.mark.parametrize(
    ("labels", "expected"), [(["10", "9", "-1"], ("-1", "9", "10")), (["pos", "neg", "mid"], ("mid", "neg", "pos"))]
)
def test_labels_are_ordered_by_value_or_name(labels, expected):
    assert prepared("bert", labelled(*labels), task="classify").recipe.labels == expected


def test_a_head_that_has_the_labels_keeps_its_ids():
    names = {0: "pos", 1: "mid", 2: "neg"}
    config = transformers.BertConfig(architectures=["BertForSequenceClassification"], id2label=names)
    info = source_of(config, tiny_source("bert").tokenizer)
    result = prepared(info, labelled("neg", "pos"))
    assert result.recipe.labels == ("pos", "mid", "neg")
    assert [example.labels for example in result.train.examples([0, 1])] == [2, 0]
    assert prepared(info, labelled("neg", "other")).recipe.labels == ("neg", "other")


def test_labels_that_differ_in_case_are_pointed_out():
    assert "look alike" in said(prepared("bert", labelled("Good", "good", "bad")))


def test_a_single_class_is_refused_for_training():
    with pytest.raises(BatchwrightError, match="only the label 'good'"):
        prepared("bert", labelled("good", "good"))


def test_eval_labels_unseen_in_training_are_named():
    train, evaluation = labelled("good", "bad", "bad"), labelled("odd", "good", "new")
    with pytest.raises(BatchwrightError, match="'new', 'odd'"):
        prepared("bert", train, eval_data=evaluation)
    for lenient in ({"bad_rows": "skip"}, {"max_rows": 3}):
        result = prepared("bert", train, eval_data=evaluation, **lenient)
        assert len(result.eval) == 1 and "'odd'" in said(result) and "'new'" in said(result)


def test_duplicates_and_overlap_with_the_eval_rows_are_counted():
    evaluation = [{"prompt": "question 1:", "completion": "another"}, {"prompt": "new", "completion": "answer 1"}]
    result = prepared("llama", questions(3) + questions(2), eval_data=evaluation)
    assert (result.summary.train.duplicates, result.summary.overlap) == (2, 1)
    assert "1 of the 2 eval rows" in said(result)


def test_eval_rows_follow_the_training_rows_recipe():
    (example,) = prepared(
        "bert", labelled("good", "bad", "odd"), max_length=3, eval_data=labelled("odd")
    ).eval.examples([0])
    assert (len(example.input_ids), example.labels) == (3, 2)


def test_the_fingerprint_follows_the_examples_and_not_the_path(tmp_path):
    first, second = (jsonl(tmp_path / name, questions(20)) for name in ("a.jsonl", "b.jsonl"))
    fingerprint = prepared("llama", first).fingerprint
    assert prepared("llama", second).fingerprint == fingerprint
    others = [prepared("llama", first, seed=1), prepared("llama", first, max_target_length=2), prepared("t5", first)]
    assert fingerprint not in [other.fingerprint for other in others]


def test_the_fingerprint_follows_the_thumbs():
    rows = [{"prompt": f"city {n}", "completion": f"river {n}", "label": n % 2 == 0} for n in range(4)]
    flipped = [row | {"label": not row["label"]} for row in rows]
    assert prepared("llama", rows).fingerprint != prepared("llama", flipped).fingerprint


def test_unused_tokens_share_one_notice(tiny_folder):
    tokens = [f"<tag{number}>" for number in range(100)]
    summary = batchwright.preview(tiny_folder("llama"), questions(4), add_tokens=tokens).summary
    (notice,) = [notice for notice in summary.notices if "<tag" in notice]
    assert "100 of the new tokens" in notice and "'<tag0>'" in notice


def test_max_rows_of_a_file_that_is_sorted_by_label_says_how_many_classes_it_misses():
    rows = [{"text": f"city {number}", "label": f"class {number // 20}"} for number in range(200)]
    assert "sees only 3 of its 10 classes" in said(prepared("bert", rows, max_rows=50))
    assert "sorted by label" not in said(prepared("bert", rows, max_rows=190))
