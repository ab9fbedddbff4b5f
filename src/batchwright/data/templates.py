"""--input and --target: a column's name, or words with `{column}` fields among them.

A template is parsed once. Values are only ever inserted, so braces in a value mean nothing.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchwright.data import names
from batchwright.data.records import Piece, Text
from batchwright.data.values import BadValue, as_text, is_missing, unpacked

_PARTS = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}\"\n]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def reach(values: dict[str, Any], path: str) -> Any:
    """The value at a column or a dotted path such as `answers.0.text`; None where there is none."""
    if path in values:
        return values[path]
    column = column_of(path, values)
    if column is None:
        return None
    value = values[column]
    for step in path.split(".")[column.count(".") + 1 :]:
        value = unpacked(value)
        if isinstance(value, dict):
            value = value[step] if step in value else value.get(names.find(map(str, value), step))
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def column_of(path: str, columns: Iterable[str]) -> str | None:
    """The column that a path starts in. A column's own name may hold dots, so the longest wins."""
    while path:
        if (column := path if path in columns else names.find(columns, path)) is not None:
            return column
        path = path.rpartition(".")[0]
    return None


@dataclass(frozen=True)
class Template:
    parts: tuple[Piece | str, ...]
    """The template's own words as pieces, and its fields as paths."""

    @classmethod
    def of(cls, path: str) -> "Template":
        return cls((path,))

    @classmethod
    def parse(cls, source: str, columns: Iterable[str]) -> "Template":
        if names.find(columns, source) is not None or not any(match[1] for match in _PARTS.finditer(source)):
            return cls.of(source)
        parts: list[Piece | str] = []
        words, position = "", 0
        for match in _PARTS.finditer(source):
            words += source[position : match.start()] + _ESCAPES.get(match[0], "")
            position = match.end()
            if match[1]:
                parts += [Piece(words, None), re.sub(r"\[(-?\d+)\]", r".\1", match[1].strip())]
                words = ""
        parts.append(Piece(words + source[position:], None))
        return cls(tuple(part for part in parts if isinstance(part, str) or part.text))

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if isinstance(part, str))

    @property
    def field(self) -> str | None:
        """The path, where the template is nothing but one field."""
        return self.fields[0] if len(self.parts) == 1 else None

    def fill(self, values: dict[str, Any], what: str) -> Text:
        """The text for one row. A field may be empty as long as another is not."""
        pieces, filled = [], False
        for part in self.parts:
            if isinstance(part, Piece):
                pieces.append(part)
                continue
            value = reach(values, part)
            if type(value) is not str or not value.isascii():
                value = self._text(value, values, part, what)
            filled = filled or (value != "" and not value.isspace())
            pieces.append(Piece(value, part))
        if not filled:
            raise BadValue(f"the {what} is empty", "Fill it in.", self.fields[0])
        return tuple(pieces)

    def _text(self, value: Any, values: dict[str, Any], path: str, what: str) -> str:
        if is_missing(value):
            if len(self.fields) > 1 and names.find(values, path) is not None:
                return ""  # null is how Parquet and pandas spell an empty cell
            raise BadValue(f"the {what} is missing", f"Fill it in. The row has: {', '.join(values)}.", path)
        try:
            return as_text(value)
        except BadValue as bad:
            raise BadValue(bad.problem, bad.cure.replace("COLUMN", path), path) from None

    def __str__(self) -> str:
        """As it would be typed."""
        if self.field is not None:
            return self.field
        escapes = str.maketrans({text: escape for escape, text in _ESCAPES.items()})
        return "".join(f"{{{part}}}" if isinstance(part, str) else part.text.translate(escapes) for part in self.parts)

    def to_json(self) -> list[dict[str, str]]:
        return [{"field": part} if isinstance(part, str) else {"words": part.text} for part in self.parts]

    @classmethod
    def from_json(cls, parts: list[dict[str, str]]) -> "Template":
        return cls(tuple(part["field"] if "field" in part else Piece(part["words"], None) for part in parts))
