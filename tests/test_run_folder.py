"""What a release stored must open in every later one. The folders under stored/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import batchwright
from batchwright.run_folder import read_record


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_of_format_1_opens_whole_and_gives_its_loss_again(stored):
    content = json.loads((stored / "finished" / "batchwright.json").read_bytes())
    assert content.items() <= read_record("finished").to_json().items()
    loss = batchwright.evaluate("finished", "rows.jsonl")["loss"]
    assert loss == pytest.approx(5.870327, rel=1e-5)


def test_a_checkpoint_of_format_1_resumes_to_the_stored_weights(stored):
    shutil.copytree("finished/checkpoints", "stopped/checkpoints")
    shutil.copy("finished/metrics.jsonl", "stopped")
    result = batchwright.train("base", "rows.jsonl", output_dir="stopped", resume=True, metric_rows=0)
    assert result.metrics["steps"] == 3
    weights = [load_file(f"{run}/model.safetensors") for run in ("stopped", "finished")]
    torch.testing.assert_close(*weights)


def test_a_later_format_is_refused_and_not_misread(stored):
    record = stored / "finished" / "batchwright.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"format": 2}), encoding="utf-8")
    with pytest.raises(batchwright.BatchwrightError, match="stored in format 2"):
        read_record("finished")
