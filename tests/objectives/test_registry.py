import pytest

import batchwright
from batchwright.objectives import OBJECTIVES
from batchwright.objectives.base import TargetKind
from batchwright.objectives.sequence import Regress
from support.runs import rows, write_lines


class Median(Regress):
    name = "median"
    tasks = {"median": TargetKind.NUMBER}  # noqa: RUF012

    def losses(self, logits, targets):
        return (logits - targets).abs().sum(-1)

    def scorers(self, labels):
        return [lambda found, wanted: {"worst": max(abs(a - b) for a, b in zip(found, wanted, strict=True))}]


def test_a_new_objective_takes_one_class_and_one_registration(monkeypatch, run_cli, tiny_folder, tmp_path):
    monkeypatch.setitem(OBJECTIVES, "median", Median())
    table, run = rows("regress"), tmp_path / "run"
    data = write_lines(tmp_path / "rows.jsonl", table)
    assert "median" in run_cli("train", "m", "d", "--task", "unknown")[2]
    assert (
        run_cli("train", tiny_folder("bert"), data, "--task", "median", "--max-steps", 2, "--output-dir", run)[0] == 0
    )
    batchwright.export(run, tmp_path / "exported")

    errors = [abs(row["prediction"] - row["score"]) for row in batchwright.predict(tmp_path / "exported", table)]
    metrics = batchwright.evaluate(run, table)
    assert metrics == pytest.approx({"loss": sum(errors) / len(errors), "worst": max(errors), "rows": len(table)})


def test_a_run_of_an_unknown_objective_asks_for_a_newer_release(monkeypatch, tiny_folder, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(OBJECTIVES, "median", Median())
        batchwright.train(tiny_folder("bert"), rows("regress"), task="median", max_steps=1, output_dir=tmp_path)
    with pytest.raises(batchwright.BatchwrightError, match="newer Batchwright"):
        batchwright.predict(tmp_path, text="a")
