import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchwright
from batchwright.data.rows import BadRow
from batchwright.data.word_rule import WordRule, divided
from support.reading import columns, examples, records

TEXT = "Ann Lee left (York), I think."
TAGGED = (("Ann", "Lee", "left", "(", "York", ")", ",", "I", "think", "."), ("B-P", "I-P", "O", "O", "B-L", *"OOOOO"))
SPANS = [[0, 7, "P"], [14, 18, "L"]]


@pytest.mark.parametrize(
    ("trained_on", "text", "expected"),
    [
        ("He left , sadly .", "New York, (London).", "New York , ( London ) ."),
        ("He left, sadly. (Yes)", "New York, (London).", "New York, (London)."),
        (
            "Mr. Li 's well-known U.S. firm did n't . Go . Stop .",
            "Mr. Wu's e-mail isn't U.S. law.",
            "Mr. Wu 's e-mail is n't U.S. law .",
        ),
        ("@ann it's #fun ... ok !", "@bob that's #odd... ok!", "@bob that's #odd ... ok !"),
        ("3,000 or 2.5 , or more .", "1,500,or 7.25.", "1,500 , or 7.25 ."),
        ("我 在 北 京 。", "他去上海。", "他 去 上 海 。"),
        ("मैं दिल्ली में हूँ ।", "वह मुंबई गया।", "वह मुंबई गया ।"),
    ],
)
def test_raw_text_is_divided_as_the_training_words_were(trained_on, text, expected):
    rule = WordRule.from_json(json.loads(json.dumps(WordRule.of(trained_on.split()).to_json())))
    assert [text[start:end] for start, end in divided(text, rule)] == expected.split()


@given(words=st.lists(st.text("ab.,'-@n ", max_size=5)), text=st.text("abnt.,'-@( \n北"))
def test_dividing_loses_nothing_but_white_space(words, text):
    pieces = [text[start:end] for start, end in divided(text, WordRule.of(words))]
    assert all(pieces) and "".join(pieces) == "".join(text.split())


@pytest.mark.parametrize(
    "row",
    [
        {"text": TEXT, "label": SPANS},
        {"text": TEXT, "entities": json.dumps(SPANS[::-1])},
        [TEXT, {"entities": SPANS}],
        {"text": TEXT, "marks": [{"start_offset": a, "end_offset": b, "label": c} for a, b, c in SPANS]},
        {"text": TEXT, "spans": [{"start": a, "end": b, "label": c} for a, b, c in SPANS], "answer": "accept"},
        {
            "data": {"text": TEXT},
            "annotations": [{"result": [{"value": {"start": a, "end": b, "labels": [c]}} for a, b, c in SPANS]}],
        },
    ],
)
def test_every_tools_spans_give_the_same_tags(row):
    assert examples([row], "encoder") == [TAGGED] and columns([row], "encoder").schema == "entity spans"


def test_neighbouring_spans_stay_apart_and_a_row_may_have_none():
    rows = [{"text": "Oslo Rome-bound", "spans": [[0, 4, "L"], [5, 9, "L"]]}, {"text": "No one"}]
    assert [tags for _, tags in examples(rows, "encoder")] == [("B-L", "B-L", "O", "O"), ("O", "O")]


def test_a_span_that_ends_inside_a_word_is_pointed_out():
    (record,) = records([{"text": "Parisian food", "spans": [[0, 5, "L"]]}], "encoder")
    assert record.words == ("Paris", "ian", "food") and record.warnings


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 99, "P"]], "holds no words"),
        ([[0, 7, "P"], [4, 7, "L"]], "overlap"),
        ([{"start": 0, "end": 2, "label": "P", "text": "Ann"}], "holds 'An', not 'Ann'"),
    ],
)
def test_spans_that_cannot_be_right_are_bad_rows(spans, message):
    with pytest.raises(BadRow, match=message):
        records([{"text": TEXT, "spans": spans}], "encoder")


def test_a_tagger_divides_raw_text_and_gives_character_offsets(tiny_folder, tmp_path):
    rows = [{"tokens": ["in", "York", ",", "(", "city", ")"], "tags": ["IN", "N", "P", "P", "N", "P"]}] * 2
    batchwright.train(tiny_folder("bert"), rows, output_dir=tmp_path / "run", max_steps=1)
    text = "in  York, (London)"
    (row,) = batchwright.predict(tmp_path / "run", [{"tokens": text}])
    assert [span["text"] for span in row["prediction"]] == ["in", "York", ",", "(", "London", ")"]
    assert all(text[span["start_char"] : span["end_char"]] == span["text"] for span in row["prediction"])
