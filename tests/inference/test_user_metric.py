import json
import sys

import pytest

import batchwright
from batchwright.inference.user_metric import UserMetric
from batchwright.run.folder import RunFolder
from support.runs import rows, trained, write_lines

SOURCE = """
def aligned(predictions, references, rows):
    print("scoring")
    return sum(row["note"] == f"is {reference}" for row, reference in zip(rows, references, strict=True))

def broken(predictions, references):
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(SOURCE)
    noted = [row | {"note": f"is {row['label']}"} for row in rows("classify", 20)]
    write_lines(tmp_path / "rows.jsonl", noted)
    write_lines(tmp_path / "gaps.jsonl", [*noted[:3], {"text": "no label"}, *noted[3:]])


def test_a_metric_from_a_file_gets_each_scored_row_beside_its_reference(tiny_folder, run_cli):
    options = ("--json", "--bad-rows", "skip", "--metric", "own.py:aligned")
    code, out, _ = run_cli("evaluate", trained("classify", tiny_folder), "gaps.jsonl", *options)
    assert code == 0 and json.loads(out)["aligned"] == 20


def test_training_scores_it_before_and_after_and_keeps_it_in_the_command(tiny_folder, tmp_path):
    (tmp_path / "job.yaml").write_text("input: text\ntarget: label\neval_fraction: 0.25")
    result = batchwright.train(
        tiny_folder("bert"), "rows.jsonl", config="job.yaml", metric="own.py:aligned", max_steps=1
    )
    assert result.metrics["aligned"] == result.metrics["aligned_before"] == result.metrics["scored_rows"] > 0
    assert "--metric own.py:aligned" in RunFolder(result.output_dir).record().command


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("own.py", "FILE.py:NAME"),
        ("other.py:aligned", "no file other.py"),
        ("own.py:absent", "no function 'absent'"),
        ("own.py:broken", "own.py, line 7: ZeroDivisionError"),
    ],
)
def test_a_mistake_is_named_with_its_place(tiny_folder, run_cli, metric, cause):
    code, _, said = run_cli("evaluate", trained("classify", tiny_folder), "rows.jsonl", "--metric", metric)
    assert code == 2 and cause in said


def test_a_metric_function_must_give_numbers():
    assert UserMetric(lambda found, _: {"count": len(found)}).compute(["a"], ["b"], []) == {"count": 1}
    with pytest.raises(batchwright.BatchwrightError, match="returned 'high'"):
        UserMetric(lambda *_: "high").compute(["a"], ["b"], [])


def test_a_config_file_runs_no_code_by_itself(tiny_folder, tmp_path, run_cli):
    (tmp_path / "marks.py").write_text("open('ran', 'w').close()\nscore = len")
    (tmp_path / "job.yaml").write_text("metric: marks.py:score")
    code, _, said = run_cli("train", tiny_folder("bert"), "rows.jsonl", "--config", "job.yaml", "--max-steps", 1)
    assert code == 2 and "--metric marks.py:score" in said and not (tmp_path / "ran").exists()
