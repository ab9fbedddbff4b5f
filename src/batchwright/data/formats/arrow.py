"""Parquet and Arrow files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from batchwright.data import nesting
from batchwright.data.files import DataFile
from batchwright.data.rows import MOST_CHARACTERS, UNSPLIT, Parts, Place, Row, Rows, Table, beyond_limits
from batchwright.errors import BatchwrightError

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS = 512


def recognises(file: DataFile) -> bool:
    return file.magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read(file: DataFile) -> Parts:
    with _opened(file) as (schema, _):
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    table = Table(
        name=file.name,
        read=partial(_rows, file),
        digest=file.digest,
        header=tuple(schema.names),
        label_names=label_names(described.get("info", {}).get("features", {})),
    )
    return {UNSPLIT: nesting.descended(table, file.reading.records)}


def label_names(features: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The names of each `ClassLabel` column, or column of lists of them, in the features that `datasets` stores."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = tuple(feature["names"])
    return found


def without_null_fields(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column. A tool call must not gain arguments so."""
    if isinstance(value, dict):
        return {key: without_null_fields(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_null_fields(item) for item in value]
    return value


@contextmanager
def _opened(file: DataFile) -> Iterator[tuple[Any, Iterator[Any]]]:
    import pyarrow
    import pyarrow.parquet

    with file.binary() as stream:
        try:
            if file.magic.startswith(_PARQUET):
                reader = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                yield reader.schema_arrow, reader.iter_batches(_BATCH_ROWS, use_threads=False)
            elif file.magic.startswith(_ARROW_FILE):
                reader = pyarrow.ipc.open_file(stream)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(stream)
                yield reader.schema, iter(reader)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            cause = f"{file.name} is a damaged Parquet or Arrow file: {error}"
            raise BatchwrightError(cause, "Save or download it again.") from error


def _rows(file: DataFile) -> Rows:
    name, number = file.name, 0
    with _opened(file) as (schema, batches):
        nested = [column.name for column in schema if "struct<" in str(column.type)]
        for whole in batches:
            for start in range(0, whole.num_rows, _BATCH_ROWS):
                batch = whole.slice(start, _BATCH_ROWS)
                large = batch.nbytes > MOST_CHARACTERS
                for values in batch.to_pylist():
                    number += 1
                    place = Place(name, number, "row")
                    for column in nested:
                        values[column] = without_null_fields(values[column])
                    yield (large and beyond_limits(values, place)) or Row(values, place)
