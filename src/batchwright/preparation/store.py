"""Encoded rows, read from a memory-mapped Arrow file as they are needed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchwright.data.rows import Place
from batchwright.example import Example
from batchwright.preparation import arrow_file
from batchwright.tasks.base import Cut

_EXAMPLE_COLUMNS = ["input_ids", "labels", "token_type_ids"]


@dataclass(frozen=True)
class StoredRow:
    source_row: int
    """Its number in the table, from 0. Skipped rows keep theirs, and the blocks of a text share one."""
    place: str
    examples: list[Example]
    cuts: list[Cut]


class ExampleStore:
    """Some of a file's rows, numbered from 0. A row has one example or several. Pickling sends only the path."""

    def __init__(self, path: Path, selection: np.ndarray | None = None) -> None:
        self._path, self._selection = path, selection
        batches, self.facts = arrow_file.read(path)
        self._table = pa.Table.from_batches(batches, arrow_file.schema_of(self.facts["settings"]["objective"]))
        self._batches = batches
        self._batch_starts = np.cumsum([0, *(batch.num_rows for batch in batches)])
        edges = np.append(np.flatnonzero(self._table["starts_row"].to_numpy()), self._table.num_rows)
        chosen = slice(None) if selection is None else selection
        self._starts, self._counts = edges[:-1][chosen], np.diff(edges)[chosen]

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleStore, (self._path, self._selection)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[StoredRow]:
        return map(self.row, range(len(self)))

    def select(self, rows: np.ndarray) -> "ExampleStore":
        return ExampleStore(self._path, rows if self._selection is None else self._selection[rows])

    def examples(self, rows: Sequence[int]) -> list[Example]:
        return [example for row in rows for example in _examples(self._lines(row))]

    def place(self, row: int) -> str:
        return _place(self._lines(row))

    def row(self, row: int) -> StoredRow:
        lines = self._lines(row)
        cuts = [Cut(*cut) for cut in json.loads(lines["cuts"][0].as_py() or "[]")]
        return StoredRow(lines["source_row"][0].as_py(), _place(lines), _examples(lines), cuts)

    def per_row(self, name: str) -> pa.ChunkedArray:
        """A column of the file, at each row's first example."""
        return self._table[name].take(self._starts)

    def lengths(self) -> np.ndarray:
        """The length of each example's `input_ids`."""
        return self._per_example("length")

    def supervised(self) -> np.ndarray:
        """The number of each example's supervised items."""
        return self._per_example("supervised")

    @property
    def longest(self) -> int:
        return int(self.lengths().max(initial=0))

    @property
    def tokens(self) -> int:
        """For seq2seq, sources and targets together."""
        targets = self.supervised().sum() if self.facts["settings"]["objective"] == "seq2seq" else 0
        return int(self.lengths().sum() + targets)

    def label_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Which row has which label (classify, multilabel, tag), as two arrays, ordered by row and without repeats."""
        settings = self.facts["settings"]
        width, found = len(settings["labels"]), [np.empty(0, dtype=np.int64)]
        for start, batch in zip(self._batch_starts, self._batches, strict=False):
            lines, ids = _label_ids(batch["labels"], settings["objective"], width)
            found.append(np.unique((start + lines) * width + ids))
        lines, ids = np.divmod(np.concatenate(found), width)
        row_at = np.full(self._table.num_rows, -1)
        row_at[self._starts] = np.arange(len(self))
        rows = row_at[lines]
        return rows[rows >= 0], ids[rows >= 0]

    def to_dataset(self) -> Any:
        """A `datasets.Dataset` with a line for each example."""
        import datasets

        table = self._table.select(_EXAMPLE_COLUMNS)
        if table["token_type_ids"].null_count == table.num_rows:
            table = table.drop_columns("token_type_ids")
        features = datasets.Features.from_arrow_schema(table.schema)
        settings = self.facts["settings"]
        if settings["objective"] == "classify":
            features["labels"] = datasets.ClassLabel(names=settings["labels"])
        about = datasets.DatasetInfo(features=features, description=json.dumps({"labels": settings["labels"]}))
        # Given no fingerprint, datasets would copy and hash the whole table.
        dataset = datasets.Dataset(table, info=about, fingerprint=self._path.stem)
        return dataset if self._selection is None else dataset.select(self._example_lines())

    def _example_lines(self) -> np.ndarray:
        before = np.cumsum(self._counts) - self._counts
        lines: np.ndarray = np.repeat(self._starts - before, self._counts) + np.arange(self._counts.sum())
        return lines

    def _per_example(self, name: str) -> np.ndarray:
        values: np.ndarray = self._table[name].to_numpy()[self._example_lines()]
        return values.astype(np.int64)

    def _lines(self, row: int) -> pa.RecordBatch:
        start = self._starts[row]
        batch = np.searchsorted(self._batch_starts, start, side="right") - 1
        return self._batches[batch].slice(start - self._batch_starts[batch], self._counts[row])


def _examples(lines: pa.RecordBatch) -> list[Example]:
    return list(map(Example, *(lines[name].to_pylist() for name in _EXAMPLE_COLUMNS)))


def _place(lines: pa.RecordBatch) -> str:
    return str(Place(*(lines[f"place_{name}"][0].as_py() for name in ("source", "number", "unit"))))


def _label_ids(labels: pa.Array, objective: str, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Lines of a batch, and a label id of each."""
    if objective == "classify":
        return np.arange(len(labels)), labels.to_numpy()
    values = labels.flatten().to_numpy()
    if objective == "multilabel":
        return np.divmod(np.flatnonzero(values), width)
    return labels.value_parent_indices().to_numpy()[values >= 0], values[values >= 0]
