"""A table's rows as records, in batches of bounded size, with bad rows stopped at or set aside."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from batchwright.data.columns import Columns
from batchwright.data.records import Record
from batchwright.data.rows import BadRow, Table
from batchwright.errors import BatchwrightError

_BATCH_ROWS = 2048
# The tokenizer's results take some 30 bytes for each character until the batch is stored.
_BATCH_CHARACTERS = 4_000_000
_MOST_LISTED = 1000

Batch = list[tuple[int, Record | BadRow]]
"""Each row with its number in the table, from 0."""


@dataclass
class BadRows:
    skip: bool
    suggests_skipping: bool = True
    count: int = 0
    listed: list[str] = field(default_factory=list)

    def meet(self, bad: BadRow) -> None:
        if not self.skip:
            suggests = self.suggests_skipping and "--bad-rows" not in bad.cure
            other = " Or pass --bad-rows skip to leave such rows out." if suggests else ""
            raise BatchwrightError(str(bad), bad.cure + other)
        self.count += 1
        if len(self.listed) < _MOST_LISTED:
            self.listed.append(str(bad))


def read_records(table: Table, columns: Columns) -> Iterator[Record | BadRow]:
    for row in table:
        try:
            yield row if isinstance(row, BadRow) else columns.record(row)
        except BadRow as bad:
            yield bad


def read_batches(table: Table, columns: Columns) -> Iterator[Batch]:
    batch: Batch = []
    characters = 0
    for number, record in enumerate(read_records(table, columns)):
        batch.append((number, record))
        characters += 0 if isinstance(record, BadRow) else _characters(record)
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _characters(record: Record) -> int:
    if record.conversation is not None:
        return sum([len(turn.message.get("content") or "") for turn in record.conversation.turns])
    pieces = [len(piece.text) for text in (*record.inputs, record.answer or ()) for piece in text]
    return sum(pieces) + sum(map(len, record.words or ()))
