import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwright.data.rows import BadRow
from batchwright.errors import BatchwrightError
from support.encoding import decode, encode, encoder_of, texts, tiny_source

LONG = " ".join(["the river is in the city"] * 20)
LABELS = ("bad", "good", "other")


@pytest.mark.parametrize("kind", ["bert", "t5", "llama", "no-bos"])
@given(text=texts)
def test_a_text_gets_the_tokenizers_own_ids_on_any_backbone(kind, text):
    (example,) = encode(encoder_of(kind, "classify", labels=LABELS), text, labels=("good",)).examples
    assert (example.input_ids, example.labels) == (tiny_source(kind).tokenizer(text).input_ids, 1)
    assert example.token_type_ids is None


@given(first=texts, second=texts)
def test_a_pair_gets_the_tokenizers_own_ids_and_types(first, second):
    (example,) = encode(encoder_of("bert", "regress"), first, second, number=1.5).examples
    expected = tiny_source("bert").tokenizer(first, second)
    assert (example.input_ids, example.token_type_ids) == (expected.input_ids, expected.token_type_ids)
    assert example.labels == 1.5


@given(first=st.integers(1, 20), second=st.integers(1, 20), limit=st.integers(5, 30))
def test_a_pair_is_cut_longest_first_and_no_more_than_needed(first, second, limit):
    encoded = encode(encoder_of("bert", "regress", max_length=limit), "city " * first, "river " * second, number=0)
    (example,) = encoded.examples
    kept = [decode("bert", example.input_ids).count(word) for word in ("city", "river")]
    assert len(example.input_ids) == len(example.token_type_ids) == min(limit, first + second + 3)
    assert sum(cut.tokens for cut in encoded.cuts) == first + second - sum(kept)
    assert min(kept) == min(first, second, (limit - 3) // 2)


def test_a_long_text_keeps_its_start_and_its_special_tokens():
    encoded = encode(encoder_of("bert", "regress", max_length=5), LONG, number=0)
    assert decode("bert", encoded.examples[0].input_ids) == "[CLS] the river is [SEP]"


@pytest.mark.parametrize(("kind", "expected"), [("llama", "<s>city\nriver"), ("no-bos", "city\nriver")])
def test_a_causal_backbone_gets_a_newline_within_a_pair(kind, expected):
    (example,) = encode(encoder_of(kind, "regress"), "city", "river", number=0).examples
    assert decode(kind, example.input_ids) == expected and example.token_type_ids is None


def test_typed_special_tokens_are_not_doubled():
    (example,) = encode(encoder_of("bert", "regress"), "[CLS] city [SEP]", number=0).examples
    assert decode("bert", example.input_ids) == "[CLS] city [SEP]"


@pytest.mark.parametrize(("names", "expected"), [(("other", "bad"), [1.0, 0.0, 1.0]), ((), [0.0, 0.0, 0.0])])
def test_several_labels_become_one_number_for_each_class(names, expected):
    assert encode(encoder_of("bert", "multilabel", labels=LABELS), "city", labels=names).examples[0].labels == expected


@pytest.mark.parametrize(
    ("kind", "text", "label", "problem"),
    [("bert", "city", "fine", "'fine'"), ("bert", "\u200b", "good", "no text"), ("t5", "a </s> b", "good", "</s>")],
)
def test_a_row_that_cannot_be_classified_is_a_bad_row(kind, text, label, problem):
    bad = encode(encoder_of(kind, "classify", labels=LABELS), text, labels=(label,))
    assert isinstance(bad, BadRow) and problem in bad.problem


def test_a_length_that_the_special_tokens_fill_is_refused():
    with pytest.raises(BatchwrightError, match="--max-length"):
        encode(encoder_of("bert", "regress", max_length=2), "city", number=0)
