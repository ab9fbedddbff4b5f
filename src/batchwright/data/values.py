"""One value as the text, number or list that a task needs. Text is never retyped."""

import ast
import datetime
import json
import math
import re
import warnings
from decimal import Decimal
from typing import Any

Cell = object
"""What a file holds in one field: text, a number, a flag, a date, a list, an object or nothing."""


class BadValue(Exception):
    """A value that cannot be used. Whoever knows the row's place turns it into a `BadRow`."""

    def __init__(self, problem: str, cure: str, column: str | None = None) -> None:
        super().__init__(problem, cure, column)
        self.problem = problem
        self.cure = cure
        self.column = column


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that 1.50 used as text stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling

    __repr__ = __str__


def shown(value: Cell, width: int = 60) -> str:
    """A short, one-line form for messages, with control characters escaped."""
    text = repr(value[: width + 1] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= width else text[: width - 1] + "…"


def kind_of(value: Cell) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bytes: "binary data", type(None): "null"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else f"a {type(value).__name__}")


def is_missing(value: Cell) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Cell) -> bool:
    return not value or value.isspace() if isinstance(value, str) else is_missing(value)


def as_text(value: Cell) -> str:
    if isinstance(value, str):
        if not value.isascii():
            _refuse_surrogates(value)
        return value
    if is_missing(value):
        raise BadValue("the value is missing", "Fill it in.")
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    cure = "Make it a string."
    if value and isinstance(value, dict | list):
        inner = next(iter(value)) if isinstance(value, dict) else 0
        cure = f"Make it a string, take all of it with {{COLUMN:json}}, or reach into it with {{COLUMN.{inner}}}."
    raise BadValue(f"expected text, found {kind_of(value)}: {shown(value)}", cure)


def as_json(value: Cell) -> str:
    """Also the check that every string inside is sound text."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False, default=str))
    except TypeError:  # a cell written in Python may have any key
        raise BadValue(f"{shown(value)} cannot be written as JSON", "Give its objects names as keys.") from None


def as_lines(value: Cell) -> str:
    """A list an item a line, and an object as JSON."""
    if isinstance(value, list):
        return "\n".join(as_json(item) if isinstance(item, dict | list) else as_text(item) for item in value)
    return as_json(value) if isinstance(value, dict) else as_text(value)


def _refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= text[error.start] <= "\udcff":
            problem = f"the byte {ord(text[error.start]) - 0xDC00:#x} is not valid in the file's encoding"
            raise BadValue(problem, "Save the file as UTF-8, or name its encoding with --encoding.") from None
        problem = f"the text holds half of a character ({text[error.start]!a}), often an emoji cut in two"
        raise BadValue(problem, "Remove it.") from None


def as_label(value: Cell) -> str:
    if is_blank(value):
        raise BadValue("the label is missing", "Fill it in.")
    if isinstance(value, list):
        raise BadValue(f"expected one label, found a list: {shown(value)}", "For several, pass --task multilabel.")
    if isinstance(value, float) and value.is_integer():  # pandas turns a column of ids with a gap into floats
        return str(int(value))
    return as_text(value)


def flag_of(value: Cell) -> bool | None:
    """None for anything but a spelling of 0, 1, false or true."""
    spelled = re.fullmatch(r"(1(?:\.0*)?|true)|0(?:\.0*)?|false", str(value).strip().lower())
    return None if spelled is None else spelled[1] is not None


def unpacked(value: Cell) -> Any:
    """The list or object that a cell spells in JSON or Python, as tables store them; else the value itself."""
    if not isinstance(value, str) or value.lstrip()[:1] + value.rstrip()[-1:] not in ("[]", "{}"):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # text that is no Python makes the parser complain
            parsed = ast.literal_eval(_with_commas(value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S""", re.DOTALL)


def _with_commas(text: str) -> str:
    """NumPy prints no commas between items, and wraps inner lists in array(…). `Dataset.to_csv` stores them so."""
    pieces = []
    after_a_value = False
    for token in _TOKEN.findall(text):
        if token[0] == "," and len(token) > 1:
            continue
        pieces += [","] if after_a_value and token not in ",:]})" else []
        pieces.append("(" if token == "array(" else token)
        after_a_value = token not in (*",:[{(", "array(")
    return "".join(pieces)


_SPACING = re.compile(r"(?<=\d)[ \u00a0\u202f'’](?=\d{3}(?!\d))")
_START_OF_A_NUMBER = re.compile(r"[-+]?[.,]?\d")
_NUMBER_OR_IDS = re.compile(r"\s*\d+(\.\d+|([,;|] ?\d+)*)\s*")
_WITH_POINT = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})?(\.\d*)?([eE][-+]?\d+)?")
_WITH_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)?(,\d+)?([eE][-+]?\d+)?")


def readings(text: str) -> dict[str, float]:
    """The number that the text spells, by decimal mark. "1,234" has two readings, "1,5" one, "n/a" none."""
    text = text.strip().replace("−", "-")
    if not _START_OF_A_NUMBER.match(text):
        return {}
    text = _SPACING.sub("", text)
    found = {}
    for mark, grouping, pattern in ((".", ",", _WITH_POINT), (",", ".", _WITH_COMMA)):
        if pattern.fullmatch(text):
            found[mark] = float(text.replace(grouping, "").replace(mark, "."))
    return found


def looks_numeric(text: str) -> bool:
    """A number, or a list of label ids."""
    return len(text) < 80 and bool(_NUMBER_OR_IDS.fullmatch(text) or readings(text))


def as_number(value: Cell, decimal_mark: str | None) -> float:
    """`decimal_mark` is the column's own, where its other values show it."""
    if is_blank(value):
        raise BadValue("the number is missing", "Fill it in.")
    number = math.nan
    if isinstance(value, str):
        found = readings(value)
        if decimal_mark is None and "," in value and len(found) == 2:
            problem = f"{value!r} could be {found[',']:g} or {found['.']:g}"
            raise BadValue(problem, "Write the column with a decimal point and no thousands separator.")
        number = found.get(decimal_mark or ".", next(iter(found.values()), math.nan))
    elif isinstance(value, int | float | Decimal):
        number = float(Decimal(value))  # an int too large for a float becomes infinite
    if not math.isfinite(number):
        raise BadValue(f"expected a number, found {shown(value)}", "Write a plain, finite number, with no unit.")
    return number
