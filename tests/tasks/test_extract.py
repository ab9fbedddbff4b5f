import json

import pytest
import torch
import transformers

import batchwright
from batchwright.errors import BatchwrightError
from support import oracle, tiny, training
from support.encoding import prepared
from support.heads import TASKS

SHORT = {"max_length": 24}


def questions(count=6):
    rows = []
    for i in range(count):
        words = tiny.WORDS[i : i + 6 + 4 * i]
        answer = " ".join(words[3 * i + 1 : 3 * i + 3])
        start = len(" ".join(words[: 3 * i + 1])) + 1
        answers = {"text": [answer], "answer_start": [start]} if i != 2 else {"text": [], "answer_start": []}
        rows.append({"question": f"which {tiny.WORDS[i + 9]}", "context": " ".join(words), "answers": answers})
    return rows


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    transformers.BertForQuestionAnswering(tiny.model("bert").config).save_pretrained(folder)
    tiny.tokenizer("bert").save_pretrained(folder)
    return str(folder)


def vector(folder):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def plain_update(reader):
    model, examples = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(reader),
        batchwright.prepare(reader, questions(), **SHORT),
    )
    assert len(examples) > len(questions())
    for example in examples:
        (model(**{name: torch.tensor([value]) for name, value in example.items()}).loss / len(examples)).backward()
    return -training.RATE * oracle.gradient(model)


def test_a_step_is_the_plain_models_at_any_micro_batch_size(reader, out):
    expected, options = plain_update(reader), training.ONE_STEP | SHORT | {"batch_size": 6, "overwrite": True}
    for layout, tokens in (("auto", 4096), ("auto", 1), ("padded", 100)):
        _, printed = training.train(reader, questions(), out, layout=layout, micro_batch_tokens=tokens, **options)
        assert oracle.relative_error(vector(out) - vector(reader), expected) < 1e-5
        assert "one at a time" not in printed and ("Layout   packed" in printed) == (layout == "auto")


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "engine"), [(2, "zero3"), (3, "fsdp")])
def test_a_step_is_the_plain_models_on_several_processes(reader, out, cluster, processes, engine):
    options = training.ONE_STEP | SHORT | training.ENGINES[engine] | {"batch_size": 6, "micro_batch_tokens": 48}
    cluster(processes).call(training.train, reader, questions(), out, **options)
    assert oracle.relative_error(vector(out) - vector(reader), plain_update(reader)) < 1e-5


def test_windows_cover_the_passage_and_point_at_the_answer_wherever_it_is_whole():
    tokenizer = tiny.tokenizer("bert")
    for row, stored in zip(questions(), prepared("bert", questions(), hold_out=False, **SHORT).train, strict=True):
        texts = [tokenizer.decode(example.input_ids).split(" [SEP]")[1].split() for example in stored.examples]
        assert list(dict.fromkeys(word for text in texts for word in text)) == row["context"].split()
        for example, text in zip(stored.examples, texts, strict=True):
            first, last = example.labels
            holds = [answer for answer in row["answers"]["text"] if f" {answer} " in f" {' '.join(text)} "]
            assert len(example.input_ids) <= 24
            assert tokenizer.decode(example.input_ids[first : last + 1]) == (holds[0] if holds else "[CLS]")


def test_nested_and_flat_files_give_the_same_examples(reader, tmp_path):
    def asked(row):
        answers = [{"text": t, "answer_start": s} for t, s in zip(*row["answers"].values(), strict=True)]
        return {"id": row["question"], "question": row["question"], "answers": answers, "is_impossible": not answers}

    paragraphs = [{"context": row["context"], "qas": [asked(row)]} for row in questions()]
    (tmp_path / "squad.json").write_text(
        json.dumps({"version": "v2.0", "data": [{"title": "t", "paragraphs": paragraphs}]})
    )
    cells = (
        [
            row["question"],
            row["context"],
            *(own[0] if own else none for own, none in zip(row["answers"].values(), ("", -1), strict=True)),
        ]
        for row in questions()
    )
    lines = [",".join(map(str, row)) + "\n" for row in cells]
    (tmp_path / "flat.csv").write_text("question,context,answer,answer_start\n" + "".join(lines))
    expected = batchwright.prepare(reader, questions(), **SHORT)[:]
    for name in ("squad.json", "flat.csv"):
        assert batchwright.prepare(reader, tmp_path / name, **SHORT)[:] == expected


