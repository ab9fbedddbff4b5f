import json

import pytest

from batchwright.errors import BatchwrightError
from support.reading import examples, splits, table, values, write

A, B = '{"prompt": "a", "completion": "b"}', '{"prompt": "c", "completion": "d"}'
SQUAD = {
    "data": [
        {
            "title": "Rivers",
            "paragraphs": [
                {
                    "id": "p1",
                    "context": "The Nile.",
                    "qas": [{"id": "q1", "question": "Which?", "answers": [{"text": "Nile"}]}],
                },
                {"id": "p2", "context": "The Po.", "qas": [{"id": "q2", "question": "And?", "answers": []}]},
            ],
        }
    ],
    "version": "1.1",
}


@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n\n{B}",
        f"{A},\n{B},\n",
        f"{A}{B}\n",
        f"{A}\n\ufeff{B}\n",
        f"[\n{A},\n{B},\n]",
        f"// exported\n[{A},\n{B}]",
        f"```json\n{A}\n{B}\n```\n",
        f'{{"result": {{"count": 2, "items": [{A}, {B}]}}}}',
        f'{{"data": [\n{A},\n{B}\n]}}',
        f'{{"x1": {A}, "x2": {B}}}',
        '{"prompt": ["a", "c"], "completion": ["b", "d"]}',
        '{"columns": ["prompt", "completion"], "index": [0, 1], "data": [["a", "b"], ["c", "d"]]}',
        '[["prompt", "completion"], ["a", "b"], ["c", "d"]]',
        '["a", "b"]\n["c", "d"]\n',
        f'{A}\n{{"Prompt": "c", "COMPLETION": "d"}}',
    ],
)
def test_every_shape_of_json_gives_the_same_examples(tmp_path, content):
    assert examples(write(tmp_path / "a.txt", content)) == [("a", "b"), ("c", "d")]


def test_numbers_used_as_text_keep_their_spelling(tmp_path):
    assert examples(write(tmp_path / "a.jsonl", '{"prompt": 7, "completion": 1.50}')) == [("7", "1.50")]


@pytest.mark.parametrize("line", ['{"prompt": "x", ', "{'prompt': 'x'}", "42", f"{A} oops", "not json"])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_broken_line_is_one_bad_row_wherever_it_lies(tmp_path, line, position):
    lines = [A, B]
    lines.insert(position, line)
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    rows = values(table(path))
    assert rows.pop(position).startswith(f"{path}, line {position + 1}: ")
    assert rows == [json.loads(A), json.loads(B)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[\n{A},\n{B}\n{A}]", "line 4: broken JSON"),
        (f"[\n{A},\n{B}", "line 3: .*ends before"),
        ('[\n\n{"a": x}]', "line 3"),
    ],
)
def test_a_broken_document_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(BatchwrightError, match=message):
        values(table(write(tmp_path / "a.json", content)))


def test_rows_of_an_array_know_their_line_or_their_number(tmp_path):
    path = tmp_path / "a.json"
    assert [str(row.place) for row in table(write(path, f"[\n{A},\n\n{B}]"))] == [f"{path}, line {n}" for n in (2, 4)]
    assert str(list(table(write(path, f"[{A}, {B}]")))[1].place) == f"{path}, line 1, item 2"


def test_records_reach_nested_rows_and_the_levels_above(tmp_path):
    path = write(tmp_path / "a.json", json.dumps(SQUAD, indent=1))
    template = "{version} {title} {paragraphs.id} {id}"
    found = examples(path, records="data[].paragraphs[].qas", input=template, target="{answers[0].text}", max_rows=1)
    assert found == [("1.1 Rivers p1 q1", "Nile")]
    assert examples(path, records="data.paragraphs.qas", max_rows=1) == [("The Nile.\n\nWhich?", "Nile")]
    assert examples(SQUAD, records="data.paragraphs.qas", max_rows=1) == [("The Nile.\n\nWhich?", "Nile")]
    with pytest.raises(
        Exception, match=r"line 3, paragraphs\[1\].qas\[0\], column 'answers.0.text': the answer is missing"
    ):
        examples(path, records="data.paragraphs.qas")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (None, "--records data.paragraphs.asked"),
        ("rows", "Pass one of: --records data"),
        ("data.qas", "title, paragraphs"),
    ],
)
def test_a_missing_or_wrong_records_path_is_answered_with_what_there_is(tmp_path, records, message):
    with pytest.raises(BatchwrightError, match=message):
        examples(write(tmp_path / "a.json", json.dumps(SQUAD).replace("qas", "asked")), records=records)


def test_several_lists_are_splits_or_a_question(tmp_path):
    both = splits(write(tmp_path / "a.json", f'{{"test": [{B}], "train": [{A}]}}'))
    assert (values(both.main), values(both.eval)) == ([json.loads(A)], [json.loads(B)])
    with pytest.raises(BatchwrightError, match="--records old, --records new"):
        table(write(tmp_path / "a.json", f'{{"old": [{B}], "new": [{A}]}}'))


def test_one_conversation_with_tools_is_a_row_and_not_a_wrapper(tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "wave"}]}
    assert values(table(write(tmp_path / "a.json", json.dumps(row, indent=2)))) == [row]
