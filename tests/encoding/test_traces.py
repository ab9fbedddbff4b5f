import pytest

from batchwright.errors import BatchwrightError
from support.chats import CHATML, assistant, tokenizer_for, user
from support.encoding import decode, prepared, sides, source_of, tiny_source

LONG = " ".join(["the river is in the city"] * 10)
WITH_A_FIELD = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}[answer]{{ m.content }}")


def model(template=CHATML):
    return source_of(tiny_source("llama").config, tokenizer_for(template))


def chat(answer, **fields):
    return {"messages": [user("which"), assistant(answer, **fields)]}


@pytest.mark.parametrize(("way", "learned"), [("inline", "<think>\nwhy\n</think>\n\nthis"), ("drop", "this")])
def test_reasoning_that_the_template_would_lose_is_refused_with_cures_that_work(way, learned):
    source = model()
    rows = [chat("this", reasoning_content="why")]
    with pytest.raises(BatchwrightError, match=f"(?s)row 1: .*no place for it.*--reasoning {way}"):
        prepared(source, rows)
    result = prepared(source, rows, reasoning=way)
    assert decode(source, sides(result.train.examples([0])[0])[1]) == learned + "<|im_end|>"
    assert result.train.recipe.columns.reasoning == way


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (CHATML, chat(f"<think>{LONG}</think>this")),
        (WITH_A_FIELD, chat("this", reasoning_content=LONG)),
        (CHATML, {"prompt": "which", "completion": f"<think>{LONG}</think>this"}),
    ],
    ids=["in the text", "in a field", "a plain row"],
)
def test_a_trace_that_is_cut_before_its_answer_is_a_bad_row(template, row):
    with pytest.raises(BatchwrightError, match="cuts the reasoning before its answer") as refusal:
        prepared(model(template), [row], max_length=60)
    more = int(refusal.value.cure.split(" by ")[1].split()[0])
    assert not prepared(model(template), [row], max_length=60 + more).summary.train.cuts.get("answer")


def test_an_answer_may_be_cut_after_its_trace():
    assert prepared(model(), [chat(f"<think>why</think>{LONG}")], max_length=60).summary.train.cuts["answer"].rows == 1
