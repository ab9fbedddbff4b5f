import runpy
from pathlib import Path

import pytest
import yaml

import batchwright
from batchwright.run.folder import RunFolder
from support import tiny
from support.runs import sentence, write_lines

EXAMPLES = Path(__file__).parents[1] / "examples"
SQL = [{"context": "city (state)", "question": sentence(i), "answer": "select state from city"} for i in range(20)]
XSUM = [{"document": sentence(i, 20), "summary": sentence(i)} for i in range(20)]
NEWS = [{"text": sentence(i), "label": i % 4} for i in range(20)]
CNN = [{"article": sentence(i, 700), "highlights": sentence(i)} for i in range(20)]


def run_config(config, kind, rows, tmp_path, run_cli):
    tiny.model(kind, max_position_embeddings=1024).save_pretrained(tmp_path / "model")
    tiny.tokenizer(kind).save_pretrained(tmp_path / "model")
    write_lines(tmp_path / "data" / "local" / "train.jsonl", rows)
    short = ["--subset", "local", "--max-steps", 2, "--metric-rows", 0, "--output-dir", tmp_path / "run"]
    code, _, err = run_cli("train", tmp_path / "model", tmp_path / "data", "--config", config, *short)
    assert code == 0, err
    record = RunFolder(Path(tmp_path / "run")).record()
    assert record.metrics["steps"] == 2
    return record


@pytest.mark.parametrize(
    ("name", "kind", "rows", "cue"),
    [
        ("qwen_text_to_sql", "llama", SQL, "SQL Query:\n"),
        ("t5_xsum", "t5", XSUM, "summarize: "),
        ("llama2_cnn_dailymail", "llama", CNN, "\nSummary:"),
    ],
)
def test_a_config_trains_with_its_own_prompt(name, kind, rows, cue, tmp_path, run_cli):
    record = run_config(EXAMPLES / f"{name}.yaml", kind, rows, tmp_path, run_cli)
    assert any(cue in text for kind, text in record.summary["example"] if kind == "context")


def test_the_bert_config_trains_a_classifier(tmp_path, run_cli):
    """DeepSpeed's start-up is slow, so here it is left out. The next test has it."""
    options = yaml.safe_load((EXAMPLES / "bert_zero2.yaml").read_bytes())
    assert (options.pop("engine"), options.pop("zero_stage")) == ("deepspeed", 2)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(options), encoding="utf-8")
    assert run_config(tmp_path / "config.yaml", "bert", NEWS, tmp_path, run_cli).summary["task"] == "classify"


@pytest.mark.slow
def test_the_bert_config_trains_under_zero_2(tmp_path, run_cli):
    pytest.importorskip("deepspeed")
    assert run_config(EXAMPLES / "bert_zero2.yaml", "bert", NEWS, tmp_path, run_cli).settings["zero_stage"] == 2


@pytest.mark.parametrize(("name", "kind", "rows"), [("plain_loop", "t5", XSUM), ("stock_trainer", "llama", SQL)])
def test_a_script_lowers_the_loss(name, kind, rows, tiny_folder, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", rows)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](tiny_folder(kind), str(data), str(tmp_path / "run"))
    target = list(rows[0])[-1]
    before, after = (
        batchwright.evaluate(model, data, task="generate", target=target, max_target_length=8)["loss"]
        for model in (tiny_folder(kind), tmp_path / "run")
    )
    assert after < before
