"""Write predicted rows as they come. The file appears whole or not at all."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from batchwright.data.sources import open_splits
from batchwright.errors import BatchwrightError
from batchwright.objectives import OBJECTIVES
from batchwright.options import DataOptions
from batchwright.writing import claim_file, output_file

Line = dict[str, Any]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def check_output(path: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise BatchwrightError(f"Cannot tell a format from the name {path}.", f"End it in {', '.join(_WRITERS)}.")
    claim_file(path, "--output", inputs=inputs, overwrite=overwrite, is_ours=_holds_predictions)


def _holds_predictions(path: Path) -> bool:
    """A column called "prediction" may be a person's. Ours has other new fields beside it, or is a fraction."""
    try:
        table = open_splits(path, DataOptions()).main
    except BatchwrightError:
        return False
    added = {name for objective in OBJECTIVES.values() for name in objective.added_fields}
    values = [str(row.values.get("prediction") or "") for row in table.sample]
    is_regression = any("." in value for value in values) and all(map(_NUMBER.fullmatch, filter(None, values)))
    return "prediction" in table.columns and (is_regression or not added.isdisjoint(table.columns))


def write_file(path: Path, lines: Iterable[Line], columns: Callable[[], Sequence[str]]) -> None:
    """`columns` is asked only for a format with a header, and gives the names that the input's rows have."""
    suffix = path.suffix.lower()
    # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
    encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"
    with output_file(path, "--output") as raw, io.TextIOWrapper(raw, encoding, "backslashreplace", newline="") as file:
        _WRITERS[suffix](file, lines, columns)


def as_json(value: Any, *, ascii_only: bool = False) -> str:
    return json.dumps(_plain(value), ensure_ascii=ascii_only, default=str)


def readable(prediction: Any) -> str:
    """For a person to read."""
    return prediction if isinstance(prediction, str) else as_json(prediction)


def _plain(value: Any) -> Any:
    """Parquet files and data frames hold arrays, and NaN for an empty cell."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_lines(file: TextIO, lines: Iterable[Line], _: object) -> None:
    file.writelines(as_json(line) + "\n" for line in lines)


def _write_array(file: TextIO, lines: Iterable[Line], _: object) -> None:
    file.write("[")
    file.writelines(("," if number else "") + "\n" + as_json(line) for number, line in enumerate(lines))
    file.write("\n]\n")


def _write_table(delimiter: str, file: TextIO, lines: Iterable[Line], columns: Callable[[], Sequence[str]]) -> None:
    writer, header = csv.writer(file, delimiter=delimiter), list(columns())
    writer.writerow(map(_cell, header))
    writer.writerows([_cell(line.get(name)) for name in header] for line in lines)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula. After an apostrophe it stays text."""
    value = _plain(value)
    text = "" if value is None else as_json(value) if isinstance(value, dict | list | bool) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


_WRITERS: dict[str, Callable[[TextIO, Iterable[Line], Any], None]] = {
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
    ".csv": partial(_write_table, ","),
    ".tsv": partial(_write_table, "\t"),
}
