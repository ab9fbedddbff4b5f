import json
import math
from pathlib import Path

import pytest
import transformers

import batchwright
from batchwright import BatchwrightError
from batchwright.run.folder import RunFolder
from support import tiny
from support.runs import rows, trained

TEXT = {"perplexity", "exact_match", "rouge1", "rouge2", "rougeL", "chrf", "bleu", "stopped"}
METRICS = {
    "causal": TEXT,
    "seq2seq": TEXT,
    "chat_lora": TEXT,
    "classify": {"accuracy", "f1"},
    "pair_lora": {"accuracy", "f1"},
    "multilabel": {"accuracy", "f1", "micro_f1"},
    "regress": {"rmse", "pearson", "spearman"},
    "tag": {"accuracy", "f1", "precision", "recall"},
    "masked": {"perplexity"},
}


@pytest.mark.parametrize("name", METRICS)
def test_each_task_has_its_metrics_and_the_loss_that_training_reported(name, tiny_folder):
    run = trained(name, tiny_folder)
    metrics = batchwright.evaluate(run, run.parent / "data")
    assert set(metrics) == {"loss", "rows", *METRICS[name]}
    assert metrics["rows"] == 12
    assert metrics["loss"] == pytest.approx(RunFolder(Path(run)).record().metrics["eval_loss"], rel=1e-4)


def test_the_command_prints_one_object_that_agrees_with_predict(tiny_folder, run_cli):
    run = trained("causal", tiny_folder)
    code, out, _ = run_cli("evaluate", run, run.parent / "data" / "eval.jsonl", "--json")
    metrics, predicted = json.loads(out), batchwright.predict(run, rows("causal"))
    assert (code, metrics["stopped"]) == (0, 1)
    assert metrics["exact_match"] == sum(row["prediction"] == row["a"] for row in predicted) / 12 > 0
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_an_untrained_model_is_a_baseline(tiny_folder, capsys):
    run = trained("causal", tiny_folder)
    options = {"input": "what is {q}\nanswer: ", "target": "a", "max_target_length": 8}
    baseline = batchwright.evaluate(tiny_folder("llama"), rows("causal"), **options)
    assert baseline["loss"] == pytest.approx(RunFolder(Path(run)).record().metrics["eval_loss_before"], rel=1e-4)
    assert "accuracy" in batchwright.evaluate(tiny_folder("bert"), rows("classify"))
    assert "those of chance" in capsys.readouterr().err


def test_a_stock_classifier_reads_numbers_as_its_label_ids():
    config = tiny.model("bert").config
    config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    model, seen = transformers.BertForSequenceClassification(config), []
    data = [{"text": "bad card", "label": 0}, {"text": "good card", "label": 1}]
    batchwright.evaluate(model, data, tokenizer=tiny.tokenizer("bert"), metric=lambda _, wanted: seen.extend(wanted))
    assert seen == ["NEGATIVE", "POSITIVE"]


def test_a_metric_function_gets_predictions_and_references_in_order(tiny_folder):
    def agreement(predictions, references):
        assert references == [row["label"] for row in rows("classify")]
        return sum(map(str.__eq__, predictions, references)) / len(references)

    metrics = batchwright.evaluate(trained("classify", tiny_folder), rows("classify"), metric=agreement)
    assert metrics["agreement"] == metrics["accuracy"]


def test_a_label_that_training_never_saw_is_named(tiny_folder):
    run, data = trained("classify", tiny_folder), [*rows("classify"), {"text": "the card", "label": "odd"}]
    with pytest.raises(BatchwrightError, match="'odd'"):
        batchwright.evaluate(run, data)
    assert batchwright.evaluate(run, data, bad_rows="skip")["rows"] == 12


def test_a_metric_function_replaces_no_other_figure(tiny_folder, capsys):
    run, own = trained("classify", tiny_folder), {"f1": 123, "loss": 99, "own_loss": 7, "steps": 5}
    built_in = batchwright.evaluate(run, rows("classify"))
    found = batchwright.evaluate(run, rows("classify"), metric=lambda *_: own)
    assert found == built_in | {"own_f1": 123, "own_own_loss": 99, "own_loss": 7, "own_steps": 5}
    assert "'own_f1'" in capsys.readouterr().err
