"""Divides raw text into words with their offsets, as a tagger's training rows were divided.

A tagger's export holds a copy of this file, so it imports only the standard library.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

Offsets = tuple[int, int]
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Chinese characters
_ENDING = re.compile(r"n?['’][a-z]{1,2}")
_MOST_KEPT = 200


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


@dataclass(frozen=True)
class WordRule:
    """Punctuation is a word of its own, but for what the fields name."""

    leading: str = ""
    inner: str = ""
    trailing: str = ""
    runs: bool = False
    """A repeated mark, as in "...", is one word."""
    whole: tuple[str, ...] = ()
    """Abbreviations, which keep their full stop."""
    endings: tuple[str, ...] = ()
    """Such as 's and n't, which are words of their own."""
    by_character: bool = True
    """In scripts that have no spaces, each character is a word."""

    @classmethod
    def of(cls, words: Iterable[str]) -> "WordRule":
        """A mark stays on a word where the training words had it there more often than alone."""
        counts = Counter(filter(None, words))
        alone, leading, inner, trailing = (Counter[str]() for _ in range(4))
        for word, count in counts.items():
            letters = [index for index, character in enumerate(word) if not _is_mark(character)]
            if not letters:
                alone[word[0]] += count
            elif not _ENDING.fullmatch(word):
                start = letters[0]
                end = letters[-1] + 1
                for place, text in ((leading, word[:start]), (inner, word[start:end]), (trailing, word[end:])):
                    place.update(dict.fromkeys(filter(_is_mark, text), count))
        endings = [word for word in counts if _ENDING.fullmatch(word)]
        attached = sum(count for word, count in counts.items() if word.endswith(tuple(endings))) if endings else 0
        dotted = [word for word, _ in counts.most_common() if word[-1] == "." and word[0].isalpha()]
        unspaced = [word for word in counts if _UNSPACED.match(word)]
        return cls(
            leading="".join(sorted(mark for mark in leading if leading[mark] > alone[mark])),
            inner="".join(sorted(mark for mark in inner if mark in ".," or 4 * inner[mark] > alone[mark])),
            trailing="".join(sorted(mark for mark in trailing if trailing[mark] > alone[mark])),
            runs=any(len(word) > 1 and len(set(word)) == 1 and _is_mark(word[0]) for word in counts),
            whole=tuple(sorted([word for word in dotted if counts[word] > counts[word[:-1]]][:_MOST_KEPT])),
            endings=tuple(sorted(endings)[:_MOST_KEPT]) if 2 * sum(map(counts.__getitem__, endings)) > attached else (),
            by_character=2 * sum(len(word) > 1 for word in unspaced) <= len(unspaced) / 2,
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"whole": list(self.whole), "endings": list(self.endings)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "WordRule":
        return replace(cls(**stored), whole=tuple(stored["whole"]), endings=tuple(stored["endings"]))

    def cuts(self, stretch: str) -> list[int]:
        """Where words start inside a stretch with no white space."""
        marks = [index for index, character in enumerate(stretch) if _is_mark(character)]
        letters = sorted(set(range(len(stretch))).difference(marks)) or [len(stretch)]
        start = letters[0]
        end = letters[-1] + 1
        cuts = set()
        for index in marks:
            kept = self.leading if index < start else self.inner if index < end else self.trailing
            between_words = start < index < end and stretch[index] == "," and not stretch[index + 1].isdigit()
            if (between_words or stretch[index] not in kept) and not (
                index == end and stretch[start : end + 1] in self.whole
            ):
                cuts |= {index, index + 1}
        if self.runs:
            cuts -= {index for index in marks if index and stretch[index - 1] == stretch[index]}
        if ending := max((each for each in self.endings if stretch.endswith(each, 0, end)), key=len, default=""):
            cuts = (cuts - set(range(end - len(ending), end))) | {end - len(ending)}
        if self.by_character:
            cuts.update(edge for found in _UNSPACED.finditer(stretch) for edge in found.span())
        return sorted(cut for cut in cuts if 0 < cut < len(stretch))


def divided(text: str, rule: WordRule | None) -> list[Offsets]:
    """With no rule, at white space alone."""
    offsets: list[Offsets] = []
    for found in re.finditer(r"\S+", text):
        plain = rule is None or (found[0].isascii() and found[0].isalnum())
        cuts = [] if plain or rule is None else [found.start() + cut for cut in rule.cuts(found[0])]
        offsets += pairwise([found.start(), *cuts, found.end()])
    return offsets
