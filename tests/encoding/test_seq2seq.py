from hypothesis import given
from hypothesis import strategies as st

from batchwright.encoding.encoder import Unknown
from support.encoding import decode, encode, encoder_of, field, record, texts, tiny_source, words

LONG = " ".join(["the river is in the city"] * 20)


@given(source=texts, answer=texts)
def test_uncut_sides_are_the_tokenizers_own(source, answer):
    tokenizer, task = tiny_source("t5").tokenizer, encoder_of("t5", "generate")
    (example,) = encode(task, source, answer=answer).examples
    assert example.input_ids == tokenizer(source).input_ids == task.prompts([record(source)])[0].input_ids
    assert example.labels == tokenizer(text_target=answer).input_ids


@given(source=texts, limit=st.integers(8, 30))
def test_a_cut_source_keeps_its_prefix_and_end_token_in_prediction_too(source, limit):
    task, prompt = encoder_of("t5", "generate", max_length=limit), [words("summary: "), field(source)]
    ids = encode(task, prompt, answer="city").examples[0].input_ids
    assert len(ids) <= limit and ids[-1] == 1 and decode("t5", ids).startswith("summary:")
    assert ids == task.prompts([record(prompt)])[0].input_ids


def test_a_source_given_whole_loses_its_middle():
    encoded = encode(encoder_of("t5", "generate", max_length=7), f"how many {LONG} which state", answer="city")
    assert decode("t5", encoded.examples[0].input_ids) == "how many the city which state</s>"


def test_a_cut_answer_gets_no_end_token():
    task = encoder_of("t5", "generate", max_target_length=3)
    whole, cut = (encode(task, "what", answer=answer) for answer in ("the city", "the city is good"))
    assert decode("t5", whole.examples[0].labels) == "the city</s>" and not whole.cuts
    assert decode("t5", cut.examples[0].labels) == "the city is" and cut.cuts[0].text == " good"


def test_a_typed_end_token_is_not_doubled():
    (example,) = encode(encoder_of("t5", "generate"), "what </s>", answer="city</s>").examples
    assert (decode("t5", example.input_ids), decode("t5", example.labels)) == ("what</s>", "city</s>")


def test_characters_that_become_the_unknown_token_are_named():
    task = encoder_of("t5", "generate")
    assert encode(task, "a é", answer="{a} < b").unknown == [Unknown("input", "é"), Unknown("answer", "<{}")]
    assert not encode(task, "a <unk>", answer="b").unknown


def test_line_breaks_that_the_model_cannot_write_are_warned_of():
    assert "line break" in encode(encoder_of("t5", "generate"), "what", answer="city\nriver").warnings[0]
