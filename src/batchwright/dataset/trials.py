"""Try out a DATA with some options. This is all that the checker knows of reading and encoding."""

from itertools import islice

from batchwright.data.records import Values
from batchwright.data.rows import Row
from batchwright.data.sources import open_splits, reading_of
from batchwright.dataset.dataset import prepare_for_others
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions


def first_rows(data: str, options: DataOptions, count: int) -> list[Values]:
    table = open_splits(data, options, reading_of(options, None)).main
    return [row.values for row in islice(table, count) if isinstance(row, Row)]


def try_encoding(model: str, data: str, options: DataOptions) -> None:
    """Raise the error with which `train` would refuse the rows."""
    prepare_for_others(ModelSource.open(model), data, options)
