"""Plain text: running text in a column named `text`, or one row a line for a task that needs rows."""

from functools import partial

from batchwright.data.files import DataFile
from batchwright.data.rows import UNSPLIT, Parts, Place, Row, Rows

_ROW_CHARACTERS = 1_000_000  # a longer file becomes several rows, so that it streams


def recognises(file: DataFile) -> bool:
    return True


def read(file: DataFile) -> Parts:
    rows = partial(_lines if file.reading.by_line else _stretches, file)
    return {UNSPLIT: file.text_table(read=rows, reading=("text", file.reading.by_line), header=("text",))}


def _lines(file: DataFile) -> Rows:
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            yield Row({"text": line.rstrip("\n")}, Place(file.name, number))


def _stretches(file: DataFile) -> Rows:
    rest = ""
    line = 1
    with file.text() as stream:
        while text := rest + stream.read(_ROW_CHARACTERS - len(rest)):
            end = _last_break(text) if len(text) == _ROW_CHARACTERS else len(text)
            rest = text[end:]
            text = text[:end]
            if not text.isspace():
                yield Row({"text": text}, Place(file.name, line))
            line += text.count("\n")


def _last_break(text: str) -> int:
    for gap in ("\n\n", "\n", " "):
        if (position := text.rfind(gap, len(text) // 2)) >= 0:
            return position + len(gap)
    return len(text)
