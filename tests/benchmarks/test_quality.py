import importlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import batchwright
from support.runs import sentence, write_lines


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "quality")
    return importlib.import_module


@pytest.fixture
def geoquery(tmp_path):
    with closing(sqlite3.connect(tmp_path / "geography.sqlite")) as database:
        database.executescript("CREATE TABLE city (state); INSERT INTO city VALUES ('a'), ('a'), ('b');")
    for split in ("train", "eval"):
        rows = [{"prompt": sentence(i), "completion": "select state from city;"} for i in range(8)]
        write_lines(tmp_path / f"{split}.jsonl", rows)
    return tmp_path


@pytest.fixture
def xsum(tmp_path):
    for split in ("train", "eval"):
        write_lines(
            tmp_path / f"{split}.jsonl", [{"document": sentence(i, 20), "summary": sentence(i)} for i in range(8)]
        )
    return tmp_path


def test_queries_are_judged_by_their_rows(script, geoquery, capsys):
    queries = ["SELECT state FROM city ORDER BY 1 DESC", "SELECT DISTINCT state FROM city", "SELECT 1", "SELEC", ""]
    lines = [{"completion": "SELECT state FROM city", "prediction": q, "prediction_stopped": True} for q in queries]
    script("execution_accuracy").main([str(geoquery), str(write_lines(geoquery / "out.jsonl", lines))])
    figures = json.loads(capsys.readouterr().out)
    assert [figures[name] for name in ("execution_accuracy", "counting_repeats", "queries_that_run")] == [0.4, 0.2, 0.6]


def test_a_query_can_neither_write_nor_run_for_ever(script, geoquery):
    run, database = script("execution_accuracy").run, geoquery / "geography.sqlite"
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    for query in ("DELETE FROM city", f"ATTACH '{geoquery / 'new.db'}' AS other", endless):
        assert run(database, query, seconds=0.05) is None
    assert run(database, "SELECT count(*) FROM city") == {(3,): 1}
    assert not (geoquery / "new.db").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("job", "kind"), [("geoquery", "llama"), ("xsum", "t5")])
def test_the_usual_fix_trains_on_other_labels(job, kind, script, request, tiny_folder, capsys):
    data = request.getfixturevalue(job)
    script("usual_fix").main([job, str(data), "--steps", "3", "--model", tiny_folder(kind)])
    figures = json.loads(capsys.readouterr().out)
    assert figures["usual_fix"]["train_loss"] != figures["batchwright"]["train_loss"]
    assert figures["usual_fix"]["loss"] != figures["batchwright"]["loss"]


@pytest.mark.slow
def test_the_stock_trainer_learns_under_the_settings_of_a_run(script, xsum, tiny_folder, tmp_path_factory, capsys):
    options = {"input": "summarize: {document}", "target": "summary", "max_steps": 4, "metric_rows": 0}
    run = batchwright.train(tiny_folder("t5"), xsum, output_dir=tmp_path_factory.mktemp("run"), **options).output_dir
    script("stock_seq2seq").main([str(xsum), str(run)])
    figures = json.loads(capsys.readouterr().out)
    assert figures["stock"]["loss"] < figures["before"]["loss"] > figures["batchwright"]["loss"]
    gap = figures["batchwright"]["rouge1"] - figures["stock"]["rouge1"]
    assert figures["ours_minus_stock"]["rouge1"]["mean"] == pytest.approx(gap)


def test_the_interval_of_a_difference_compares_each_row_with_itself(script):
    theirs = [{"score": index} for index in range(400)]
    ours = [{"score": index + 0.5 + (-1) ** index} for index in range(400)]
    found = script("stock_seq2seq").paired_difference(ours, theirs, "score")
    assert found["mean"] == pytest.approx(0.5)
    assert found["interval"] == pytest.approx([0.5 - 1.96 / 20, 0.5 + 1.96 / 20], abs=0.005)