def test_an_offset_that_disagrees_with_the_text_is_a_bad_row():
    rows = questions()
    right = rows[3]["answers"]["answer_start"][0]
    rows[3]["answers"]["answer_start"] = [right + 1]
    with pytest.raises(BatchwrightError, match=rf"(?s)row 4.*at character {right + 1}.*first stands at {right}"):
        prepared("bert", rows)


@pytest.mark.parametrize("answer", [{}, {"answers": None}, {"answers": " "}, {"answers": {"text": [""]}}])
def test_a_row_whose_answer_is_left_out_is_not_learned_as_unanswerable(answer):
    rows = questions()
    rows[2] = {"question": "which city", "context": "the city"} | answer
    with pytest.raises(BatchwrightError, match=r"(?s)row 3.*the answer is missing.*write \[\]"):
        prepared("bert", rows)
    assert not prepared("bert", rows, bad_rows="skip").task.may_abstain


@pytest.mark.parametrize("answer", [{"answers": "[]"}, {"answers": "", "is_impossible": "true"}])
def test_rows_that_say_they_have_no_answer_are_learned_so_and_counted(answer):
    rows = questions()
    rows[2] |= answer
    dataset = prepared("bert", rows, hold_out=False)
    assert dataset.task.may_abstain
    assert "1 of 6 rows have no answer" in " ".join(dataset.summary.notices)


def test_an_adapter_keeps_its_new_head_resumes_and_exports(tiny_folder, tmp_path):
    rows, options = questions(), SHORT | {"lora": 2, "max_steps": 3, "eval_data": questions()}
    result, _ = training.train(tiny_folder("bert"), rows, tmp_path / "whole", **options)
    training.train(tiny_folder("bert"), rows, tmp_path / "parted", stop_after=1, **options)
    training.train(tiny_folder("bert"), rows, tmp_path / "parted", resume=True, **options)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted")
    merged = batchwright.export(tmp_path / "whole", tmp_path / "merged").output_dir
    assert batchwright.evaluate(merged, rows)["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


def test_a_run_learns_spans_and_when_to_give_none(tiny_folder, out, monkeypatch):
    rows, options = questions(), SHORT | {"batch_size": 6, "max_steps": 120, "learning_rate": 0.005}
    result, _ = training.train(tiny_folder("bert"), rows, out, eval_data=rows, eval_every=0, metric_rows=6, **options)
    assert (result.metrics["exact_match"], result.metrics["f1"]) == (1, 1)
    found = batchwright.predict(out, rows)
    spans = [(row["prediction"], row["prediction_start"], row["prediction_end"]) for row in found]
    wanted = [(t, s, s + len(t)) for row in rows for t, s in zip(*row["answers"].values(), strict=True)]
    assert spans == [*wanted[:2], ("", None, None), *wanted[2:]]
    assert all(0.5 < row["prediction_score"] <= 1 for row in found)
    monkeypatch.chdir(out.parent)
    names = {}
    exec((out / "README.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["output"].start_logits.shape == names["inputs"].input_ids.shape


@pytest.mark.parametrize(
    ("found", "wanted", "exact", "f1"),
    [
        ("The Cat!", ["dog", "a cat"], 1, 1),
        ("big red cat", ["red cat sat down"], 0, 4 / 7),
        ("a-b", ["ab x"], 0, 2 / 3),
        ("", [""], 1, 1),
        ("cat", [""], 0, 0),
        ("", ["cat", "the"], 0, 0),
    ],
)
def test_the_metrics_are_squads(found, wanted, exact, f1):
    (scorer,) = TASKS["extract"].scorers(())
    assert scorer([found], [wanted]) == {"exact_match": exact, "f1": pytest.approx(f1)}


def test_onnx_gives_the_scores_of_starts_and_ends(reader, out):
    result = batchwright.export(reader, out, format="onnx")
    assert result.verified and result.difference < 1e-4
