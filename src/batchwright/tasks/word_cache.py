"""Encode each distinct word once.

Most causal models' tokenizers never let a token reach across the space that follows a word. Text can then be split at
those spaces and its words looked up, which costs a fraction of encoding them and gives the very same ids. That holds
only for the rules that `splits_at_spaces` knows; any other tokenizer encodes whole texts.
"""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

_SPACE_AFTER_A_WORD = re.compile(r" (?<=[^\s▁] )")
_MOST_WORDS, _LONGEST_WORD = 500_000, 64

# Qwen's and Llama 3's. Like GPT-2's, they look at nothing before a match and end one where a space follows a word.
_KNOWN_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]

Encode = Callable[[Sequence[str]], list[list[int]]]


class WordCache:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        # Each word's ids, with a space before it, packed. A new word is entered empty and filled with its batch.
        self._packed: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._filled = 0

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        firsts, rows = [], []
        for words in map(_SPACE_AFTER_A_WORD.split, texts):
            firsts.append(words.pop(0))
            rows.append(list(map(self._packed.__getitem__, words)))
        self._fill()
        rests = (memoryview(b"".join(row)).cast("I").tolist() for row in rows)
        return [first + rest for first, rest in zip(self._encode(firsts), rests, strict=True)]

    def _fill(self) -> None:
        new = list(islice(reversed(self._packed), len(self._packed) - self._filled))
        for word, ids in zip(new, self._encode([" " + word for word in new]), strict=True):
            self._packed[word].extend(array("I", ids).tobytes())
            if len(word) > _LONGEST_WORD:
                del self._packed[word]
        if len(self._packed) > _MOST_WORDS:
            self._packed.clear()
        self._filled = len(self._packed)


def splits_at_spaces(backend: Any) -> bool:
    model = backend.model
    if type(model).__name__ != "BPE" or model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return False
    if any(" " in t.content or t.rstrip or t.single_word for t in backend.get_added_tokens_decoder().values()):
        return False
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    if [(step["type"], step.get("replacement")) for step in steps] == [("Metaspace", "▁")]:
        # Nothing splits the text here, but no merge can cross a space unless some token does.
        vocabulary = backend.get_vocab()
        return "▁" in vocabulary and not model.ignore_merges and not any("▁" in t.lstrip("▁") for t in vocabulary)
    return all(map(_is_known, steps)) and any(step["type"] == "Split" or step.get("use_regex") for step in steps)


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    description = {key: []} if stage is None else json.loads(stage.__getstate__())
    return list(description.get(key, [description]))


def _is_known(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"].get("Regex") in _KNOWN_PATTERNS and step["behavior"] == "Isolated"
    return bool(step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"]))
