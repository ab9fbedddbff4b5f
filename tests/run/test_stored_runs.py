"""What a release stored must open in every later one. The folders under stored/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu
import torch
from safetensors.torch import load_file, save_file

import batchwright
from batchwright.run.folder import RunFolder


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_of_format_1_opens_whole_and_gives_its_loss_again(stored):
    content = json.loads((stored / "finished" / "batchwright.json").read_bytes())
    assert content.items() <= RunFolder(Path("finished")).record().to_json().items()
    loss = batchwright.evaluate("finished", "rows.jsonl")["loss"]
    assert loss == pytest.approx(5.870327, rel=1e-5)


def test_a_checkpoint_of_format_1_resumes_to_the_stored_weights(stored):
    shutil.copytree("finished/checkpoints", "stopped/checkpoints")
    shutil.copy("finished/metrics.jsonl", "stopped")
    result = batchwright.train("base", "rows.jsonl", output_dir="stopped", resume=True, metric_rows=0)
    assert result.metrics["steps"] == 3
    weights = [load_file(f"{run}/model.safetensors") for run in ("stopped", "finished")]
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("name", ["chat", "seq2seq", "classifier", "tagger", "lora"])
def test_every_kind_of_run_opens_whole_and_answers_as_it_did(stored, name):
    if name == "lora":  # its base has moved, as it would have on another machine
        adapter = stored / name / "adapter_config.json"
        adapter.write_text(json.dumps(json.loads(adapter.read_bytes()) | {"base_model_name_or_path": "llama"}))
    assert RunFolder(stored / name).record().to_json() == json.loads((stored / name / "batchwright.json").read_bytes())
    expected = json.loads((stored / "expected.json").read_bytes())[name]
    if name == "seq2seq":  # one of its answers is padding tokens, which the first release hid from this score
        lines = batchwright.predict(name, f"{name}.jsonl", **expected["options"])
        answers, wanted = ([line[key].strip() for line in lines] for key in ("prediction", "a"))
        expected["metrics"]["chrf"] = sacrebleu.corpus_chrf(answers, [wanted]).score
    metrics = batchwright.evaluate(name, f"{name}.jsonl", **expected["options"])
    assert {key: metrics[key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-4)
    lines = batchwright.predict(name, f"{name}.jsonl", max_rows=3, **expected["options"])
    assert [line.get("prediction_tags", line["prediction"]) for line in lines] == expected["predictions"]


@pytest.mark.parametrize(("name", "base"), [("chat", "llama"), ("classifier", "bert"), ("tagger", "bert")])
def test_a_released_run_is_repeated_with_its_rows_steps_and_dropout(stored, name, base):
    """As one that was stopped before its first checkpoint. A new run would choose its own held-out rows."""
    Path("again").mkdir()
    shutil.copy(f"{name}/batchwright.json", "again/batchwright.running.json")
    shutil.copy(f"{base}/tokenizer.json", "again")  # a folder with nothing but the record counts as empty
    options = {"max_steps": 6, "batch_size": 4, "learning_rate": 0.03, "metric_rows": 0}
    batchwright.train(base, f"{name}.jsonl", output_dir="again", resume=True, **options)
    then, now = RunFolder(stored / name), RunFolder(stored / "again")
    assert (now.record().fingerprint, now.record().recipe) == (then.record().fingerprint, then.record().recipe)
    assert all(now.record().summary[side] == then.record().summary[side] for side in ("train", "eval"))
    assert [line["loss"] for line in now.steps()] == pytest.approx([line["loss"] for line in then.steps()], rel=1e-4)


def test_an_interrupted_run_ends_where_its_uninterrupted_twin_did(stored):
    batchwright.train("t5", "seq2seq.jsonl", output_dir="interrupted", resume=True, input="summary: {q}", target="a")
    losses = [[line["loss"] for line in RunFolder(stored / run).steps()] for run in ("interrupted", "seq2seq")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    weights = [load_file(f"{run}/model.safetensors") for run in ("interrupted", "seq2seq")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)  # Adam magnifies another processor's rounding


def test_a_later_format_is_refused_and_not_misread(stored):
    record = stored / "finished" / "batchwright.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"format": 2}), encoding="utf-8")
    with pytest.raises(batchwright.BatchwrightError, match="stored in format 2"):
        RunFolder(Path("finished")).record()


def test_a_released_adapter_notices_another_base_too(stored):
    for name, key in (("adapter_config.json", "base_model_name_or_path"), ("batchwright.json", "model")):
        (stored / "lora" / name).write_text(
            json.dumps(json.loads((stored / "lora" / name).read_bytes()) | {key: "llama"})
        )
    assert batchwright.predict("lora", text="a", max_target_length=1)
    save_file(
        {name: weight + 1 for name, weight in load_file("llama/model.safetensors").items()}, "llama/model.safetensors"
    )
    with pytest.raises(batchwright.BatchwrightError, match="trained on other weights"):
        batchwright.predict("lora", text="a")


@pytest.mark.parametrize(
    "path", ["settings.keep_best", "summary.train.rows", "metrics.seconds", "recipe.columns.form", "versions"]
)
def test_a_record_that_lacks_a_key_is_named_as_damaged(stored, run_cli, path):
    file = stored / "finished" / "batchwright.json"
    part = record = json.loads(file.read_bytes())
    *outer, key = path.split(".")
    for name in outer:
        part = part[name]
    del part[key]
    file.write_text(json.dumps(record))
    code, _, said = run_cli("train", "base", "rows.jsonl", "--output-dir", "finished", "--resume")
    assert code == 2 and "is damaged" in said and key in said
