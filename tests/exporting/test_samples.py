import pytest

import batchwright
from batchwright.data.records import joined
from batchwright.exporting.samples import OwnRows
from batchwright.model.files.source import ModelSource
from support.runs import rows, write_lines


def texts_compared(run):
    notices = []
    found, origin = OwnRows.of(ModelSource.open(run), notices.append).samples(
        lambda row: joined(row.inputs[0]), ["made up"] * 12
    )
    return found, origin, notices


@pytest.mark.parametrize("mix", [(), (1, 3)])
def test_held_out_rows_are_compared_until_their_file_changes(mix, tiny_folder, tmp_path):
    data, weighed = rows("classify", 20), [row | {"w": 2} for row in rows("classify", 20, 0)]
    files = [write_lines(tmp_path / "one.jsonl", data), write_lines(tmp_path / "two.jsonl", weighed)]
    options = {"max_steps": 1, "eval_fraction": 0.25, "metric_rows": 0, "mix": mix, "add_tokens": ["<new>"]}
    options |= {"weight": "w"} if mix else {}
    run = batchwright.train(tiny_folder("bert"), files if mix else files[0], output_dir=tmp_path / "run", **options)
    found, origin, notices = texts_compared(run.output_dir)
    assert (origin, notices) == ("5 held-out rows and 7 built-in texts", [])
    assert set(found[:5]) < {row["text"] for row in data}

    for change in (lambda: write_lines(files[0], data[:16]), files[0].unlink):
        change()
        _, origin, (notice,) = texts_compared(run.output_dir)
        assert origin == "12 built-in texts" and "one.jsonl" in notice


def test_the_longest_held_out_rows_are_among_those_compared(tiny_folder, tmp_path):
    held_out = [*rows("classify", 30), {"text": "the city " * 400, "label": "good"}]
    write_lines(tmp_path / "data" / "train.jsonl", rows("classify", 8, 0))
    write_lines(tmp_path / "data" / "eval.jsonl", held_out)
    batchwright.train(tiny_folder("bert"), tmp_path / "data", output_dir=tmp_path / "run", max_steps=1, metric_rows=0)
    found, origin, _ = texts_compared(tmp_path / "run")
    assert origin == "12 held-out rows" and held_out[-1]["text"] in found
