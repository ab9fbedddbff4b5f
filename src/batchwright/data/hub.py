"""Data sets on the Hugging Face hub. Where few rows are wanted they are streamed, and nothing else is downloaded."""

import dataclasses
from collections.abc import Iterator
from itertools import count
from typing import Any

from batchwright.data import objects
from batchwright.data.files import Reading
from batchwright.data.formats import arrow
from batchwright.data.rows import Parts
from batchwright.errors import BatchwrightError

MOST_STREAMED_ROWS = 20_000  # they are held in memory


def read_hub(name: str, reading: Reading) -> Parts:
    import datasets

    few = reading.most_rows is not None and reading.most_rows <= MOST_STREAMED_ROWS
    streaming = few and not datasets.config.HF_HUB_OFFLINE  # offline, only an earlier download can serve
    try:
        loaded = datasets.load_dataset(name, reading.subset, revision=reading.revision, streaming=streaming)
    except Exception as error:  # the hub, the network and each builder raise their own kinds
        cause = f"There is no such file or folder as {name}, and it could not be loaded from the hub: {error}"
        cure = "Check the name and the connection. Choose a subset with --subset; for private data, run: hf auth login"
        raise BatchwrightError(cause, cure) from error
    if not streaming:
        return objects.read_object(loaded, name, reading)
    parts = objects.read_object({split: _Fetched(rows, name) for split, rows in loaded.items()}, name, reading)
    return {split: dataclasses.replace(table, streamed=True) for split, table in parts.items()}


class _Fetched:
    """A streamed split. Each row is fetched once, when it is first wanted, however often the table is read."""

    def __init__(self, split: Any, name: str) -> None:
        self.features = split.features
        self._name, self._coming = name, iter(split)
        self._rows: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        for index in count():
            if index == len(self._rows) and not self._fetch():
                return
            yield self._rows[index]

    def _fetch(self) -> bool:
        try:
            row = next(self._coming, None)
        except Exception as error:
            cause = f"Row {len(self._rows) + 1:,} of {self._name} could not be fetched from the hub: {error}"
            raise BatchwrightError(cause, "Check the connection, and try again.") from error
        if row is not None:
            self._rows.append({column: arrow.without_null_fields(cell) for column, cell in row.items()})
        return row is not None
