import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from support.encoding import (
    CAUSAL_KINDS,
    decode,
    encode,
    encoder_of,
    field,
    record,
    sides,
    texts,
    tiny_source,
    words,
)

LONG = " ".join(["the river is in the city"] * 20)


def text_of(kind, ids):
    return decode(kind, ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
@given(rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_a_sequence_is_its_text_and_starts_with_what_prediction_feeds(kind, rows):
    rows = [("Q" + prompt, answer) for prompt, answer in rows]  # SentencePiece cannot show a first space
    records = [record(prompt, answer=answer) for prompt, answer in rows]
    task = encoder_of(kind, "generate", newline=encoder_of(kind, "generate").settled(records).newline)
    end = tiny_source(kind).tokenizer.eos_token_id
    for (prompt, answer), encoded in zip(rows, task.encode(records), strict=True):
        (example,) = encoded.examples
        context, learned = sides(example)
        between = "" if prompt[-1].isspace() or answer[0].isspace() else "\n"
        assert text_of(kind, example.input_ids) == prompt + between + answer
        assert text_of(kind, learned).strip() == answer.strip()
        assert example.input_ids.index(end) == len(example.input_ids) - 1
        assert context == task.prompts([record(prompt)])[0].input_ids
        assert not encoded.cuts and not encoded.unknown and not encoded.warnings


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
@given(first=texts, second=texts, answer=texts, limit=st.integers(32, 70), most=st.none() | st.integers(4, 30))
def test_cuts_keep_the_template_and_account_for_all_that_goes(kind, first, second, answer, limit, most):
    task = encoder_of(kind, "generate", max_length=limit, max_target_length=most)
    encoded = encode(task, [words("A="), field(first), words("|B="), field(second), words("|C:\n")], answer=answer)
    (example,) = encoded.examples
    context, learned = sides(example)
    assert len(example.input_ids) <= limit and len(learned) <= (most or limit)
    kept_first, kept_second = text_of(kind, context).removeprefix("A=").removesuffix("|C:\n").split("|B=")
    assert first.startswith(kept_first) and second.startswith(kept_second)
    gone = {part: "".join(cut.text for cut in encoded.cuts if cut.part == part) for part in ("input", "answer")}
    assert gone["input"] == first.removeprefix(kept_first) + second.removeprefix(kept_second)
    assert text_of(kind, example.input_ids) + gone["answer"] == text_of(kind, context) + answer
    was_cut = any(cut.part == "answer" for cut in encoded.cuts)
    assert (learned[-1] in task.stop_token_ids) != was_cut


@pytest.mark.parametrize("kind", ["llama", "no-bos", "sentencepiece", "old-sentencepiece"])
def test_a_trailing_space_joins_the_answers_first_token_as_in_natural_text(kind):
    (example,) = encode(encoder_of(kind, "generate"), "summary: ", answer="the city").examples
    tokenizer = tiny_source(kind).tokenizer
    assert example.input_ids[:-1] == tokenizer("summary: the city").input_ids
    assert sides(example)[0] == tokenizer("summary:").input_ids


def test_the_newline_between_the_sides_is_context_and_is_announced():
    task = encoder_of("llama", "generate")
    encode(task, "what ", answer="city")
    task.conclude(task.take_tally())
    assert not task.notices
    (example,) = encode(task, "what", answer="city").examples
    assert decode("llama", sides(example)[0]) == "<s>what\n"
    task.conclude(task.take_tally())
    assert "newline" in task.notices[0]


@pytest.mark.parametrize("kind", ["llama", "sentencepiece", "old-sentencepiece"])
@pytest.mark.parametrize("prompt", ["<s>what\n", "<s><s>what\n", "\n<s> what\n", "what\n"])
@pytest.mark.parametrize("answer", ["city</s>", "city </s></s>\n", "<s>city"])
def test_typed_start_and_end_tokens_are_not_doubled(kind, prompt, answer):
    tokenizer = tiny_source(kind).tokenizer
    ids = encode(encoder_of(kind, "generate"), prompt, answer=answer).examples[0].input_ids
    assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    assert ids.count(ids[0]) == ids.count(ids[-1]) == 1
    assert text_of(kind, ids).split() == ["what", "city"]


def test_a_tokenizer_that_adds_no_start_token_keeps_one_that_was_typed():
    (example,) = encode(encoder_of("no-bos", "generate"), "<s><s>what\n", answer="city").examples
    assert decode("no-bos", example.input_ids) == "<s>what\ncity</s>"


def test_special_tokens_in_the_middle_are_kept_and_warned_of():
    encoded = encode(encoder_of("llama", "generate"), "a<s>b\n", answer="c</s>d")
    assert decode("llama", encoded.examples[0].input_ids) == "<s>a<s>b\nc</s>d</s>"
    assert len(encoded.warnings) == 2


def test_only_the_longest_field_is_cut_while_that_is_enough():
    prompt = [field("which state"), words("\n"), field(LONG), words("\nanswer: ")]
    encoded = encode(encoder_of("llama", "generate", max_length=30), prompt, answer="the capital")
    ids = encoded.examples[0].input_ids
    (cut,) = encoded.cuts
    assert len(ids) == 30
    whole = decode("llama", ids[: cut.at]) + cut.text + decode("llama", ids[cut.at :])
    assert whole == f"<s>which state\n{LONG}\nanswer: the capital</s>"


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_a_prompt_given_whole_loses_its_middle(kind):
    encoded = encode(encoder_of(kind, "generate", max_length=48), f"first {LONG} which city? ", answer="that")
    text = text_of(kind, encoded.examples[0].input_ids)
    assert text.startswith("first the") and text.endswith("which city? that")
    assert encoded.cuts[0].text in LONG


def test_white_space_that_ends_a_cut_field_still_parts_the_sides():
    encoded = encode(encoder_of("llama", "generate", max_length=12), [words("Q:"), field(LONG + "\n")], answer="city")
    assert decode("llama", encoded.examples[0].input_ids).endswith("\ncity</s>")


def test_the_answer_has_first_claim_on_the_length():
    answer = "7" * 33
    encoded = encode(encoder_of("llama", "generate", max_length=40), LONG + " ", answer=answer)
    assert decode("llama", sides(encoded.examples[0])[1]) == f" {answer}</s>"
    assert [cut.part for cut in encoded.cuts] == ["input"]


def test_an_answer_that_cannot_fit_leaves_its_prompt_half_the_room():
    encoded = encode(encoder_of("llama", "generate", max_length=40), LONG + " ", answer=LONG)
    assert [len(side) for side in sides(encoded.examples[0])] == [20, 20]


def test_an_answer_with_no_room_for_its_end_token_counts_as_cut():
    encoded = encode(encoder_of("llama", "generate", max_target_length=2), "what\n", answer="42")
    assert decode("llama", sides(encoded.examples[0])[1]) == "42"
    assert [(cut.part, cut.tokens) for cut in encoded.cuts] == [("answer", 1)]


def test_a_template_that_fills_the_length_is_refused():
    with pytest.raises(BatchwrightError, match="--max-length"):
        encode(encoder_of("llama", "generate", max_length=10), [words(LONG), field("city")], answer="river")


def test_an_answer_of_the_end_token_alone_is_a_bad_row():
    bad = encode(encoder_of("llama", "generate"), "what ", answer="</s>")
    assert isinstance(bad, BadRow) and bad.column == "answer"


def test_prediction_cuts_a_long_prompt_to_leave_room_for_the_longest_answer():
    task = encoder_of("llama", "generate", max_length=40, longest_answer=10)
    long, fitting = task.prompts([record(LONG + " "), record("7" * 36 + " ", answer="river")])
    assert len(long.input_ids) == 30 and long.reference is None
    assert not fitting.cuts and fitting.reference == "river"
