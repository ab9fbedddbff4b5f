"""Raw text to words with their offsets, divided as a tagger's training rows were; and character spans to tags."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from batchwright.data import names
from batchwright.data.values import BadValue, as_label, is_missing, shown, unpacked

Offsets = tuple[int, int]
SPAN_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Chinese characters
_ENDING = re.compile(r"n?['’][a-z]{1,2}")
_MOST_KEPT = 200
_STARTS, _ENDS = ("start", "start_offset", "begin", "start_char"), ("end", "end_offset", "end_char")
_SPAN_LABELS = ("label", "labels", "type", "entity", "tag", "entity_group")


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
                start, end = letters[0], letters[-1] + 1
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
        start, end = letters[0], letters[-1] + 1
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


def _span(item: Any) -> tuple[Any, Any, Any, Any] | None:
    """Start, end, label and, where the file repeats it, the text."""
    if isinstance(item, dict):
        start, end, label, text = (
            item.get(names.find(map(str, item), *keys)) for keys in (_STARTS, _ENDS, _SPAN_LABELS, ("text", "value"))
        )
        item = [start, end, label[0] if isinstance(label, list) and len(label) == 1 else label, text]
    if not isinstance(item, list | tuple) or len(item) not in (3, 4) or type(item[0]) is not int:
        return None
    sound = type(item[1]) is int and isinstance(item[2], str | int)
    return (item[0], item[1], item[2], item[3] if len(item) == 4 else None) if sound else None


def are_spans(items: Any) -> bool:
    span = _span(items[0]) if isinstance(items, list) and items else None
    return span is not None and (isinstance(items[0], dict) or isinstance(span[2], str))


def read_spans(value: Any, text: str) -> list[tuple[int, int, str]]:
    """In order. A row with no entities may leave them out."""
    items = [] if is_missing(value) or value == "" else unpacked(value)
    spans = []
    for item in items if isinstance(items, list) else [items]:
        if (span := _span(item)) is None:
            raise BadValue(f"expected a span, found {shown(item)}", 'Write it as [start, end, "LABEL"].')
        start, end, label, quoted = span
        cure = "Count offsets in characters from 0, with the end excluded."
        if not 0 <= start < end <= len(text) or text[start:end].isspace():
            raise BadValue(f"the span {start} to {end} holds no words of a text of {len(text)} characters", cure)
        if (
            isinstance(item, dict)
            and isinstance(quoted, str)
            and "text" in item
            and quoted.split() != text[start:end].split()
        ):
            raise BadValue(f"the span {start} to {end} holds {shown(text[start:end])}, not {shown(quoted)}", cure)
        spans.append((start, end, as_label(label)))
    spans = sorted(set(spans))
    for first, second in pairwise(spans):
        if second[0] < first[1]:
            both = " and ".join(shown(text[start:end]) for start, end, _ in (first, second))
            raise BadValue(f"the spans {both} overlap, and a word has one tag", "Keep one of them.")
    return spans


def tagged(words: Sequence[Offsets], spans: Sequence[tuple[int, int, str]]) -> Iterator[tuple[Offsets, str]]:
    """A word is divided where a span starts or ends inside it."""
    edges = {edge for start, end, _ in spans for edge in (start, end)}
    waiting, begun = list(reversed(spans)), False
    for first, last in words:
        for start, end in pairwise([first, *(at for at in range(first + 1, last) if at in edges), last]):
            while waiting and waiting[-1][1] <= start:
                waiting.pop()
                begun = False
            inside = bool(waiting) and waiting[-1][0] <= start
            yield (start, end), f"{'I' if begun else 'B'}-{waiting[-1][2]}" if inside else "O"
            begun = inside
