import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwright.errors import BatchwrightError
from batchwright.example import IGNORE
from support.encoding import encode, encoder_of, texts, tiny_source
from support.heads import HEADS

LONG = " ".join(f"the river {number % 10} is in the city" for number in range(400))


def unmasked(example):
    return [token if label == IGNORE else label for token, label in zip(example.input_ids, example.labels, strict=True)]


@pytest.mark.parametrize("kind", ["llama", "no-bos", "sentencepiece"])
@given(text=texts, limit=st.integers(3, 12))
def test_causal_blocks_hold_every_token_once_and_each_teaches_something(kind, text, limit):
    tokenizer = tiny_source(kind).tokenizer
    encoded = encode(encoder_of(kind, "text", max_length=limit), text)
    learned = [label for example in encoded.examples for label in example.labels if label != IGNORE]
    assert learned == [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    for example in encoded.examples:
        assert len(example.input_ids) <= limit and HEADS["causal"].items(example) >= 1
        assert example.input_ids.count(tokenizer.bos_token_id) == (kind != "no-bos")


@given(text=texts, limit=st.integers(3, 12))
def test_masked_blocks_hold_every_token_once_and_each_teaches_something(text, limit):
    examples = encode(encoder_of("bert", "text", max_length=limit), text).examples
    tokens = [token for example in examples for token in unmasked(example)[1:-1]]
    assert tokens == tiny_source("bert").tokenizer(text, add_special_tokens=False).input_ids
    for example in examples:
        assert len(example.input_ids) <= limit and HEADS["masked"].items(example) >= 1
        assert example.labels[0] == example.labels[-1] == IGNORE


def test_masks_follow_from_the_seed_and_the_example_alone():
    task = encoder_of("bert", "text", max_length=512, seed=1)
    first = encode(task, LONG).examples
    encode(task, "another text")
    assert encode(task, LONG).examples == first
    assert encode(encoder_of("bert", "text", max_length=512, seed=2), LONG).examples != first


def test_the_shares_of_masked_tokens_are_berts():
    examples = encode(encoder_of("bert", "text", max_length=512), LONG).examples
    pairs = [pair for example in examples for pair in zip(example.input_ids, example.labels, strict=True)]
    chosen = [token for token, label in pairs if label != IGNORE]
    assert len(chosen) / len(pairs) == pytest.approx(0.15, abs=0.005)
    assert chosen.count(tiny_source("bert").tokenizer.mask_token_id) / len(chosen) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize(("kind", "name"), [("t5", "text"), ("bert", "generate")])
def test_a_task_that_does_not_suit_the_family_is_refused(kind, name):
    with pytest.raises(BatchwrightError, match=f"The task is '{name}'"):
        encoder_of(kind, name)
