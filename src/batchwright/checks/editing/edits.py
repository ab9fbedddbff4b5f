"""Small changes to a script's text, found through its syntax."""

import ast
import linecache
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from batchwright.checks.code_lines import CodeLine, syntax

Position = tuple[int, int]
"""A line from 1, and a column in UTF-8 bytes, as `ast` counts."""
Node = TypeVar("Node", bound=ast.stmt | ast.expr)


@dataclass(frozen=True, order=True)
class Edit:
    file: str
    start: Position
    end: Position
    text: str
    told: str
    """The same change for a reader: where it goes as a comment, then any code to paste."""
    slot: str = ""
    """Of the fixes that fill one slot, such as the collator, only the first is applied."""

    def collides_with(self, other: "Edit") -> bool:
        overlap = self.file == other.file and self.start < other.end and other.start < self.end
        return self != other and (overlap or bool(self.slot and self.slot == other.slot))


def applied(text: str, edits: Sequence[Edit]) -> str:
    lines = [line.encode() for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    newline = "\r\n" if "\r\n" in text else "\n"
    data = b"".join(lines)
    for edit in sorted(set(edits), reverse=True):
        start, end = (sum(map(len, lines[: line - 1])) + column for line, column in (edit.start, edit.end))
        data = data[:start] + edit.text.replace("\n", newline).encode() + data[end:]
    return data.decode()


def place_of(location: str, files: Sequence[str]) -> CodeLine | None:
    line = location.rpartition(":")[2]
    places = (CodeLine(file, int(line)) for file in files if line.isdecimal())
    return next((place for place in places if str(place) == location), None)


def around(place: CodeLine | None, kind: type[Node]) -> list[Node]:
    """The nodes of a kind that hold the line, innermost first."""
    nodes = [node for node in syntax(place.file) if isinstance(node, kind)] if place else []
    inside = [node for node in nodes if place and node.lineno <= place.line <= (node.end_lineno or 0)]
    return inside[::-1]


def statement_at(place: CodeLine | None) -> ast.stmt | None:
    return max(around(place, ast.stmt), key=lambda node: (node.lineno, node.col_offset), default=None)


def calls_named(files: Sequence[str], ending: str) -> Iterator[tuple[CodeLine, ast.Call]]:
    for file in files:
        for node in syntax(file):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(ending):
                yield CodeLine(file, node.lineno), node


def source_of(file: str, node: ast.AST) -> str:
    return ast.get_source_segment("".join(linecache.getlines(file)), node) or ast.unparse(node)


def _span(node: ast.stmt | ast.expr | ast.keyword | ast.alias) -> tuple[Position, Position]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _indentation(file: str, node: ast.stmt) -> str:
    line = linecache.getline(file, node.lineno)
    return line[: len(line) - len(line.lstrip())]


def replace(file: str, node: ast.stmt | ast.expr | ast.keyword | ast.alias, code: str) -> Edit:
    old, new = (textwrap.shorten(text, 200, placeholder=" ...") for text in (source_of(file, node), code))
    told = f"# {CodeLine(file, node.lineno)}: change\n#     {old}\n# to\n#     {new}"
    return Edit(file, *_span(node), code, told)


def insert(file: str, node: ast.stmt, code: str, *, after: bool = False, slot: str = "") -> Edit:
    text = textwrap.indent(code, _indentation(file, node))
    if not after:
        at = (node.lineno, 0)
        told = f"# Before {CodeLine(file, node.lineno)}:\n{code}"
        return Edit(file, at, at, f"{text}\n", told, slot)
    last = node.end_lineno or 0
    at = (last, len(linecache.getline(file, last).rstrip("\r\n").encode()))
    return Edit(file, at, at, f"\n{text}", f"# After {CodeLine(file, last)}:\n{code}", slot)


def remove(file: str, node: ast.stmt) -> Edit:
    told = f"# Remove {CodeLine(file, node.lineno)}."
    if any(getattr(other, part, None) == [node] for other in syntax(file) for part in ("body", "orelse")):
        return Edit(file, *_span(node), "pass", told)
    return Edit(file, (node.lineno, 0), ((node.end_lineno or 0) + 1, 0), "", told)


def move(file: str, node: ast.stmt, anchor: ast.stmt, *, after: bool = False) -> list[Edit]:
    code = textwrap.dedent(_indentation(file, node) + source_of(file, node))
    return [remove(file, node), insert(file, anchor, code, after=after)]


def argument(call: ast.Call, keyword: str, position: int | None = None) -> ast.expr | None:
    given = [item.value for item in call.keywords if item.arg == keyword]
    return next(iter(given or (call.args[position:] if position is not None else [])), None)


def set_argument(file: str, call: ast.Call, keyword: str, value: str, position: int | None = None) -> Edit:
    told = f"# {CodeLine(file, call.lineno)}: give {ast.unparse(call.func)}(...) {keyword}={value}"
    if given := argument(call, keyword, position):
        return Edit(file, *_span(given), value, told)
    # After the last argument's own brackets, which its node leaves out, and after any comma.
    last = max([*map(_span, call.args), *map(_span, call.keywords)], default=None)
    end = _span(call)[1]
    if last is None or not call.keywords:
        comma = ", " if last is not None and not source_of(file, call)[:-1].rstrip().endswith(",") else ""
        return Edit(file, (end[0], end[1] - 1), (end[0], end[1] - 1), f"{comma}{keyword}={value}", told)
    apart = f"\n{' ' * last[0][1]}" if last[0][0] > call.lineno else " "
    return Edit(file, last[1], last[1], f",{apart}{keyword}={value}", told)


def drop_argument(file: str, keyword: ast.keyword) -> Edit:
    return _drop(file, *_span(keyword), source_of(file, keyword))


def entries_at(files: Sequence[str], path: Sequence[str]) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    """The file, the key and the value, wherever dicts that are written out hold this path of keys."""
    for file in files:
        values: list[ast.AST] = syntax(file)
        for name in path:
            pairs = (
                pair for one in values if isinstance(one, ast.Dict) for pair in zip(one.keys, one.values, strict=True)
            )
            found = [(key, value) for key, value in pairs if isinstance(key, ast.Constant) and key.value == name]
            values = [value for _, value in found]
        yield from ((file, key, value) for key, value in found)


def drop_entry(file: str, key: ast.expr, value: ast.expr) -> Edit:
    return _drop(file, _span(key)[0], _span(value)[1], source_of(file, key))


def _drop(file: str, start: Position, last: Position, name: str) -> Edit:
    """With its comma, and with its lines if it stands alone on them."""
    line, column = last
    rest = linecache.getline(file, line).encode()[column:]
    comma = re.match(rb" *, *", rest)
    end = (line, column + len(comma[0])) if comma else last
    alone = not linecache.getline(file, start[0]).encode()[: start[1]].strip() and rest.strip() in (b",", b"")
    span = ((start[0], 0), (line + 1, 0)) if alone else (start, end)
    return Edit(file, *span, "", f"# {CodeLine(file, start[0])}: remove {name}")
