"""The tokenizer's added tokens that a chat template writes, such as `<|im_end|>`.

A tokenizer splits its text at added tokens before it does anything else. So the text from one such delimiter to the
next, a *unit*, has the same tokens wherever it stands, and a conversation needs each unit tokenized only once, however
many prompts hold it. A delimiter that reaches into the text before it is found by experiment, and starts no unit.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NEVER = "(?!)"


class Delimiters:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, written: str) -> None:
        """`written`: the template's source and some of its output."""
        added = {
            token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
        }
        ends = (tokenizer.bos_token, tokenizer.eos_token)
        self.ids: dict[str, int] = {text: number for text, number in added.items() if text in written or text in ends}
        self.anchors = {text for text in self.ids if _starts_a_unit(text, added, tokenizer)}
        self.pattern = any_of(self.ids)
        self._anchor = any_of(self.anchors)

    def units(self, text: str) -> list[str]:
        starts = [match.start() for match in self._anchor.finditer(text, 1)]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or _NEVER)


def _starts_a_unit(delimiter: str, added: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> bool:
    beginnings = tuple(delimiter[:end] for end in range(1, len(delimiter)))
    if any(delimiter in other[1:] or other.endswith(beginnings) for other in added):
        return False

    def tokens(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    rest = f"{delimiter} b"
    own = tokens(rest)
    return own[:1] == tokens(delimiter) and all(
        tokens(before + rest) == tokens(before) + own for before in ("a", "a ", "a\n", ">", delimiter)
    )
