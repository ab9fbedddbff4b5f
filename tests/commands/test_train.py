"""`train` as users call it, from the command line and from Python."""

import dataclasses
import json
import os
import shlex
import subprocess
from pathlib import Path

import datasets
import pytest
import torch

import batchwright
from batchwright import BatchwrightError
from batchwright.run.folder import RunFolder
from batchwright.training.configs.reading import with_config_file
from support import tiny, training


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return training.write_rows("rows.jsonl", training.rows("llama", 40))


def test_with_no_options_it_says_what_it_understood_trains_and_reports_the_eval_loss(
    tiny_folder, rows, run_cli, capsys
):
    model = tiny_folder("llama")
    capsys.readouterr()
    code, results, progress = run_cli("train", model, rows)
    record = json.loads(Path("runs/llama-rows/batchwright.json").read_bytes())
    before, after = record["metrics"]["eval_loss_before"], record["metrics"]["eval_loss"]

    assert code == 0 and after < before
    assert f"{before:.4f} before, {after:.4f} after" in results and "step " not in results
    plan, _, steps = progress.partition("step 1/")
    assert all(
        fact in plan for fact in ("generate", "input: prompt", "held out", "Lengths", "Cut", "learned |", "shared")
    )
    assert "tokens/s" in steps and "left" in steps and "\r" not in progress and "\x1b" not in progress
    assert record["format"] == 1 and len(record["fingerprint"]) == 64
    assert record["versions"]["torch"] == torch.__version__
    assert record["settings"]["layout"] == "shared" and record["settings"]["learning_rate"] > 0


def test_a_terminal_gets_a_bar_and_no_step_lines(tiny_folder, rows, run_cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, _, progress = run_cli("train", tiny_folder("llama"), rows, "--max-steps", 3)
    assert "━" in progress and "3/3" in progress and "tokens/s" in progress and "step 1/" not in progress


def test_the_command_line_wins_over_a_config_file_that_may_name_model_and_data(tiny_folder, rows, run_cli):
    config = f"model: {tiny_folder('llama')}\ndata: {rows}\nlearning-rate: 3e-4\nbatch_size: 4\n"
    config += "max_steps: 99\noutput_dir: out"
    Path("run.yaml").write_text(config)
    assert run_cli("train", "--config", "run.yaml", "--batch-size", 20, "--epochs", 1)[0] == 0
    settings = RunFolder(Path("out")).record().settings
    assert [settings[name] for name in ("learning_rate", "batch_size", "max_steps")] == [3e-4, 20, 2]


def test_the_stored_command_repeats_the_run(tiny_folder, rows, run_cli):
    options = {"input": "it's {prompt}\n", "target": "completion", "max_steps": 2, "memory_check": False, "seed": 3}
    batchwright.train(tiny_folder("llama"), rows, output_dir="first", **options)
    assert run_cli(*shlex.split(RunFolder(Path("first")).record().command)[1:], "--output-dir", "second")[0] == 0
    assert training.same_weights("first", "second")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("a: [", "not valid YAML"),
        ("- a", "does not map"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(BatchwrightError, match=cause):
        with_config_file({"config": tmp_path / "run.yaml"}, lambda: 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--batch-size", 0], "--batch-size cannot be 0"),
        (["--optimizer", "lion"], "one of: adamw, adamw-8bit, muon, adafactor, sgd"),
        (["--resume", "--overwrite"], "contradict"),
        (["--report-to", "nowhere"], "There is no tracker 'nowhere'"),
        (["--engine", "ddp", "--offload"], "do nothing with --engine ddp"),
    ],
)
def test_a_mistake_exits_2_with_no_traceback(tiny_folder, rows, run_cli, arguments, cause):
    code, results, printed = run_cli("train", tiny_folder("llama"), rows, *arguments)
    assert (code, results) == (2, "") and cause in printed and "Traceback" not in printed


def test_a_misspelt_option_a_missing_argument_and_an_absent_tracker_are_named(tiny_folder, rows, monkeypatch):
    with pytest.raises(BatchwrightError, match="Did you mean 'learning_rate'"):
        batchwright.train(tiny_folder("llama"), rows, learning_rat=1)
    with pytest.raises(BatchwrightError, match="no DATA"):
        batchwright.train(tiny_folder("llama"))
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    with pytest.raises(BatchwrightError, match="pip install wandb"):
        batchwright.train(tiny_folder("llama"), rows, report_to="wandb")


def test_a_bad_row_stops_the_run_before_weights_load(tmp_path, rows, run_cli):
    tiny.model("llama").config.save_pretrained("no-weights")
    tiny.tokenizer("llama").save_pretrained("no-weights")
    training.write_rows(rows, [*training.rows("llama", 3), {"prompt": "a?", "completion": ""}])
    code, _, printed = run_cli("train", "no-weights", rows)
    assert code == 2 and "line 4" in printed and "'completion'" in printed


def test_a_loaded_model_is_trained_in_place_from_rows_in_memory(rows):
    model, dataset = tiny.model("llama"), datasets.Dataset.from_list(training.rows("llama"))
    result = batchwright.train(model, dataset, tokenizer=tiny.tokenizer("llama"), output_dir="out", max_steps=2)

    assert torch.equal(model.lm_head.weight, training.weights("out")["lm_head.weight"])
    assert not torch.equal(model.lm_head.weight, tiny.model("llama").lm_head.weight)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
    assert (result.output_dir, result.metrics["steps"]) == (Path("out"), 2)
    assert RunFolder(Path("out")).record().command == "batchwright.train(model, data, output_dir='out', max_steps=2)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.output_dir = None


def test_an_old_transformers_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setattr("batchwright.versions.version", lambda _: "4.57.1")
    with pytest.raises(BatchwrightError, match=r"(?s)needs transformers 5.17 or newer, and 4.57.1.*pip install"):
        batchwright.train("model", "data")


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")
@pytest.mark.parametrize(
    ("column", "template", "file"),
    [
        ("a $(date)", None, "-rows.jsonl"),
        ("a", "{a}\t:\r\n", "a b.jsonl"),
        ("a\nb", None, "a.jsonl"),
        ("-a", None, "a.jsonl"),
        ("a", "{a}\t\\\n", "a.jsonl"),
    ],
)
@pytest.mark.usefixtures("rows")
def test_the_printed_command_goes_on_whatever_the_names_hold(tiny_folder, run_cli, column, template, file):
    training.write_rows(file, [{column: f"what {i}", "b": f"good {i}"} for i in range(4)])
    _, printed = training.train(
        tiny_folder("llama"),
        file,
        "out",
        stop_after=1,
        max_steps=2,
        input=template or column,
        target="b",
        task="generate",
    )
    typed = f"printf '%s\\0' {printed.rpartition('run:')[2].strip()}"
    words = subprocess.run(typed, shell=True, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    exec(words[2]) if words[0] == "python" else run_cli(*words[1:])
    assert training.steps("out", "step") == [(1,), (2,)]


def test_the_plan_does_not_read_as_a_fraction_of_the_rows(tiny_folder, rows):
    assert (
        "Steps    1, with 4 rows in each"
        in training.train(tiny_folder("llama"), rows, "out", max_steps=1, batch_size=4)[1]
    )
