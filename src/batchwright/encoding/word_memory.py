"""Tokenize each word once, and look it up after that.

Many tokenizers divide a text into words before they look for tokens, so a word has the same tokens wherever it stands.
Dividing is most of their work, and their own cache does not spare it. Here a text is parted only before a space that
follows something other than white space, and only for tokenizers whose every stage is known to part it there too.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Encode = Callable[[Sequence[str]], list[list[int]]]

# Llama 3's and Qwen's. In no branch does a space follow anything but white space, and none looks behind.
_DIVIDING_PATTERNS = [
    {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    }
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]
# Each call goes through all the known words, and in a small file too many words are new for remembering to pay.
_FEWEST_IN_A_CALL, _FEWEST_IN_ALL = 100_000, 1_000_000
_MOST_BYTES = 6_000_000
# By a character's last byte in UTF-8. That spares a few other characters too, which only leaves two words together.
_ENDS_A_WORD = np.ones(256, dtype=bool)
_ENDS_A_WORD[[character.encode()[-1] for character in map(chr, range(0x3001)) if character.isspace()]] = False


class WordMemory:
    """Gives the ids that `encode` gives. Words lie in Arrow arrays, which are searched faster than a large dict."""

    def __init__(self, backend: Any, encode: Encode) -> None:
        self._backend, self._encode, self._characters = backend, encode, 0
        # The most recently used come first.
        self._words, self._their_ids = pa.array([], pa.large_string()), pa.array([], pa.list_(pa.uint32()))

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        characters = sum(map(len, texts))
        self._characters += characters
        if characters < _FEWEST_IN_A_CALL or self._characters < _FEWEST_IN_ALL or not self._applies:
            return self._encode(texts)
        words, first_words = _words(pa.array(texts, pa.large_string()))
        coded = words.dictionary_encode()
        ids = self._ids(coded.dictionary).take(coded.indices)
        tokens, edges = ids.values.to_numpy(), ids.offsets.to_numpy()[first_words].tolist()
        return [tokens[start:end].tolist() for start, end in pairwise(edges)]

    def _ids(self, words: pa.Array) -> pa.Array:
        """Of words that all differ."""
        places = pc.index_in(self._words, words)
        used, found = places.is_valid(), places.drop_null().to_numpy()
        new = np.setdiff1d(np.arange(len(words)), found, assume_unique=True)
        encoded = pa.array(self._encode(words.take(new).to_pylist()), self._their_ids.type)
        ids = pa.concat_arrays([self._their_ids.filter(used), encoded]).take(np.argsort(np.append(found, new)))
        unused = pc.invert(used)
        known = pa.concat_arrays([words, self._words.filter(unused)])
        kept = np.searchsorted(_offsets(known)[1:], _MOST_BYTES)
        self._words, self._their_ids = known[:kept], pa.concat_arrays([ids, self._their_ids.filter(unused)])[:kept]
        return ids

    @cached_property
    def _applies(self) -> bool:
        return keeps_words_apart(self._backend)


def _words(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Each word has the space before it. Also the index of each text's first word, and then the number of words."""
    offsets, buffer = _offsets(texts), texts.buffers()[2]
    content = np.frombuffer(buffer, np.uint8, offsets[-1])
    spaces = np.flatnonzero(content[1:] == ord(" "))
    is_edge = np.zeros(len(content) + 1, dtype=bool)
    is_edge[spaces[_ENDS_A_WORD[content[spaces]]] + 1] = is_edge[offsets] = True
    edges = np.flatnonzero(is_edge).astype(np.int64, copy=False)
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), buffer), edges.searchsorted(offsets)


def _offsets(texts: pa.Array) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)


def keeps_words_apart(backend: Any) -> bool:
    normalizers, stages = _stages(backend.normalizer), _stages(backend.pre_tokenizer)
    stages = [stage for stage in stages if stage["type"] != "Digits"]
    if not stages or not _divides(stages[0]) or any(stage["type"] != "ByteLevel" for stage in stages[1:]):
        return False
    harmless = ("NFC", "BertNormalizer") if stages[0]["type"] == "BertPreTokenizer" else ("NFC",)
    if any(stage["type"] not in harmless for stage in normalizers) or getattr(backend.model, "dropout", None):
        return False
    # Added tokens are found before a text is divided, so one may reach across a space.
    normalize = backend.normalizer.normalize_str if normalizers else str
    return not any(
        token.rstrip or " " in token.content + normalize(token.content)
        for token in backend.get_added_tokens_decoder().values()
    )


def _divides(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Split":
        return stage["pattern"] in _DIVIDING_PATTERNS and stage["behavior"] == "Isolated" and not stage["invert"]
    return bool(stage["type"] == "BertPreTokenizer" or (stage["type"] == "ByteLevel" and stage["use_regex"]))


def _stages(step: Any) -> list[dict[str, Any]]:
    if step is None:
        return []
    try:
        described = json.loads(step.__getstate__())
    except Exception:  # what tokenizers raises for a stage that is written in Python
        return [{"type": "custom"}]
    return list(described.get("normalizers", described.get("pretokenizers", [described])))
