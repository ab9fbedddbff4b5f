"""What is particular to rows of a query and its texts, and of a question and its passage."""

import re

from batchwright.data import names
from batchwright.data.answer_spans import STARTS, read_spans
from batchwright.data.by_values import Detection
from batchwright.data.profiles import named
from batchwright.data.templates import Template
from batchwright.data.values import BadValue

_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_(passage|document|text)s?)?_?\d*|rejected")


def negatives(rows: Detection) -> dict[str, str]:
    """Columns named `negative`, `neg`, `hard_negatives`, `negative_1` and so on hold texts that do not belong."""
    found = [c.path for c in rows.free("text", "passages", "list") if _NEGATIVE.fullmatch(names.plain(c.name))]
    return {f"negative {number}" if found[1:] else "negative": path for number, path in enumerate(found, 1)}


def first_text(rows: Detection) -> Template | None:
    """the first column of text, if there are at most two"""
    texts = [c for c in rows.candidates("text") if not _NEGATIVE.fullmatch(names.plain(c.name))]
    return Template.of(texts[0].path) if 0 < len(texts) <= 2 else None


def start(rows: Detection) -> dict[str, str]:
    """A column named `answer_start` gives the answer's first character."""
    return {"start": column.path} if (column := named(rows.free(), *STARTS)) else {}


def quotes(rows: Detection) -> bool:
    """Unasked, the model must be one that cannot write, and most answers must stand in their passage."""
    if rows.asked or rows.can_write or "target" not in rows.taken:
        return rows.asked is not None
    answers, passages = rows.column("target"), rows.column("second")
    if answers.kind in ("object", "objects", "spans"):
        return True
    quoted = sum(_is_quoted(*cells) for cells in zip(answers.cells, passages.cells, strict=True))
    is_a_class = answers.holds_flags or 4 * len(set(map(str, answers.values))) < len(answers.values)
    return 2 * quoted > len(answers.values) and not is_a_class


def _is_quoted(answer: object, passage: object) -> bool:
    try:
        return bool(read_spans(answer, None, str(passage)))
    except BadValue:
        return False
