"""Text that a spreadsheet would run as a formula: how `predict` writes it into a table, and how it is read back."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def escaped(text: str) -> str:
    """With an apostrophe before it, if it starts like a formula or like one that has been escaped."""
    return f"'{text}" if _is_formula(text.lstrip("'")) else text


def unescaped(cell: str) -> str:
    """The text that `escaped` was given."""
    return cell.removeprefix("'") if _is_formula(cell.lstrip("'")) else cell


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
