"""A script, or a notebook's code cells, as pieces of Python to run in order."""

import ast
import json
import re
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from batchwright.errors import BatchwrightError

_SHELL_LINE = re.compile(r"(\s*)(?:([\w, ]+=)\s*)?(?:[!%?]|(?:pip|conda|cd|ls)\s)|\s*[\w.]+\?\??\s*$")
_TIMED = re.compile(r"(\s*)%time(?:it)?\s+")
_PYTHON_CELL_MAGICS = ("%%time", "%%capture", "%%prun")


@dataclass(frozen=True)
class Cell:
    name: str
    text: str
    skipped: tuple[str, ...] = ()


def read_cells(path: Path, content: bytes | None = None) -> list[Cell]:
    if not path.is_file():
        raise BatchwrightError(f"There is no file {path}.", "Give the path of a training script or an .ipynb notebook.")
    try:
        content = path.read_bytes() if content is None else content
        if path.suffix.lower() != ".ipynb":
            return [Cell(str(path), decode_source(content))]
        cells = json.loads(content)["cells"]
        code = [
            (number, "".join(cell["source"])) for number, cell in enumerate(cells, 1) if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, SyntaxError, KeyError, TypeError) as error:
        raise BatchwrightError(
            f"Cannot read {path}: {error}", "Give a Python file, or a notebook in format 4."
        ) from error
    return [_notebook_cell(f"{path}[cell {number}]", text) for number, text in code]


def _notebook_cell(name: str, text: str) -> Cell:
    """Only a line that Python itself refuses is taken for a shell line, so strings stay as they are."""
    lines = text.split("\n")
    skipped = []
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("%%") and not first.startswith(_PYTHON_CELL_MAGICS):
        return Cell(name, "", (f"{first} (the whole cell)",))
    while (index := _refused_line(lines)) is not None:
        if _TIMED.match(lines[index]):
            lines[index] = _TIMED.sub(r"\1", lines[index], count=1)
        elif shell := _SHELL_LINE.match(lines[index]):
            skipped.append(lines[index].strip())
            end = next((i for i in range(index, len(lines)) if not lines[i].endswith("\\")), index)
            stand_in = (shell[1] or "") + (f"{shell[2]} []" if shell[2] else "pass")
            lines[index : end + 1] = [stand_in, *[""] * (end - index)]
        else:
            break
    return Cell(name, "\n".join(lines), tuple(skipped))


def _refused_line(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min((error.lineno or 1), len(lines)) - 1
    return None
