import json

import pytest

import batchwright
from batchwright.errors import BatchwrightError
from support import coupled, tiny, training
from support.encoding import prepared, sides, tiny_source

Q, GOOD, BAD = "what is the capital?", "the city", "a river is not"
USER = {"role": "user", "content": Q}


def says(text):
    return {"role": "assistant", "content": text}


def shown(rows, **options):
    decode = tiny_source("llama").tokenizer.decode
    examples = prepared("llama", rows, hold_out=False, **options).train.examples([0])
    return [(example.side, *map(decode, sides(example))) for example in examples]


CHATS = {
    "TRL": {"prompt": [USER], "chosen": [says(GOOD)], "rejected": [says(BAD)]},
    "implied": {"chosen": [USER, says(GOOD)], "rejected": [USER, says(BAD)]},
    "repeated": {"prompt": Q, "chosen": [USER, says(GOOD)], "rejected": [USER, says(BAD)], "score_chosen": 9},
    "OpenAI": {"input": {"messages": [USER]}, "preferred_output": [says(GOOD)], "non_preferred_output": [says(BAD)]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": Q}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "Alpaca": {"instruction": Q, "input": "", "chosen": GOOD, "rejected": BAD},
    "Anthropic": {side: f"\n\nHuman: {Q}\n\nAssistant: {text}" for side, text in (("chosen", GOOD), ("rejected", BAD))},
}


@pytest.mark.parametrize("form", CHATS)
def test_every_way_to_write_a_pair_gives_the_supervised_examples_of_its_answers(form):
    alone = [shown([{"messages": [USER, says(text)]}])[0][1:] for text in (GOOD, BAD)]
    assert shown([CHATS[form]]) == [("chosen", *alone[0]), ("rejected", *alone[1])]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": Q, "chosen": f" {GOOD}", "rejected": f" {BAD}"}, {}),
        ({"chosen": f"{Q} {GOOD}", "rejected": f"{Q} {BAD}"}, {}),
        ({"q": Q, "yes": f" {GOOD}", "no": f" {BAD}"}, {"input": "q", "target": "yes", "rejected": "no"}),
    ],
)
def test_plain_texts_keep_their_prompt_whether_it_is_given_or_implied(row, options):
    assert shown([row], **options) == [("chosen", f"<s>{Q}", f" {GOOD}</s>"), ("rejected", f"<s>{Q}", f" {BAD}</s>")]


def test_earlier_turns_are_context_in_a_pair_and_under_a_thumb():
    history = [USER, says("where"), USER]
    pair = shown([{"chosen": [*history, says(GOOD)], "rejected": [*history, says(BAD)]}])
    thumbs = [{"messages": [*history, says(BAD)], "label": False}, {"messages": [USER, says(GOOD)], "label": True}]
    assert "where" in pair[1][1] and shown(thumbs)[0] == pair[1]
    assert shown(thumbs)[1] == ("mismatched", *pair[0][1:])


def test_a_target_goes_on_meaning_supervised_training():
    assert shown([CHATS["TRL"]], input="prompt", target="chosen") == [(None, *shown([CHATS["TRL"]])[0][1:])]


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_pair_is_cut_alike(as_chat):
    row = {"prompt": " ".join(tiny.WORDS * 3), "chosen": " city", "rejected": " " + " ".join(tiny.WORDS[:12])}
    dataset = prepared("llama", [row], hold_out=False, max_length=80, as_chat=as_chat)
    chosen, rejected = dataset.train.examples([0])
    assert sides(chosen)[0] == sides(rejected)[0] and len(chosen.input_ids) < len(rejected.input_ids) <= 80
    assert dataset.summary.train.cuts["input"].rows == 1


def test_identical_pairs_and_a_bias_towards_length_are_pointed_out():
    rows = [row | {"chosen": row["rejected"] + " and a river" * (i != 4)} for i, row in enumerate(coupled.pairs(20))]
    notices = "\n".join(prepared("llama", rows).summary.notices)
    assert "row 5: Both answers give the same tokens" in notices and "the longer in 100%" in notices
    assert "differ in length" not in "".join(prepared("llama", coupled.pairs(40)).summary.notices)


def test_a_mismatched_answer_comes_from_another_prompt():
    rows = [{"prompt": f"q{i // 2}?", "completion": f" a{i}", "label": bool(i % 2)} for i in range(6)]
    store, decode = prepared("llama", rows, hold_out=False).train, tiny_source("llama").tokenizer.decode
    lent = [decode(sides(row.examples[1])[1]) for row in store]
    assert lent == [f" a{i}</s>" for i in (5, 5, 1, 1, 3, 3)]


@pytest.mark.parametrize("loss", ["dpo", "orpo", "kto"])
def test_preview_gives_a_pair_as_two_examples_of_one_row(loss, model, run_cli, tmp_path):
    file = training.write_rows(tmp_path / "pairs.jsonl", coupled.pairs(2))
    lines = map(json.loads, run_cli("preview", model("llama"), file, "--json", "--loss", loss)[1].splitlines())
    assert [(line["row"], line["side"]) for line in lines] == [(r, s) for r in (0, 1) for s in ("chosen", "rejected")]


def test_conversations_that_part_at_the_users_turn_are_a_bad_row():
    other = {"chosen": [USER, says(GOOD)], "rejected": [{"role": "user", "content": "how?"}, says(BAD)]}
    with pytest.raises(BatchwrightError, match=r"(?s)row 2.*same turns before it"):
        shown([CHATS["implied"], other])


def test_prepare_refuses_a_loss_that_another_loop_would_part(model):
    with pytest.raises(BatchwrightError, match="joins several examples"):
        batchwright.prepare(model("llama"), coupled.pairs())
