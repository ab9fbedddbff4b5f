import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from batchwright.tasks import word_cache
from batchwright.tasks.codec import Codec
from support.encoding import model_info, new_tokenizer, texts

awkward = st.lists(texts | st.sampled_from(["<s>", "</s>", " ", "▁", "\xa0", "\u0301", "\x1c", ""])).map("".join)


@pytest.mark.parametrize("kind", ["llama", "sentencepiece"])
@given(batches=st.lists(st.lists(awkward, min_size=1, max_size=3), max_size=3))
def test_words_that_are_looked_up_give_the_tokenizers_own_ids(kind, batches):
    tokenizer = model_info(kind).tokenizer
    assert word_cache.splits_at_spaces(tokenizer.backend_tokenizer)
    codec = Codec(tokenizer)
    for batch in batches:
        assert codec.ids(batch) == tokenizer(batch, add_special_tokens=False).input_ids


def test_a_word_is_encoded_once_until_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 3)
    asked = []
    cache = word_cache.WordCache(lambda batch: asked.extend(batch) or [[len(text)] for text in batch])
    assert cache(["x a bb a"]) == cache(["x a bb a"]) == [[1, 2, 3, 2]]
    assert asked.count(" a") == 1
    assert cache(["x ccc dddd a"]) == [[1, 4, 5, 2]]
    assert cache(["x a"]) == [[1, 2]] and asked.count(" a") == 2


@pytest.mark.parametrize("token", ["the city", AddedToken("<x>", rstrip=True)])
def test_an_added_token_that_reaches_across_a_space_turns_the_cache_off(token):
    tokenizer = new_tokenizer("llama")
    tokenizer.add_tokens([token])
    text = "in the city <x> is"
    assert Codec(tokenizer).ids([text]) == [tokenizer(text, add_special_tokens=False).input_ids]


@pytest.mark.parametrize(
    "rule",
    [None, pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.Metaspace(split=False)],
    ids=["none", "bytes", "metaspace"],
)
def test_merges_that_may_cross_a_space_turn_the_cache_off(rule):
    backend = Tokenizer(models.BPE({"a": 0, "▁": 1, "a▁": 2}, [("a", "▁")]))
    backend.pre_tokenizer = rule
    assert not word_cache.splits_at_spaces(backend)
