"""Step through a JSON document of any size, handing one value at a time to the standard parser."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from batchwright.data.rows import MOST_CHARACTERS, MOST_LEVELS, BadRow, Place, beyond_limits, too_deep, too_large
from batchwright.data.values import Cell, TypedFloat

DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
REMARK = re.compile(r"(?://|```).*")
"""Comment lines, and the fence around an answer pasted from a chat."""
_CHUNK = 1 << 20


def broken(place: Place, reason: str, text: str, position: int) -> BadRow:
    near = text[max(position - 20, text.rfind("\n", 0, position) + 1) : position + 20].partition("\n")[0]
    cure = "Mend the JSON there."
    if re.match(r"['“”]|True|False|None", text[position : position + 5]):
        cure = "JSON takes plain double quotes, true, false and null. In Python, write it with json.dumps, not str."
    return BadRow(place, f"broken JSON ({reason.removesuffix(' at').lower()}) near {near!r}", cure)


def nested_too_deep(value: Cell, text: str, start: int, end: int, place: Place) -> BadRow | None:
    brackets = text.count("[", start, end) + text.count("{", start, end)
    return beyond_limits(value, place) if brackets > MOST_LEVELS else None


class JsonScanner:
    """Raises `BatchwrightError`: after a fault in a document, there is no telling where the next row starts."""

    def __init__(self, stream: IO[str], source: str) -> None:
        self._stream = stream
        self._source = source
        self._text = ""
        self._position = 0
        self._line = 1
        self._counted = 0

    def place(self) -> Place:
        self._line += self._text.count("\n", self._counted, self._position)
        self._counted = self._position
        return Place(self._source, self._line)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._position)
            self._position = found.start() if found else len(self._text)
            if found and found[0] not in "/`":
                return found[0]
            if self._text.find("\n", self._position) < 0 and self._read_more():
                continue
            if (remark := REMARK.match(self._text, self._position)) is None:
                return found[0] if found else ""
            self._position = remark.end()

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> tuple[Any, Place]:
        self.peek()
        place = self.place()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise too_deep(place).as_error() from None
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise self._fault(error.msg, error.pos) from None
            except ValueError:
                raise self._fault("a number is too long", self._position) from None
            else:
                if end <= len(self._text) - 3 or not self._read_more():  # a number may go on in the next chunk
                    break
        if bad := nested_too_deep(value, self._text, self._position, end, place):
            raise bad.as_error()
        self._position = end
        return value, place

    def items(self) -> Iterator[tuple[Any, Place]]:
        """Of the array that comes next."""
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """Of the object that comes next. The caller reads each key's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._fault("expecting a name in double quotes", self._position)
            key, _place = self.value()
            if not self.skip(":"):
                raise self._fault("expecting ':'", self._position)
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self.skip(opening)
        while not self.skip(closing):
            yield None
            if not self.skip(",") and self.peek() != closing:
                reason = f"expecting ',' or '{closing}'" if self.peek() else f"the file ends before its '{closing}'"
                raise self._fault(reason, self._position)

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MOST_CHARACTERS:
            raise too_large(self.place()).as_error()
        more = self._stream.read(min(max(_CHUNK, held), MOST_CHARACTERS + 1 - held))
        if more:
            self.place()
            self._text = self._text[self._position :] + more
            self._position = 0
            self._counted = 0
        return bool(more)

    def _fault(self, reason: str, position: int) -> Exception:
        self._position = position
        return broken(self.place(), reason, self._text, position).as_error()
