"""--max-rows on a file that is sorted by label, whose first rows hold only a few of its classes."""

from dataclasses import replace
from functools import partial
from itertools import groupby

from batchwright.data.meaning import Columns
from batchwright.data.reading import BadRows, usable_records
from batchwright.data.rows import Rows, Table

_SHORTEST_TELLING_STRETCH = 10


def spread_if_sorted(table: Table, columns: Columns, count: int) -> Table:
    """`count` rows at even distances through the whole table, if its first ones are sorted and miss a class."""
    whole = table.whole
    if whole is None or whole.streamed:
        return table
    labels = _labels(table, columns)
    stretches = len(list(groupby(labels)))
    if stretches > len(set(labels)) or len(labels) < _SHORTEST_TELLING_STRETCH * max(stretches, 2):
        return table
    total = sum(1 for _ in whole)
    notice = f"{table.name} is sorted by label, so --max-rows takes rows from all over its {total:,}, not the first."
    wanted = frozenset(number * total // count for number in range(count))
    spread = replace(
        table,
        read=partial(_rows_at, whole, wanted),
        reading=(*table.reading, "spread"),
        notices=(*table.notices, notice),
    )
    return spread if set(_labels(spread, columns)) - set(labels) else table


def _labels(table: Table, columns: Columns) -> list[tuple[str, ...] | None]:
    return [record.labels for record in usable_records(table, columns, BadRows(skip=True))]


def _rows_at(table: Table, numbers: frozenset[int]) -> Rows:
    return (row for number, row in enumerate(table) if number in numbers)
