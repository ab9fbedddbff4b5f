import html
import re
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

import batchwright
from batchwright.reports.run import figure
from batchwright.run.folder import RunFolder
from batchwright.training.results import choose_sample
from support import browser, tiny
from support.encoding import prepared
from support.runs import JOBS, rows, sentence, trained

HOSTILE = "<script>alert(1)</script><img src=x>"


def report(run):
    return (run / "report.html").read_text(encoding="utf-8")


def test_scores_before_and_after_are_those_that_evaluate_gives(tiny_folder, tmp_path):
    def length(predictions, _):
        return sum(map(len, predictions))

    model, tokenizer, options = (
        tiny.model("llama"),
        tiny.tokenizer("llama"),
        JOBS["causal"][2] | {"max_target_length": 8},
    )
    held_out = rows("causal", 6, first=500)
    before = batchwright.evaluate(model, held_out, tokenizer=tokenizer, metric=length, **options)
    options |= {"eval_data": held_out, "max_steps": 10, "learning_rate": 1e-2, "metric_rows": 6, "output_dir": tmp_path}
    metrics = batchwright.train(model, rows("causal"), tokenizer=tokenizer, metric=length, **options).metrics
    after = batchwright.evaluate(tmp_path, held_out, metric=length)
    assert before["chrf"] != after["chrf"]
    for name in ("exact_match", "chrf", "stopped", "length"):
        assert (metrics[f"{name}_before"], metrics[name]) == pytest.approx((before[name], after[name]))
    assert RunFolder(Path(tmp_path)).record().metrics == metrics


def test_a_model_that_cannot_be_scored_still_gets_its_report(tiny_folder, tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr("batchwright.training.results.score", exhausted)
    batchwright.train(tiny_folder("bert"), rows("classify", 20), max_steps=1, output_dir=tmp_path)
    assert "Scoring the trained model failed (MemoryError" in report(tmp_path)


def test_the_rows_scored_by_default_grow_with_the_run():
    data = [{"prompt": sentence(i, 30), "completion": sentence(-i)} for i in range(400)]
    split = prepared("llama", data, eval_fraction=0.5)
    sizes = [
        len(choose_sample(split, rows=None, steps=steps, batch_size=16, seed=0).records) for steps in (1, 200, 5000)
    ]
    assert sizes[0] == 8 < sizes[1] < sizes[2] == 200


@pytest.mark.parametrize("name", JOBS)
def test_each_task_gets_a_report_and_a_card(name, tiny_folder):
    run = trained(name, tiny_folder)
    record, page, card = RunFolder(Path(run)).record(), report(run), (run / "README.md").read_text(encoding="utf-8")
    for text in (figure(record.metrics["eval_loss"]), figure(record.metrics["eval_loss_before"])):
        assert text in page and text in card
    assert record.command in html.unescape(page)
    assert f"{record.metrics['computed_tokens']:,}" in page
    assert ("Sample answers" in page) == (name != "masked")
    assert yaml.safe_load(card.split("---")[1])["library_name"] == ("peft" if "lora" in name else "transformers")


@pytest.fixture(scope="module")
def confused_run(tiny_folder, tmp_path_factory):
    data = [{"text": f"{HOSTILE} {sentence(i)} {'x' * 90}", "label": f"<b>{i % 3}</b>"} for i in range(30)]
    data += [{"text": "the " * 200, "label": "<b>0</b>"}, {"text": "", "label": "<b>0</b>"}]
    options = {"max_steps": 2, "max_length": 160, "bad_rows": "skip", "eval_fraction": 0.3}
    return batchwright.train(tiny_folder("bert"), data, output_dir=tmp_path_factory.mktemp("run"), **options).output_dir


def test_the_report_names_confused_classes_and_what_was_cut_or_skipped(confused_run):
    page = report(confused_run)
    assert "&lt;/b&gt; → &lt;b&gt;" in page and HOSTILE not in page
    assert "The input was cut in 1 of" in page and "Skipped 1 bad row" in page


@pytest.mark.browser
def test_the_report_fits_wide_and_narrow_windows_and_runs_nothing(confused_run):
    with browser.opened(confused_run / "report.html") as page:
        assert HOSTILE in page.inner_text("main")
        assert page.locator("svg polyline").count() == 2
        assert not browser.overflows(page)
        page.set_viewport_size({"width": 360, "height": 800})
        assert not browser.overflows(page)


def test_the_rows_that_are_scored_are_the_held_out_ones_whatever_happens_to_their_file(
    tiny_folder, tmp_path, monkeypatch
):
    from batchwright.training.passes import Passes
    from support.runs import rows, write_lines

    table, scored = [row | {"score": number} for number, row in enumerate(rows("regress", 40))], []
    data, train = write_lines(tmp_path / "rows.jsonl", table), Passes.train

    def run(name, **more):
        batchwright.train(tiny_folder("bert"), data, output_dir=tmp_path / name, max_steps=1, **more)

    run("calm", metric=lambda _, references: scored.append(references) or 0)
    monkeypatch.setattr(Passes, "train", lambda *args: write_lines(data, table[::-1]) and train(*args))
    monkeypatch.setattr(
        "batchwright.objectives.sequence._errors", lambda _, references: scored.append(references) or {}
    )
    run("disturbed")
    assert len(scored) == 4 and scored[-1] == scored[0]


def test_a_run_that_was_stopped_while_it_scored_gets_its_scores_on_resuming(tiny_folder, tmp_path, monkeypatch):
    from support.runs import rows

    train = partial(batchwright.train, tiny_folder("bert"), rows("classify", 40), output_dir=tmp_path, max_steps=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("batchwright.training.results.score", Mock(side_effect=KeyboardInterrupt))
        train()
    assert "accuracy" in train(resume=True).metrics


def test_the_report_says_how_many_rows_a_headline_rests_on_and_ticks_no_guess(tiny_folder):
    from support.runs import trained

    page = (trained("classify", tiny_folder) / "report.html").read_text(encoding="utf-8")
    assert "<dt>accuracy, on 12 rows</dt>" in page
    assert set(re.findall(r"<th>Before</th>\s*<td>(.*?)</td>", page)) == {"a new head, which can only guess"}
