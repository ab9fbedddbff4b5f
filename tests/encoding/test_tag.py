from hypothesis import given
from hypothesis import strategies as st

from batchwright.example import IGNORE
from support.encoding import decode, encode, encoder_of, record, tiny_source

TAGS = ("O", "B-X", "I-X")
WORDS = st.sampled_from(["the", "city", "Zanzibar", "U.S.", "it's", "12", "😀"])


@given(row=st.lists(st.tuples(WORDS, st.sampled_from(TAGS)), min_size=1, max_size=10))
def test_each_words_first_token_carries_its_tag(row):
    words, tags = zip(*row, strict=True)
    (example,) = encode(encoder_of("bert", "tag", labels=TAGS), words=words, labels=tags).examples
    expected = tiny_source("bert").tokenizer(list(words), is_split_into_words=True)
    owners = expected.word_ids()
    assert example.input_ids == expected.input_ids
    assert example.labels == [
        IGNORE if word is None or owners[i - 1] == word else TAGS.index(tags[word]) for i, word in enumerate(owners)
    ]


def test_a_long_sentence_is_cut_between_words_and_prediction_knows_which_went():
    task, words = encoder_of("bert", "tag", labels=TAGS, max_length=6), ("the", "city", "xyz", "is")
    encoded = encode(task, words=words, labels=("O",) * 4)
    assert decode("bert", encoded.examples[0].input_ids) == "[CLS] the city [SEP]"
    assert (encoded.cuts[0].text, encoded.cuts[0].tokens) == (" xyz is", 4)
    assert task.prompts([record(words=words)])[0].word_starts == [1, 2, None, None]


def test_a_word_with_no_tokens_does_not_shift_the_other_tags():
    task = encoder_of("bert", "tag", labels=TAGS)
    encoded = encode(task, words=("the", "\u200b", "city"), labels=("O", "I-X", "B-X"))
    assert encoded.examples[0].labels == [IGNORE, 0, 1, IGNORE]
    assert encoded.warnings


def test_byte_level_words_keep_the_spaces_between_them():
    (example,) = encode(encoder_of("llama", "tag", labels=TAGS), words=("1", "2"), labels=("O", "B-X")).examples
    assert (decode("llama", example.input_ids), example.labels) == ("<s> 1 2", [IGNORE, 0, IGNORE, 1, IGNORE])
