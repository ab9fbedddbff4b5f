"""No eval row is one that the model is trained on: in another DATA, in another shape, or in an earlier run."""

import json
import shutil
from pathlib import Path

import pytest

import batchwright
from batchwright.dataset.dataset import prepare_dataset
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions
from batchwright.run.folder import RunFolder
from support import training
from support.encoding import prepared, questions
from support.runs import read_lines, write_lines

ROWS = [row | {"title": f"river {number}"} for number, row in enumerate(questions(60))]


def as_chats(rows, wording="{}"):
    return [
        {
            "messages": [
                {"role": "system", "content": "be brief"},
                {"role": "user", "content": wording.format(row["prompt"])},
                {"role": "assistant", "content": row["completion"]},
            ]
        }
        for row in rows
    ]


def answers(result, split):
    """Each row's answer is its own, however it is prompted."""
    records = (record for source in result.sources for record in source.rows(split))
    return {record.row.get("completion") or record.row["messages"][-1]["content"] for record in records}


def train(model, data, folder, **options):
    return batchwright.train(model, data, output_dir=folder, max_steps=1, metric_rows=0, **options).output_dir


@pytest.fixture(scope="module")
def first(tiny_folder, tmp_path_factory):
    """A run on ROWS, and the answers of those that it held out."""
    folder = tmp_path_factory.mktemp("first")
    data = write_lines(folder / "rows.jsonl", ROWS)
    return train(tiny_folder("llama"), data, folder / "run"), answers(prepared("llama", ROWS), "eval")


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (ROWS[20:] + questions(200)[60:], {}),
        (as_chats(ROWS[::2]), {}),
        (as_chats(ROWS[::2], "Q: {}"), {"input": "Q: {prompt}"}),
    ],
    ids=["plain rows", "chats", "chats that hold the template"],
)
def test_rows_that_two_data_share_are_on_one_side(other, options):
    result = prepared("llama", [ROWS, other], **options)
    assert all(source.eval for source in result.sources)
    assert not answers(result, "train") & answers(result, "eval")
    assert len(result.train) + len(result.eval) == len(ROWS) + len(other)


def test_rows_of_an_eval_split_that_any_data_trains_on_are_not_scored(tmp_path):
    write_lines(tmp_path / "train.jsonl", ROWS[:30])
    write_lines(tmp_path / "test.jsonl", ROWS[28:40])
    result = prepared("llama", [tmp_path, as_chats(ROWS[37:])])
    assert not answers(result, "train") & answers(result, "eval")
    assert [row.source_row for row in result.sources[0].eval][:7] == list(range(2, 9))
    assert any("of the 12 rows" in notice and "left out of the scores" in notice for notice in result.summary.notices)


def test_an_eval_split_that_copies_training_rows_gives_way_to_held_out_ones_also_on_resuming(model, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_lines(data / "train.jsonl", ROWS)
    write_lines(data / "test.jsonl", ROWS[:12])
    result = prepared("llama", data)
    assert len(result.eval) == 6 and not answers(result, "train") & answers(result, "eval")
    assert any("test.jsonl is not scored" in notice for notice in result.summary.notices)
    assert len(prepared("llama", data, eval_data=data / "test.jsonl").eval) == 12
    options = {"max_steps": 2, "metric_rows": 0, "eval_fraction": None}
    whole, _ = training.train(model("llama"), data, tmp_path / "whole", **options)
    training.train(model("llama"), data, tmp_path / "parted", stop_after=1, **options)
    resumed, _ = training.train(model("llama"), data, tmp_path / "parted", resume=True, **options)
    assert resumed.metrics["eval_loss"] == whole.metrics["eval_loss"]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"seed": 1}),
        (ROWS, {"input": "Q: {prompt}"}),
        (ROWS, {"input": "title", "target": "completion"}),
        (ROWS, {"system": "be brief", "eval_fraction": 0.5}),
        (as_chats(ROWS), {"seed": 2}),
    ],
)
def test_a_later_run_holds_out_only_what_the_first_did(first, rows, options):
    run, held = first
    assert answers(prepared(ModelSource.open(run), rows, **options), "eval") == held


def test_a_third_run_knows_the_rows_of_the_first(first, tmp_path):
    run, held = first
    second = train(run, questions(120)[100:], tmp_path / "second", eval_fraction=0)
    found = answers(prepared(ModelSource.open(second), questions(120), eval_fraction=0.6, seed=3), "eval")
    assert found == held | {f"answer {number}" for number in range(60, 100)}
    result = prepared(ModelSource.open(second), questions(120)[100:])
    assert result.eval is None and any("an earlier run trained" in notice for notice in result.summary.notices)


def test_given_eval_rows_that_an_earlier_run_trained_on_are_counted(first):
    run, held = first
    result = prepared(ModelSource.open(run), questions(80)[60:], eval_data=ROWS)
    assert result.summary.overlap == len(ROWS) - len(held)


def test_blocks_of_a_text_are_not_held_out_once_it_was_trained_on_in_other_blocks(tiny_folder, tmp_path):
    text = [{"text": " ".join(f"city {number}" for number in range(300))}]
    run = train(tiny_folder("llama"), text, tmp_path / "run", max_length=32)
    before = prepared(ModelSource.open(tiny_folder("llama")), text, max_length=32)
    again = prepared(ModelSource.open(run), text, max_length=32, seed=1)
    assert [row.examples for row in again.eval] == [row.examples for row in before.eval]
    assert prepared(ModelSource.open(run), text, max_length=29).eval is None


def test_a_run_keeps_its_rows_when_its_own_folder_has_become_its_model(first):
    source = ModelSource.open(first[0])
    again = prepare_dataset(source, ROWS, DataOptions(), resumed=source.record)
    assert again.fingerprint == source.record.fingerprint and answers(again, "eval") == first[1]


def test_an_export_holds_no_trace_of_the_rows_and_a_run_from_it_keeps_the_first_seed(first, tmp_path):
    run, held = first
    keys = RunFolder(run).record().summary["row_history"]
    batchwright.export(run, output_dir=tmp_path / "out")
    exported = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert keys["trained"].encode() not in exported and keys["held_out"].encode() not in exported
    result = prepared(ModelSource.open(tmp_path / "out"), ROWS, seed=1)
    assert answers(result, "eval") == held
    assert any("are not known here" in notice for notice in result.summary.notices)


def test_a_run_of_the_first_release_is_divided_again_to_learn_its_rows(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    shutil.copytree(stored / "seq2seq", tmp_path / "run")
    source = ModelSource.open(tmp_path / "run")
    rows = read_lines(stored / "seq2seq.jsonl")
    options = DataOptions(input=("summary: {q}",), target="a")
    (unseen,) = prepare_dataset(source, rows, options, resumed=source.record).eval
    grown = [*rows, {"q": "a new question", "a": "card"}]
    result = prepared(source, grown, seed=5, eval_fraction=0.5)
    assert [row.source_row for row in result.eval] == [unseen.source_row, len(rows)]


def test_a_damaged_history_is_named(first, tmp_path):
    shutil.copytree(first[0], tmp_path / "run")
    file = tmp_path / "run" / "batchwright.json"
    record = json.loads(file.read_bytes())
    record["summary"]["row_history"]["trained"] = "abc"
    file.write_text(json.dumps(record))
    with pytest.raises(batchwright.BatchwrightError, match=r"row_history .* is damaged"):
        prepared(ModelSource.open(tmp_path / "run"), ROWS)
