from hypothesis import given
from hypothesis import strategies as st

import batchwright
from batchwright.encoding.word_windows import tag_positions, word_windows
from batchwright.example import IGNORE
from support import training
from support.encoding import decode, encode, encoder_of, record, tiny_source
from support.runs import sentence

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


def test_a_word_takes_its_tag_from_the_window_in_which_it_is_farthest_from_an_end():
    words = ("the", "city", "is", "in", "a", "state")
    (prompt,) = encoder_of("bert", "tag", labels=TAGS, max_length=6).prompts([record(words=words)])
    windows = [decode("bert", window.input_ids) for window in (prompt, *prompt.more_windows)]
    assert windows == ["[CLS] the city is in [SEP]", "[CLS] is in a state [SEP]"]
    assert prompt.word_starts == [1, 2, 3, 8, 9, 10] and not prompt.cuts


@given(lengths=st.lists(st.integers(0, 9), max_size=40), max_length=st.integers(3, 20))
def test_every_word_with_tokens_is_found_at_its_first_token(lengths, max_length):
    words = [[100 * word + token for token in range(length)] for word, length in enumerate(lengths)]
    windows = word_windows(words, [-1], [-2], max_length)
    ids = [token for window in windows for token in window.ids]
    found = [None if position is None else ids[position] for position in tag_positions(windows, len(words))]
    assert found == [word[0] if word else None for word in words]
    assert all(len(window.ids) <= max_length for window in windows)
    assert {token for word in words for token in word[: max_length - 2]} == set(ids) - {-1, -2}


def test_a_name_at_the_end_of_a_long_text_is_learned_and_found(tiny_folder, out):
    def letter(number):
        words = [*sentence(number, 30).replace("river", "the").split(), "river"]
        return {"tokens": words, "tags": ["O"] * 30 + ["B-LOC"]}

    options = {"max_length": 16, "max_steps": 15, "learning_rate": 0.01, "eval_fraction": 0}
    training.train(tiny_folder("bert"), [letter(number) for number in range(8)], out, **options)
    (line,) = batchwright.predict(out, [letter(99)])
    assert line["prediction_tags"] == letter(99)["tags"]


def test_a_word_with_no_tokens_does_not_shift_the_other_tags():
    task = encoder_of("bert", "tag", labels=TAGS)
    encoded = encode(task, words=("the", "\u200b", "city"), labels=("O", "I-X", "B-X"))
    assert encoded.examples[0].labels == [IGNORE, 0, 1, IGNORE]
    assert encoded.warnings


def test_byte_level_words_keep_the_spaces_between_them():
    (example,) = encode(encoder_of("llama", "tag", labels=TAGS), words=("1", "2"), labels=("O", "B-X")).examples
    assert (decode("llama", example.input_ids), example.labels) == ("<s> 1 2", [IGNORE, 0, IGNORE, 1, IGNORE])
