import importlib
import json
from pathlib import Path

import pytest

from support import training


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_both_sides_of_the_race_take_the_same_steps_and_save_a_model(monkeypatch, model, tmp_path, kind):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "speed")
    racers, run, workloads = map(importlib.import_module, ("racers", "run", "workloads"))
    training.write_rows(tmp_path / "given.jsonl", training.rows(kind, 20))
    objective, options = training.OBJECTIVE_OF[kind], {"max_length": 128}
    workload = workloads.Workload(model(kind), "given.jsonl", 2, racers.WARM_UP + 2, objective, options, shape={})
    job = run.write_job(workload, tmp_path, tmp_path)
    for racer in ("batchwright", "stock"):
        assert racers.race(json.loads(json.dumps(job)), racer, 1000, tmp_path / racer)["tokens_per_second"] > 0
        assert (tmp_path / racer / "model.safetensors").exists()
    assert sum(tokens for (tokens,) in training.steps(tmp_path / "batchwright", "tokens")) == job["tokens"]
    job["options"] |= {"metric_rows": 0, "epochs": 1}
    steps = racers.whole_run(job, "batchwright", 0, tmp_path / "whole")["steps"]
    assert racers.whole_run(job, "stock", steps, tmp_path / "peer")["steps"] == steps == 9
