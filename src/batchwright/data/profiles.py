"""What each column holds, judged from the first rows, and the listing that shows it to a user."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from batchwright.data import conversations, names
from batchwright.data.rows import Table
from batchwright.data.templates import Template, column_of, reach
from batchwright.data.values import flag_of, is_blank, looks_numeric, shown, unpacked
from batchwright.errors import BatchwrightError

ValueKind = Literal["text", "category", "number", "identifier", "list", "messages", "objects", "other"]
MOST_COLUMNS = 1000
_MOST_LISTED = 30


@dataclass(frozen=True)
class ColumnProfile:
    path: str
    kind: ValueKind
    values: list[Any]
    """Those that are not blank."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def holds_flags(self) -> bool:
        return all(flag_of(value) is not None for value in self.values)

    @property
    def mean_length(self) -> float:
        return sum(len(str(value)) for value in self.values) / len(self.values)


def profile_table(table: Table) -> list[ColumnProfile]:
    """Objects are opened up, so that `translation.en` is a column too. Empty columns are left out."""
    return [found for column in table.columns[:MOST_COLUMNS] for found in _profiles(table, column, depth=3)]


def _profiles(table: Table, path: str, depth: int) -> Iterator[ColumnProfile]:
    found = profile(table, path)
    objects = [value for value in found.values if isinstance(value, dict)]
    if depth and 2 * len(objects) > len(found.values) and not conversations.is_message(objects[0]):
        for key in list(dict.fromkeys(key for value in objects for key in value))[:_MOST_LISTED]:
            yield from _profiles(table, f"{path}.{key}", depth - 1)
    elif found.values:
        yield found


def profile(table: Table, path: str) -> ColumnProfile:
    values = [value for row in table.sample if not is_blank(value := reach(row.values, path))]
    shapes = Counter(_shape(value) for value in values if value != [])
    kind: ValueKind = shapes.most_common(1)[0][0] if shapes else "other"
    if kind == "text":
        kind = _scalar_kind(path, [str(value) for value in values])
    return ColumnProfile(path, kind, values)


def _shape(value: Any) -> ValueKind:
    items = unpacked(value)
    if conversations.is_conversation(items):
        return "messages"
    if isinstance(items, list) and not (items and isinstance(items[0], dict)):
        return "list"
    if isinstance(value, list):
        return "objects"
    return "other" if isinstance(value, dict | bytes) else "text"


def _scalar_kind(path: str, texts: list[str]) -> ValueKind:
    distinct = set(texts)
    if names.is_identifier(path.rpartition(".")[2]):
        return "identifier"
    numeric = {text for text in distinct if looks_numeric(text)}
    if sum(text in numeric for text in texts) >= 0.8 * len(texts):
        counts_rows = all(text.isdecimal() and len(text) < 20 for text in texts) and len(texts) == len(distinct) > 3
        return "identifier" if counts_rows and _evenly_spaced(list(map(int, texts))) else "number"
    if len(distinct) <= 0.7 * len(texts) and all(len(text) <= 80 for text in distinct):
        words = sum(len(text.split()) for text in distinct) / len(distinct)
        if words <= 3 and sum(text.endswith(tuple(".?!。？！")) for text in distinct) <= len(distinct) / 2:
            return "category"
    codes = [text for text in distinct if re.fullmatch(r"[\w:/.#@?=&%+-]{5,}", text, re.ASCII)]
    if len(codes) == len(distinct) and sum(bool(re.search(r"\d|://", code)) for code in codes) >= len(codes) / 2:
        return "identifier"
    return "text"


def _evenly_spaced(numbers: list[int]) -> bool:
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def listing(table: Table) -> str:
    """The columns, each with sample values."""
    found = profile_table(table)
    width = min(max((len(column.path) for column in found), default=0), 30)
    lines = [
        f"  {column.path:{width}}  {', '.join(list(dict.fromkeys(shown(v, 40) for v in column.values[:50]))[:2])}"
        for column in found[:_MOST_LISTED]
    ]
    more = [f"  and {len(found) - _MOST_LISTED} more"] if len(found) > _MOST_LISTED else []
    return "\n".join([f"The columns{' (the file has no header)' if table.headerless else ''}:", *lines, *more])


def deeper_records(table: Table) -> list[str]:
    """The paths that --records could take to the lists of objects inside the rows."""

    def below(value: Any, path: str) -> Iterator[str]:
        if (
            isinstance(value, list)
            and value
            and isinstance(value[0], dict)
            and not conversations.is_conversation(value)
        ):
            yield path
            value = value[0]
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from below(inner, f"{path}.{key}".lstrip("."))

    return list(dict.fromkeys(path for row in table.sample[:5] for path in below(row.values, table.records)))


def records_hint(table: Table) -> str:
    paths = deeper_records(table)[:6]
    return f"\nIf the rows lie deeper, pass one of: {', '.join(f'--records {path}' for path in paths)}" if paths else ""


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
        if template.field is None:
            cure += " For a brace that is only text, write {{ or }}."
        raise BatchwrightError(f"{table.name} has no {what} {path!r}.\n{listing(table)}", cure + records_hint(table))


def _appears_later(table: Table, path: str) -> bool:
    if table.header and column_of(path, table.header) is None:
        return False
    return any(reach(getattr(row, "values", {}), path) is not None for row in table)
