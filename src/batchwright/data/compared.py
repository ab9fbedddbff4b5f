"""What is particular to rows of a query and its texts, and of a question and its passage."""

import re

from batchwright.data import names
from batchwright.data.answer_spans import LEFT_BLANK, STARTS, read_spans
from batchwright.data.by_values import Detection
from batchwright.data.profiles import ColumnProfile, named
from batchwright.data.targets import spellings
from batchwright.data.templates import Template
from batchwright.data.values import BadValue, readings
from batchwright.errors import BatchwrightError
from batchwright.shell import option

_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_(passage|document|text)s?)?_?\d*|rejected")
_JUDGEMENTS = ("label", "labels", "relevant", "is_relevant", "is_duplicate", "is_match", "match", "similar")
_GRADES = ("score", "similarity", "similarity_score", "relatedness", "relevance")
_MOST_JUDGEMENTS = 3


def negatives(rows: Detection) -> dict[str, str]:
    """Columns named `negative`, `neg`, `hard_negatives`, `negative_1` and so on hold texts that do not belong."""
    if rows.need_target:
        refuse_judged_pairs(rows)
    found = [c.path for c in rows.free("text", "passages", "list") if _NEGATIVE.fullmatch(names.plain(c.name))]
    return {f"negative {number}" if found[1:] else "negative": path for number, path in enumerate(found, 1)}


def refuse_judged_pairs(rows: Detection) -> None:
    """Refuse pairs that a label or a score marks as unrelated, since every pair is learned as belonging together."""
    for column in rows.free():
        if not (column.is_named(*_JUDGEMENTS, *_GRADES) and _marks_unrelated_pairs(rows, column)):
            continue
        query = option("--input", rows.taken["input"])
        text = option("--input", rows.taken.get("target", "TEXT"))
        raise BatchwrightError(
            f"In {rows.table.name}, column {column.path!r} judges each pair, but vectors would be learned as if every "
            "pair belonged together.",
            f"To learn that column, drop --task and pass: {query} {text} {option('--target', column.path)}\n"
            "For vectors, keep only the pairs that belong together. The other texts can go in a column named negative.",
        )


def _marks_unrelated_pairs(rows: Detection, column: ColumnProfile) -> bool:
    """A label with many values names a topic, and a score that stays above 0 may only rank the right texts."""
    values = spellings(rows, Template.of(column.path))
    if column.is_named(*_GRADES):
        numbers = [number for value in values for number in readings(value).values()]
        return bool(numbers) and min(numbers) <= 0 < max(numbers)
    return 2 <= len(values) <= _MOST_JUDGEMENTS


def first_text(rows: Detection) -> Template | None:
    """the first column of text, if there are at most two"""
    texts = [c for c in rows.candidates("text") if not _NEGATIVE.fullmatch(names.plain(c.name))]
    return Template.of(texts[0].path) if 0 < len(texts) <= 2 else None


def start(rows: Detection) -> dict[str, str]:
    """A column named `answer_start` gives the answer's first character, and `is_impossible` says that there is none."""
    found = {"start": named(rows.free(), *STARTS), "unanswerable": named(rows.free(), "is_impossible", "unanswerable")}
    return {role: column.path for role, column in found.items() if column}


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
        return read_spans(answer, None, str(passage)) not in ((), LEFT_BLANK)
    except BadValue:
        return False
