import random

import pytest

from batchwright.encoding import codec, long_texts
from support import tiny
from support.encoding import tiny_source


class Measured:
    """A tokenizer's back end that notes the longest text it is given."""

    def __init__(self, backend):
        self._backend = backend
        self.longest = 0

    def __getattr__(self, name):
        def call(*texts, **options):
            for text in texts:
                self.longest = max([self.longest, *map(len, [text] if isinstance(text, str) else text)])
            return getattr(self._backend, name)(*texts, **options)

        return call


@pytest.mark.parametrize("kind", ["llama", "t5", "bert", "sentencepiece", "old-sentencepiece"])
def test_a_long_text_has_its_own_tokens_though_only_slices_are_tokenized(kind, monkeypatch):
    parts = [*(f" {word}" for word in tiny.WORDS), "\n\n", " 漢字", "😀", "  ", ",", " " * 300]
    texts = ["a river", "".join(random.Random(0).choices(parts, k=3000)), "the city"]
    tokenizer = tiny_source(kind).tokenizer
    whole = codec.Codec(tokenizer).spans(texts)
    monkeypatch.setattr(codec, "LONG_TEXT", 2000)
    monkeypatch.setattr(long_texts, "_SLICE", 2000)
    monkeypatch.setattr(long_texts, "_OVERLAP", 800)
    sliced = codec.Codec(tokenizer)
    sliced._backend = Measured(sliced._backend)
    assert [(ids, offsets[:]) for ids, offsets in sliced.spans(texts)] == whole
    assert sliced.ids(texts) == [ids for ids, _ in whole]
    assert sliced._backend.longest == 2000
