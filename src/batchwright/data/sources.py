"""DATA to its splits."""

import csv
import hashlib
import json
from itertools import islice
from pathlib import Path
from typing import Any

from batchwright.data.rows import Place, Row, Splits, Table
from batchwright.errors import BatchwrightError
from batchwright.options.data import DataOptions


def open_splits(data: Any, options: DataOptions) -> Splits:
    held_out = options.eval_data
    if isinstance(data, str | Path) and Path(data).is_dir():
        held_out = next(Path(data).glob("eval.*"), None) if held_out is None else held_out
        data = next(Path(data).glob("train.*"))
    return Splits(_open(data, options), None if held_out is None else _open(held_out, options))


def _open(data: Any, options: DataOptions) -> Table:
    name = str(data) if isinstance(data, str | Path) else "the data"
    rows = list(islice(_load(data), options.max_rows))
    return Table(
        name=name,
        read=lambda: (Row(row, Place(name, number)) for number, row in enumerate(rows, 1)),
        digest=lambda: hashlib.sha256(repr(rows).encode()).hexdigest(),
    )


def _load(data: Any) -> Any:
    if not isinstance(data, str | Path):
        return data.to_dict("records") if hasattr(data, "iloc") else data
    path = Path(data)
    if not path.is_file():
        raise BatchwrightError(f"There is no such file: {path}")
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
        lines = file.readlines()
    return json.loads("".join(lines)) if lines[0].startswith("[") else [json.loads(x) for x in lines if x.strip()]
