"""A table's rows in windows: enough at once to batch well, and few enough that memory stays flat."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from batchwright.data.columns import Columns
from batchwright.data.records import Record
from batchwright.data.rows import BadRow, Row, Table
from batchwright.preparation.reading import BadRows

Item = TypeVar("Item")

WINDOW_ROWS = 1024
_MOST_SHOWN = 20


def windows(items: Iterable[Item]) -> Iterator[list[Item]]:
    iterator = iter(items)
    while window := list(islice(iterator, WINDOW_ROWS)):
        yield window


def read(table: Table, columns: Columns, *, need_target: bool) -> Iterator[tuple[Row | None, Record | BadRow]]:
    """Each row, if it could be read at all, with its record."""
    for row in table:
        if isinstance(row, BadRow):
            yield None, row
            continue
        try:
            yield row, columns.record(row, need_target=need_target)
        except BadRow as bad:
            yield row, bad


def count_rows(table: Table, columns: Columns, *, need_target: bool, skip: bool) -> int:
    """Reads them all, so that a bad row stops the command before any weights load."""
    bad_rows, count = BadRows(skip), 0
    for _, record in read(table, columns, need_target=need_target):
        count += 1
        if isinstance(record, BadRow):
            bad_rows.meet(record)
    return count


def skipped(bad_rows: BadRows) -> list[str]:
    if not bad_rows.count:
        return []
    listed = bad_rows.listed[:_MOST_SHOWN]
    more = [f"and {bad_rows.count - len(listed):,} more"] if bad_rows.count > len(listed) else []
    return ["\n  ".join([f"Bad rows skipped: {bad_rows.count:,}", *listed, *more])]
