"""What each column holds, judged from the first rows, and the listing that shows it to a user."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from batchwright.data import conversations, names, words
from batchwright.data.rows import Row, Table
from batchwright.data.templates import Template, column_of, reach
from batchwright.data.values import flag_of, is_blank, looks_numeric, shown, unpacked
from batchwright.errors import BatchwrightError
from batchwright.shell import option

MESSAGES, NESTED = ("messages", "unanswered messages"), ("list", "passages", "objects", "object")
MOST_COLUMNS = 1000
_MOST_LISTED = 30
_CONSTANTS = "\0"  # no column's path
_MEDIA = re.compile(r"(?i)data:(image|audio)/.*|[^\n]{1,300}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4)")


@dataclass(frozen=True)
class ColumnProfile:
    path: str
    kind: str
    """text, category, number, identifier, code, images, list, passages, spans, objects, object, messages,
    unanswered messages, empty or other."""
    values: list[Any]
    """Those that are not blank."""
    is_constant: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def holds_flags(self) -> bool:
        return all(flag_of(value) is not None for value in self.values)

    @cached_property
    def mean_length(self) -> float:
        return sum(len(str(value)) for value in self.values) / max(len(self.values), 1)

    @cached_property
    def items(self) -> list[str]:
        """Of its lists, or the words of its texts."""
        return [
            str(item)
            for value in map(unpacked, self.values)
            for item in (value if isinstance(value, list) else str(value).split())
        ]

    @property
    def words_each(self) -> float:
        return len(self.items) / max(len(self.values), 1)

    @property
    def is_nested(self) -> bool:
        """Whether its lists or objects are stored as such, and not spelled in text."""
        return 2 * sum(isinstance(value, list | dict) for value in self.values) > len(self.values)

    @property
    def is_one_item(self) -> bool:
        """Or one for each sentence below the first, which may hold a heading: a remark, a source, an annotator."""
        if max(Counter(self.items).values(), default=0) >= 0.99 * len(self.items):
            return True
        later = [value for value in self.values[1:] if isinstance(value, list) and len(value) > 1]
        is_even = all(value.count(value[0]) == len(value) for value in later)
        return bool(later) and is_even and not all(map(words.SPAN_TAG.fullmatch, self.items))

    @property
    def could_be_ids(self) -> bool:
        texts = set(map(str, self.values))
        return len(texts) == len(self.values) and all(text.isdecimal() and len(text) > 3 for text in texts)

    @property
    def holds_words(self) -> bool:
        return 2 * sum(bool(item.isdecimal() or words.SPAN_TAG.fullmatch(item)) for item in self.items) < len(
            self.items
        )

    @cached_property
    def holds_joined_tags(self) -> bool:
        tags = set(self.items) if self.kind in ("text", "category") else set()
        by_name = re.search("tag|pos", names.plain(self.name)) and not any(map(str.islower, tags))
        return len(tags) > 1 and self.words_each > 1.5 and bool(by_name or all(map(words.SPAN_TAG.fullmatch, tags)))

    def overlaps(self, path: str) -> bool:
        ours, theirs = f"{names.plain(self.path)}.", f"{names.plain(path)}."
        return ours.startswith(theirs) or theirs.startswith(ours)


def named(columns: list[ColumnProfile], *wanted: str) -> ColumnProfile | None:
    """The column with the earliest of the wanted names. A field inside an object counts only if no column does."""
    by_name = {column.path: column for column in columns}
    by_name = by_name if names.find(by_name, *wanted) else {column.name: column for column in reversed(columns)}
    found = names.find(by_name, *wanted)
    return None if found is None else by_name[found]


def profile_table(table: Table) -> list[ColumnProfile]:
    """An object is followed by its fields, so that `translation.en` is a column too."""
    found = [each for column in table.columns[:MOST_COLUMNS] for each in _profiles(table, column, depth=3)]
    if _CONSTANTS not in table.profiles:
        table.profiles[_CONSTANTS] = _constants(table, found)
    return [
        replace(column, is_constant=True) if column.path in table.profiles[_CONSTANTS] else column for column in found
    ]


def _constants(table: Table, columns: list[ColumnProfile]) -> set[str]:
    """Over the whole table: in a sorted file, the first rows all have one label."""
    marks = [column for column in columns if column.kind in ("category", "number") and len(column.values) > 1]
    same = {column.path: column.values[0] for column in marks if len(set(map(str, column.values))) == 1}
    for row in table if same else ():
        if isinstance(row, Row):
            same = {path: one for path, one in same.items() if (own := reach(row.values, path)) == one or is_blank(own)}
        if not same:
            break
    return set(same)


def _profiles(table: Table, path: str, depth: int) -> Iterator[ColumnProfile]:
    yield (found := profile(table, path))
    if depth and found.kind == "object":
        keys = dict.fromkeys(key for value in found.values if isinstance(value, dict) for key in value)
        for key in list(keys)[:_MOST_LISTED]:
            yield from _profiles(table, f"{path}.{key}", depth - 1)


def profile(table: Table, path: str) -> ColumnProfile:
    if path not in table.profiles:
        values = [value for row in table.sample if not is_blank(value := reach(row.values, path))]
        shapes = Counter(_shape(value) for value in values if value not in ([], "[]"))
        kind = shapes.most_common(1)[0][0] if shapes else "empty"
        if kind == "text":
            kind = _scalar_kind(path, [str(value) for value in values])
        elif (kind == "unanswered messages" and "messages" in shapes) or (
            names.find([path], *names.MESSAGES) and values and conversations.are_exchanges(values[0])
        ):
            kind = "messages"
        table.profiles[path] = ColumnProfile(path, kind, values)
    return cast(ColumnProfile, table.profiles[path])


def _shape(value: Any) -> str:
    if not isinstance(items := unpacked(value), list | dict | bytes):
        return "images" if isinstance(items, str) and _MEDIA.fullmatch(items) else "text"
    if conversations.is_conversation(items):
        return "messages" if conversations.role_at(items, -1) == "assistant" else "unanswered messages"
    if words.are_spans(items):
        return "spans"
    if isinstance(items, list) and len(items) > 2 and items == [str(n) for n in range(1, len(items) + 1)]:
        return "identifier"  # CoNLL numbers its words
    first = items[0] if isinstance(items, list) and items else items
    if isinstance(first, str) and _MEDIA.fullmatch(first):
        return "images"
    if isinstance(items, list) and not isinstance(first, dict):
        return "passages" if sum(len(str(item).split()) for item in items) > 2.5 * len(items) else "list"
    if isinstance(value, list):
        return "objects"
    if isinstance(value, dict):
        return "images" if "bytes" in value else "other" if conversations.is_message(value) else "object"
    return "other" if isinstance(value, bytes) else "text"  # an object that is spelled in a text


def _scalar_kind(path: str, texts: list[str]) -> str:
    distinct = set(texts)
    if names.is_identifier(name := path.rpartition(".")[2]) and not names.speaks_of_labels(name):
        return "identifier"
    numeric = {text for text in distinct if looks_numeric(text)}
    if sum(text in numeric for text in texts) >= 0.8 * len(texts):
        counts_rows = all(text.isdecimal() and len(text) < 20 for text in texts) and len(texts) == len(distinct) > 3
        return "identifier" if counts_rows and _count_up(list(map(int, texts))) else "number"
    if len(distinct) <= 0.7 * len(texts) and all(len(text) <= 80 for text in distinct):
        words = sum(len(text.split()) for text in distinct) / len(distinct)
        if words <= 3 and sum(text.endswith(tuple(".?!。？！")) for text in distinct) <= len(distinct) / 2:
            return "category"
    codes = [text for text in distinct if re.fullmatch(r"[\w:/.#@?=&%+-]{5,}", text, re.ASCII)]
    if len(codes) == len(distinct) and sum(bool(re.search(r"\d|://", code)) for code in codes) >= len(codes) / 2:
        return "code"
    return "text"


def _count_up(numbers: list[int]) -> bool:
    """A long index may have lost a few rows."""
    return numbers == sorted(numbers) and numbers[-1] - numbers[0] < len(numbers) + len(numbers) // 10


def listing(table: Table) -> str:
    """The columns, each with sample values."""
    found = [column for column in profile_table(table) if column.kind != "object"]
    width = min(max((len(column.path) for column in found), default=0), 30)
    samples = [list(dict.fromkeys(shown(value, 40) for value in column.values[:50])) for column in found[:_MOST_LISTED]]
    lines = [f"  {c.path:{width}}  {', '.join(some[:2]) or '(empty)'}" for c, some in zip(found, samples, strict=False)]
    more = [f"  and {len(found) - _MOST_LISTED} more"] if len(found) > _MOST_LISTED else []
    return "\n".join([f"The columns{' (the file has no header)' if table.headerless else ''}:", *lines, *more])


def deeper_records(table: Table) -> list[str]:
    """The paths that --records could take to the lists of objects inside the rows."""

    def below(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, list) and value and _shape(value) == "objects":
            yield path
            value = value[0]
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from below(inner, f"{path}.{key}".lstrip("."))

    return list(dict.fromkeys(path for row in table.sample[:5] for path in below(row.values, table.records)))


def require_fields(table: Table, template: Template) -> None:
    """Refuse a field that no row has, which is a slip in the option and not a bad row."""
    for path in template.fields:
        if path in table.columns or any(reach(row.values, path) is not None for row in table.sample):
            continue
        if names.find(table.columns, path) or _appears_later(table, path):
            continue
        known = [found.path for found in profile_table(table)]
        what = "column" if column_of(path, table.columns) is None else "field"
        cure = names.suggestion(path, known) + "Name a column, or put it in braces within a template."
        cure += "".join(f" The rows may lie deeper: {option('--records', at)}." for at in deeper_records(table)[-1:])
        if template.field is None:
            cure += " For a brace that is only text, write {{ or }}."
        raise BatchwrightError(f"{table.name} has no {what} {path!r}.\n{listing(table)}", cure)


def _appears_later(table: Table, path: str) -> bool:
    if table.header and column_of(path, table.header) is None:
        return False
    return any(reach(getattr(row, "values", {}), path) is not None for row in table)
