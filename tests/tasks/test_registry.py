import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import batchwright
from batchwright.task_names import TASK_NAMES
from batchwright.tasks.regress import NumberHead, Regress
from support.runs import rows, write_lines


class MedianHead(NumberHead):
    name = "median"

    def losses(self, logits, targets):
        return (logits - targets).abs().sum(-1)


class Median(Regress):
    name = "median"
    head = MedianHead()

    def scorers(self, labels):
        return [lambda found, wanted: {"worst": max(abs(a - b) for a, b in zip(found, wanted, strict=True))}]


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "batchwright.tasks.median", SimpleNamespace(TASKS=(Median(),)))
    before = list(TASK_NAMES)
    TASK_NAMES.append("median")
    yield
    TASK_NAMES[:] = before


def test_a_new_task_takes_one_module_and_one_registration(registered, run_cli, tiny_folder, tmp_path):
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


def test_a_run_of_an_unknown_task_asks_for_a_newer_release(registered, tiny_folder, tmp_path):
    batchwright.train(tiny_folder("bert"), rows("regress"), task="median", max_steps=1, output_dir=tmp_path)
    TASK_NAMES.remove("median")
    with pytest.raises(batchwright.BatchwrightError, match="newer Batchwright"):
        batchwright.predict(tmp_path, text="a")


def test_only_the_loop_asks_a_task_for_a_steps_examples_and_learns_from_those(
    registered, tiny_folder, tmp_path, monkeypatch
):
    asked = []

    def shifted(task, rows, policy, step):
        asked.append(step)
        return [replace(example, labels=example.labels + 1000) for row in rows for example in row]

    monkeypatch.setattr(Median, "examples", shifted)
    result = batchwright.train(tiny_folder("bert"), rows("regress"), task="median", max_steps=3, output_dir=tmp_path)
    assert asked == [1, 2, 3] and result.metrics["train_loss"] > 900
