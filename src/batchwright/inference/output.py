"""Write predicted rows as they come. The file appears whole or not at all."""

import csv
import hashlib
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from batchwright.data.formats.formula_cells import escaped
from batchwright.errors import BatchwrightError
from batchwright.reports.terminal import counted, print_notice
from batchwright.writing import cache_folder, claim_file, expand_home, file_digest, output_file, private_folder

Line = dict[str, Any]


def check_output(path: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise BatchwrightError(f"Cannot tell a format from the name {path}.", f"End it in {', '.join(_WRITERS)}.")
    claim_file(path, "--output", inputs=inputs, overwrite=overwrite, is_ours=_is_as_we_wrote_it)


def _is_as_we_wrote_it(path: Path) -> bool:
    """These formats have no room for a checksum, so it is kept in the cache. Without it, the file is the user's."""
    with suppress(OSError):
        return _checksum_file(path).read_bytes() == file_digest(path)
    return False


def _remember(path: Path) -> None:
    with suppress(OSError):
        if path.is_file():
            private_folder(_checksum_file(path).parent)
            _checksum_file(path).write_bytes(file_digest(path))


def _checksum_file(path: Path) -> Path:
    return cache_folder() / "predictions" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def write_file(path: Path, lines: Iterable[Line], columns: Callable[[], Sequence[str]]) -> None:
    """`columns` is asked only for a format with a header, and gives the names that the input's rows have."""
    suffix = path.suffix.lower()
    # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
    encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"
    with output_file(path, "--output") as raw, io.TextIOWrapper(raw, encoding, "backslashreplace", newline="") as file:
        _WRITERS[suffix](file, lines, columns)
    _remember(Path(expand_home(path)))


def as_json(value: object, *, ascii_only: bool = False) -> str:
    return json.dumps(_plain(value), ensure_ascii=ascii_only, default=str)


def readable(prediction: object) -> str:
    """For a person to read."""
    return prediction if isinstance(prediction, str) else as_json(prediction)


def _plain(value: object) -> Any:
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
    writer = csv.writer(file, delimiter=delimiter)
    header = list(columns())
    changed = 0
    rows: Iterable[Sequence[object]] = ([line.get(name) for name in header] for line in lines)
    for values in chain([header], rows):
        texts = list(map(_cell, values))
        cells = list(map(escaped, texts))
        changed += sum(cell != text for cell, text in zip(cells, texts, strict=True))
        writer.writerow(cells)
    if changed:
        print_notice(
            f"An apostrophe was put before {counted(changed, 'cell')} that a spreadsheet would take for a formula. "
            "Batchwright reads the file back without it. A .jsonl file has the text as it is."
        )


def _cell(value: object) -> str:
    value = _plain(value)
    return "" if value is None else as_json(value) if isinstance(value, dict | list | bool) else str(value)


_WRITERS: dict[str, Callable[[TextIO, Iterable[Line], object], None]] = {
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
    ".csv": partial(_write_table, ","),
    ".tsv": partial(_write_table, "\t"),
}
