import json
import math

import datasets
import pytest

import batchwright
from batchwright.errors import BatchwrightError
from support import coupled, oracle, tiny, training
from support.encoding import prepared
from support.heads import TASKS

LOSSES = ("dpo", "ipo", "simpo", "orpo", "kto")
LEARNS = {"batch_size": 4, "max_steps": 6, "learning_rate": 0.003, "max_target_length": 40}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_is_the_formulas_at_any_micro_batch_size(loss, model, reference, out):
    expected, value = coupled.preference_update(loss, model("llama"), reference)
    options = coupled.preference_options(loss, reference) | {"overwrite": True}
    computed = []
    for layout, tokens in (("auto", 4096), ("auto", 64), ("auto", 1), ("padded", 200)):  # the third parts every pair
        training.train(
            model("llama"), coupled.preference_rows(loss), out, layout=layout, micro_batch_tokens=tokens, **options
        )
        assert training.update_error(model("llama"), out, "llama", expected) < 1e-5
        (line,) = training.steps(out)
        assert line["loss"] == pytest.approx(value, rel=1e-5)
        computed.append(line["computed_tokens"] / line["tokens"])
    assert loss == "kto" or computed[0] < 0.8, "one pass, with each prompt once"


def trl_trainer(loss, policy, reference, folder):
    import trl
    from trl.experimental import cpo, orpo

    rows, tokenizer = coupled.preference_rows(loss), tiny.tokenizer("llama")
    tokenizer.pad_token = tokenizer.eos_token
    common = {"output_dir": folder, "per_device_train_batch_size": len(rows), "beta": coupled.BETA, "report_to": []}
    common |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    given = {"model": policy, "processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list(rows)}
    if loss == "kto":
        return trl.KTOTrainer(args=trl.KTOConfig(**common), ref_model=reference, **given)
    if loss == "orpo":
        return orpo.ORPOTrainer(args=orpo.ORPOConfig(**common), **given)
    if loss == "simpo":
        return cpo.CPOTrainer(args=cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, **common), **given)
    return trl.DPOTrainer(
        args=trl.DPOConfig(loss_type=["ipo" if loss == "ipo" else "sigmoid"], **common), ref_model=reference, **given
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_the_formula_is_trls_with_the_whole_step_in_one_batch(loss, model, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    policy = coupled.load(model("llama"))
    trainer = trl_trainer(loss, policy, coupled.load(reference), tmp_path)
    trainer.compute_loss(policy, next(iter(trainer.get_train_dataloader()))).backward()
    rows = coupled.preference_rows(loss)
    if loss == "kto":  # TRL shuffles the rows before each lends its answer to the next
        by_prompt = {tuple(coupled.ids_of(row["prompt"], "")[0]): row for row in rows}
        rows = [by_prompt[tuple(ids)] for ids in trainer.train_dataset["prompt_ids"]]
    expected, _ = coupled.preference_update(loss, model("llama"), reference, rows)
    assert oracle.relative_error(-training.RATE * oracle.gradient(policy), expected) < 1e-5


def test_the_starting_model_is_the_reference_and_dropout_is_off(tmp_path, out):
    base = training.save_model(tmp_path / "base", "llama", attention_dropout=0.5)
    result, _ = training.train(base, coupled.pairs(), out, eval_data=coupled.pairs(), **LEARNS)
    assert training.steps(out)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (result.metrics["accuracy_before"], result.metrics["accuracy"]) == (0.5, 1)
    assert json.loads((out / "config.json").read_text())["attention_dropout"] == 0.5


@pytest.mark.parametrize(("loss", "lora"), [("dpo", 2), ("kto", None), ("orpo", None)])
def test_a_run_resumes_to_the_same_bits_and_evaluate_agrees_with_it(loss, lora, model, tmp_path):
    rows = coupled.preference_rows(loss)
    options = LEARNS | {"loss": loss, "lora": lora, "eval_data": rows}
    result, _ = training.train(model("llama"), rows, tmp_path / "whole", **options | {"metric_rows": 3})
    training.train(model("llama"), rows, tmp_path / "parted", stop_after=2, **options)
    with pytest.raises(BatchwrightError, match="--beta was not set"):
        training.train(model("llama"), rows, tmp_path / "parted", resume=True, beta=0.5, **options)
    _, printed = training.train(model("llama"), rows, tmp_path / "parted", resume=True, **options)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted") and "reference model" not in printed
    scores = batchwright.evaluate(tmp_path / "whole", rows)
    assert scores["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-4)
    for name in ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob"):
        assert scores[name] == pytest.approx(result.metrics[name], rel=1e-3)
        assert name in (tmp_path / "whole" / "report.html").read_text()
    assert "answer_characters_before" in result.metrics
    merged = batchwright.export(tmp_path / "whole", tmp_path / "merged").output_dir
    answers = [batchwright.predict(folder, text="what is?") for folder in (tmp_path / "whole", merged)]
    assert answers[0] == answers[1]


def test_a_row_of_weight_two_counts_as_two(model, reference, tmp_path):
    rows, options = coupled.pairs(3), coupled.preference_options("dpo", reference)
    training.train(model("llama"), [*rows, rows[0]], tmp_path / "twice", **options)
    weighed = [row | {"trust": 1 + (row is rows[0])} for row in rows]
    training.train(model("llama"), weighed, tmp_path / "weighed", weight="trust", **options)
    expected = training.trained_vector(tmp_path / "twice", "llama") - training.trained_vector(model("llama"), "llama")
    assert training.update_error(model("llama"), tmp_path / "weighed", "llama", expected) < 1e-5


def test_preferences_go_on_from_a_supervised_adapter_with_its_template(model, tmp_path):
    rows = coupled.pairs()
    training.train(model("llama"), rows, tmp_path / "first", input="Q: {prompt}", target="chosen", lora=2, **LEARNS)
    result, _ = training.train(tmp_path / "first", rows, tmp_path / "second", eval_data=rows, **LEARNS)
    record = json.loads((tmp_path / "second" / "batchwright.json").read_text())
    assert record["summary"]["task"] == "prefer" and "Q: {prompt}" in record["summary"]["columns"]
    first = batchwright.evaluate(tmp_path / "first", rows, task="prefer")
    assert first["chosen_log_prob"] == pytest.approx(result.metrics["chosen_log_prob_before"], rel=1e-4)
    assert "exact_match" in batchwright.evaluate(tmp_path / "second", rows, target="chosen")


@pytest.mark.parametrize(
    ("options", "beta"), [({}, 0.1), ({"loss": "simpo"}, 2), ({"loss": "simpo", "beta": 0.1}, 0.1)]
)
def test_simpo_has_a_beta_of_its_own(options, beta):
    assert prepared("llama", coupled.pairs(), **options).task.beta == beta


def test_a_fall_of_the_chosen_answers_is_said():
    remarks = TASKS["prefer"].remarks
    assert "fell from -20.0 to -30.0" in remarks({"chosen_log_prob_before": -20, "chosen_log_prob": -30})[0]
    assert not remarks({"chosen_log_prob_before": -20, "chosen_log_prob": -19})


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (coupled.thumbs(), {"loss": "dpo"}, "thumbs up or down"),
        (coupled.pairs(), {"loss": "simpo", "reference": "any"}, "uses no reference"),
        (coupled.pairs(), {"target": "chosen", "beta": 0.2}, "--beta is for the task 'prefer'"),
        (training.rows("llama"), {"task": "prefer"}, "--rejected"),
    ],
)
def test_options_that_do_not_fit_the_rows_are_refused(rows, options, message, model):
    with pytest.raises(BatchwrightError, match=message):
        batchwright.preview(model("llama"), rows, **options)


def test_a_reference_with_other_tokens_is_refused(model, out):
    with pytest.raises(BatchwrightError, match="has other tokens"):
        training.train(model("llama"), coupled.pairs(), out, reference=model("t5"))
