"""fastText: a text a line, with words such as __label__spam before or after it."""

import re
from functools import partial

from batchwright.data.files import DataFile
from batchwright.data.rows import UNSPLIT, Parts, Place, Row, Rows
from batchwright.data.target_kind import TargetKind

_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?: ,)?(?:[^\S\t]+|$)")


def recognises(file: DataFile) -> bool:
    """A label that a tab or a comma sets apart is a cell of a table."""
    lines = [line for line in file.head_lines[:200] if line.strip()]
    labelled = sum(bool(_LABEL.search(line)) and "\t__label__" not in line for line in lines)
    return file.reading.kind is not TargetKind.WHOLE_TEXT and labelled > len(lines) / 2


def read(file: DataFile) -> Parts:
    return {UNSPLIT: file.text_table(read=partial(_rows, file), reading=("fasttext",), header=("text", "label"))}


def _rows(file: DataFile) -> Rows:
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line:
            labels = _LABEL.findall(line)
            label = labels[0] if len(labels) == 1 else labels or None
            yield Row({"text": _LABEL.sub("", line).strip(), "label": label}, Place(file.name, number))
