import json
from pathlib import Path

import pytest

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.tasks import task_of
from support import tiny, training
from support.encoding import prepared


@pytest.fixture
def two(tmp_path, monkeypatch):
    """Twelve rows of prompts in JSONL, and twenty of questions in CSV."""
    monkeypatch.chdir(tmp_path)
    training.write_rows("prompts.jsonl", training.rows("llama"))
    lines = [f"{tiny.WORDS[i]} {i}?,{tiny.WORDS[i + 1]} is {tiny.WORDS[i + 2]}\n" for i in range(20)]
    Path("questions.csv").write_text("question,answer\n" + "".join(lines))
    return "prompts.jsonl", "questions.csv"


def test_each_source_gives_the_examples_that_it_gives_alone_and_rows_run_on(two, model, run_cli):
    def lines(*data):
        code, out, _ = run_cli("preview", model("llama"), *data, "--json")
        assert code == 0
        return list(map(json.loads, out.splitlines()))

    both = lines(*two, "--mix", "3,1")
    assert [line.pop("row") for line in both] == list(range(32))
    assert both == [{"input_ids": line["input_ids"], "labels": line["labels"]} for data in two for line in lines(data)]


def test_the_preview_shows_rows_and_the_share_of_each(two, model, run_cli):
    out = run_cli("preview", model("llama"), *two, "--mix", "3,1")[1]
    assert "prompts: 12 rows, 75% of those drawn (each 2 times an epoch)" in out
    assert "prompts.jsonl, line 1" in out and "questions.csv, line 2" in out


def test_every_step_holds_the_shares(two):
    steps = prepared("llama", list(two), mix=[3, 1], eval_fraction=0).steps(8, 0)
    assert [sum(row < 12 for row in steps.order.rows_of(step)) for step in range(1, 10)] == [6] * 9


def test_a_mixed_step_has_the_one_at_a_time_gradient(two, model, out):
    expected = training.plain_update(model("llama"), list(two), "llama", batch_size=32)
    training.train(model("llama"), list(two), out, batch_size=32, micro_batch_tokens=64, **training.ONE_STEP)
    assert training.update_error(model("llama"), out, "llama", expected) < 1e-5


def test_each_source_has_its_own_eval_loss_and_the_run_reads_either_again(two, model, run_cli):
    for name, file in zip("ab", two, strict=True):
        Path(name).mkdir()
        for split, ending in (("train", b" then?"), ("eval", b"?")):
            Path(name, split).with_suffix(Path(file).suffix).write_bytes(Path(file).read_bytes().replace(b"?", ending))
    options = ["--mix", "1,2", "--max-steps", 2, "--output-dir", "run", "--metric-rows", 20, "--max-target-length", 40]
    code, out, _ = run_cli("train", model("llama"), "a", "b", *options)
    record = json.loads(Path("run/batchwright.json").read_text())
    assert code == 0 and record["metrics"]["scored_rows"] == 20 and record["data_options"]["mix"] == [1, 2]
    assert " a b --" in record["command"] and " --mix 1,2 " in record["command"]
    for name, file in zip("ab", two, strict=True):
        loss = record["metrics"][f"eval_loss/{name}"]
        assert batchwright.evaluate("run", file)["loss"] == pytest.approx(loss, rel=1e-5)
        assert training.steps("run")[-1][f"eval_loss/{name}"] == loss
        assert f"{name}: {record['metrics'][f'eval_loss/{name}_before']:.4f} before, {loss:.4f} after" in out


def test_a_mixed_run_resumes_to_the_same_bits_and_losses(two, model):
    options = {"mix": "3,1", "batch_size": 4, "max_steps": 10}
    whole, _ = training.train(model("llama"), list(two), "whole", **options)
    training.train(model("llama"), list(two), "parted", stop_after=4, **options)
    with pytest.raises(BatchwrightError, match="--mix was"):
        training.train(model("llama"), list(two), "parted", resume=True, **options | {"mix": "1,1"})
    parted, _ = training.train(model("llama"), list(two), "parted", resume=True, **options)
    assert training.same_weights("whole", "parted")
    assert {**whole.metrics, "seconds": 0} == {**parted.metrics, "seconds": 0}


def test_named_columns_and_eval_data_go_to_the_source_that_has_them(two):
    dataset = prepared("llama", list(two), input="answer", target="question", eval_data=two[1])
    assert [each.recipe.columns.target.field for each in dataset.sources] == ["completion", "question"]
    assert [len(each.eval or ()) for each in dataset.sources] == [0, 20]
    assert any("prompts.jsonl is read without --input and --target" in notice for notice in dataset.summary.notices)


def test_labels_are_numbered_over_all_sources():
    first, second = (
        [{"text": f"{tiny.WORDS[i]} a", "label": names[i % 2]} for i in range(8)] for names in ("bc", "ab")
    )
    dataset = prepared("bert", [first, second], eval_fraction=0)
    assert dataset.recipe.labels == ("a", "b", "c")
    assert [example.labels for example in dataset.train.examples([0, 1, 8, 9])] == [1, 2, 0, 1]


def test_running_text_mixes_with_chats_and_takes_no_system_prompt(two):
    Path("notes.txt").write_text(" ".join(tiny.WORDS) + ".")
    dataset = prepared("llama", ["notes.txt", two[1]], system="Be brief.")
    assert [each.recipe.columns.system for each in dataset.sources] == [None, "Be brief."]
    assert dataset.recipe.columns.conversational


@pytest.mark.parametrize("mix", ["1", "1,2,3", "1,0", "1,-1", "a,b"])
def test_shares_that_do_not_fit_are_refused(two, mix):
    with pytest.raises(BatchwrightError, match="--mix"):
        prepared("llama", list(two), mix=mix)


def test_sources_of_different_tasks_are_refused(two):
    with pytest.raises(BatchwrightError, match="One head cannot learn both"):
        prepared("llama", [Path(two[0]), training.rows("bert", 30)])


def test_an_eval_file_that_a_shell_listed_beside_its_training_file_is_refused(two):
    files = [training.write_rows(f"{split}.jsonl", training.rows("llama")) for split in ("eval", "train")]
    with pytest.raises(BatchwrightError, match="--eval-data eval"):
        prepared("llama", files)


def test_a_page_never_replaces_any_of_the_sources(two, model, run_cli):
    before = Path(two[1]).read_bytes()
    assert run_cli("preview", model("llama"), *two, "--html", two[1], "--overwrite")[0] == 2
    assert Path(two[1]).read_bytes() == before


def test_a_model_may_abstain_if_any_data_or_an_earlier_run_taught_it_to(tiny_folder, tmp_path):
    def rows(answer):
        return [{"question": f"city {n}", "context": "a river bank", "answers": answer(n)} for n in range(4)]

    answered = rows(lambda _: {"text": ["river"], "answer_start": [2]})
    some = rows(lambda n: {"text": ["river"][: n % 2], "answer_start": [2][: n % 2]})
    assert not prepared("bert", answered).task.may_abstain
    options = {"output_dir": tmp_path / "run", "max_steps": 1}
    source = ModelSource.open(batchwright.train(tiny_folder("bert"), [answered, some], **options).output_dir)
    assert task_of(source.record.recipe).may_abstain
    assert prepared(source, answered).task.may_abstain
    batchwright.train(tiny_folder("bert"), [answered, some], resume=True, **options)
