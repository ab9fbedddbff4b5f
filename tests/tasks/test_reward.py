import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import batchwright
from batchwright.errors import BatchwrightError
from batchwright.run.folder import RunFolder
from support import coupled, oracle, tiny, training
from support.exporting import CHATML
from support.runs import write_lines

PAIRS = coupled.pairs()
SIDES = ("chosen", "rejected")


def chat(row, side):
    earlier = [{"role": "user", "content": "the city"}, {"role": "assistant", "content": "the river"}]
    return [*earlier, {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side].strip()}]


CHATS = [{side: chat(row, side) for side in SIDES} for row in PAIRS]
WHOLE_TEXTS = [{side: row["prompt"] + row[side] for side in SIDES} for row in PAIRS]


def load(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def vector(folder):
    return torch.cat([parameter.detach().flatten() for parameter in load(folder).parameters()])


def scores(model, folder, side, as_chat):
    """One text at a time, as transformers' users encode it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if as_chat:
        inputs = [tokenizer.apply_chat_template(chat(row, side), return_tensors="pt") for row in PAIRS]
    else:
        inputs = [tokenizer(row["prompt"] + row[side] + tokenizer.eos_token, return_tensors="pt") for row in PAIRS]
    return torch.cat([model(input_ids=each["input_ids"]).logits[0] for each in inputs])


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    tokenizer = tiny.tokenizer("llama")
    config = tiny.model("llama", num_labels=1, initializer_range=0.2, pad_token_id=tokenizer.eos_token_id).config
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHATML, encoding="utf-8")
    return str(folder)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PAIRS, {}),
        (PAIRS, {"layout": "padded"}),
        (PAIRS, {"layout": "packed", "micro_batch_tokens": 20}),
        (WHOLE_TEXTS, {}),
        (CHATS, {}),
    ],
)
def test_a_step_is_the_mean_of_minus_log_sigmoid_of_the_margins(rows, options, judge, out):
    plain = load(judge)
    chosen, rejected = (scores(plain, judge, side, rows is CHATS) for side in SIDES)
    loss = -logsigmoid(chosen - rejected).mean()
    loss.backward()
    result, _ = training.train(judge, rows, out, batch_size=7, **training.ONE_STEP, **options)
    assert oracle.relative_error(vector(out) - vector(judge), -training.RATE * oracle.gradient(plain)) < 1e-4
    assert result.metrics["train_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_the_step_is_the_same_on_three_processes(cluster, judge, tmp_path):
    options = training.ONE_STEP | {"batch_size": 7, "micro_batch_tokens": 40}
    training.train(judge, PAIRS, tmp_path / "one", **options)
    cluster(3).call(training.train, judge, PAIRS, tmp_path / "three", **options | training.ENGINES["ddp"])
    updates = [vector(tmp_path / name) - vector(judge) for name in ("three", "one")]
    assert oracle.relative_error(*updates) < 1e-5


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_language_model_becomes_one_that_scores_an_answer_in_any_columns(as_chat, tiny_folder, tmp_path):
    rows = CHATS if as_chat else PAIRS
    options = {"max_steps": 2, "learning_rate": 0.01, "eval_data": rows, "metric_rows": None}
    first, _ = training.train(tiny_folder("llama"), rows, tmp_path / "first", task="reward", **options)
    folder = first.output_dir
    with torch.no_grad():
        chosen, rejected = (scores(load(folder), folder, side, as_chat) for side in SIDES)
    assert first.metrics["accuracy"] == pytest.approx((chosen > rejected).float().mean().item())
    assert first.metrics["margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-5)
    asked = [
        {"messages": chat(row, "chosen")} if as_chat else {"prompt": row["prompt"], "completion": row["chosen"]}
        for row in PAIRS
    ]
    for given in (rows, asked):
        found = [row["prediction"] for row in batchwright.predict(folder, given)]
        assert found == pytest.approx(chosen.tolist(), abs=1e-5)

    renamed = [{("accepted" if name == "chosen" else name): value for name, value in row.items()} for row in rows]
    second, _ = training.train(folder, renamed, tmp_path / "second", **options | {"eval_data": renamed})
    assert RunFolder(second.output_dir).record().recipe.columns.task == "reward"
    assert second.metrics["eval_loss_before"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)


def test_a_prompt_and_its_answer_can_be_typed(judge, out):
    training.train(judge, PAIRS, out, max_steps=1)
    (typed,) = batchwright.predict(out, text=[PAIRS[0]["prompt"], PAIRS[0]["chosen"]])
    assert typed["prediction"] == pytest.approx(batchwright.predict(out, PAIRS)[0]["prediction"], abs=1e-5)


def test_rows_with_nothing_to_compare_or_to_score_are_refused(judge, out):
    with pytest.raises(BatchwrightError, match=r"(?s)two answers.*--task prefer"):
        training.train(judge, coupled.thumbs(), out, max_steps=1)
    training.train(judge, CHATS, out, max_steps=1)
    with pytest.raises(BatchwrightError, match="no answer to score"):
        batchwright.predict(out, [{"messages": CHATS[0]["chosen"][:-1]}])


def test_naming_the_answers_column_is_enough_and_no_note_speaks_of_learning(judge, out, tmp_path, run_cli):
    training.train(judge, PAIRS, out, max_steps=1)
    rows = [{"question": row["prompt"], "good": row["chosen"], "answer": row["rejected"]} for row in PAIRS]
    expected = [row["prediction"] for row in batchwright.predict(out, PAIRS)]
    assert [row["prediction"] for row in batchwright.predict(out, rows, target="good")] == pytest.approx(expected)
    _, _, notes = run_cli("predict", out, write_lines(tmp_path / "rows.jsonl", rows), "--target", "good")
    assert "'answer'" in notes and "learn" not in notes and "rejected" not in notes
