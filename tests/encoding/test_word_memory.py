import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from batchwright.encoding import word_memory
from batchwright.encoding.codec import Codec
from batchwright.encoding.word_memory import WordMemory, keeps_words_apart
from support.encoding import new_tokenizer

FRAGMENTS = [*"     \n\t\r\x1c\x85\xa0\u2009\u3000\u200b\0ab12.'é\u0301я漢😀", "'s", "<s>", "<mask>", "  ", "1234"]
texts = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join), max_size=6)


def split(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


DIVIDING = {
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "digits": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])),
    "llama3": (None, split(word_memory._DIVIDING_PATTERNS[0]["Regex"])),
    "qwen": (normalizers.NFC(), split(word_memory._DIVIDING_PATTERNS[1]["Regex"])),
    "bert": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


def trained(normalizer, pre_tokenizer):
    """With a token for every pair of fragments that the stages leave together, so that a wrong parting shows."""
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    pairs = [first + second for first in FRAGMENTS for second in FRAGMENTS]
    backend.train_from_iterator(pairs, trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return backend


def plain(backend, asked=None):
    def encode(texts):
        if asked is not None:
            asked.extend(texts)
        return [each.ids for each in backend.encode_batch(list(texts), add_special_tokens=False)]

    return encode


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(word_memory, "_FEWEST_IN_A_CALL", 1)
    monkeypatch.setattr(word_memory, "_FEWEST_IN_ALL", 1)
    monkeypatch.setattr(word_memory, "_MOST_BYTES", 60)


@pytest.mark.parametrize("kind", DIVIDING)
def test_the_ids_are_the_tokenizers_own(kind, eager):
    backend = trained(*DIVIDING[kind])
    assert keeps_words_apart(backend)
    memory = WordMemory(backend, plain(backend))

    @settings(max_examples=150)
    @given(texts)
    def check(batch):
        assert memory(batch) == plain(backend)(batch)

    check()


def test_a_word_is_tokenized_once_until_newer_ones_push_it_out(eager):
    backend, asked = trained(*DIVIDING["gpt2"]), []
    memory = WordMemory(backend, plain(backend, asked))
    memory(["a b b", "a  b"])
    memory(["a b 1"])
    assert sorted(asked) == ["  b", " 1", " b", "a"]
    memory(["a " + " ".join(map(str, range(100, 200)))])
    asked.clear()
    memory(["a b"])
    assert asked == [" b"]


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["a b"]),
        lambda backend: backend.add_tokens([AddedToken("<x>", rstrip=True)]),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "pre_tokenizer", None),
        lambda backend: setattr(backend, "pre_tokenizer", split(r"\S+ ?")),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.PreTokenizer.custom(object())),
        lambda backend: setattr(backend.model, "dropout", 0.1),
    ],
)
def test_a_tokenizer_that_may_reach_across_a_space_gets_whole_texts(change, eager):
    backend, asked = trained(*DIVIDING["gpt2"]), []
    change(backend)
    WordMemory(backend, lambda texts: asked.extend(texts))(["a b"])
    assert asked == ["a b"]


@pytest.mark.parametrize("kind", ["llama", "bert", "t5", "sentencepiece"])
def test_a_codec_gives_the_same_ids_with_the_memory(kind, request):
    codec, batch = Codec(new_tokenizer(kind)), ["what is  the\n city ", "", " 漢字 12 is"] * 300
    before = codec.ids(batch), codec.continuation_ids(batch)
    request.getfixturevalue("eager")
    assert (codec.ids(batch), codec.continuation_ids(batch)) == before
