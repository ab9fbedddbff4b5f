"""Parquet and Arrow files, a batch of rows at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from batchwright.data import nesting
from batchwright.data.files import DataFile
from batchwright.data.rows import MOST_CHARACTERS, UNSPLIT, Parts, Place, Row, Rows, Table, beyond_limits, too_large
from batchwright.data.values import Cell
from batchwright.errors import BatchwrightError

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
# Equal values are stored once, so a file's size says nothing of its rows'. A few rows at the limit still fit in memory.
_BATCH_ROWS = 8
_PACKED_BUFFER = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")  # zstd or LZ4, after 8 bytes of unpacked length
_REPEATING = re.compile(r"(list|map|view)<.*(dictionary<|run_end_encoded<|_view|: null)")
_SURELY_FITS = 64 * 2**20
_MOST_SWELLING = 200


def recognises(file: DataFile) -> bool:
    return file.magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read(file: DataFile) -> Parts:
    with _opened(file) as (schema, _):
        _refuse_swelling(file)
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


def without_null_fields(value: Cell) -> Any:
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
        except (pyarrow.ArrowException, ValueError) as error:
            cause = f"{file.name} is a damaged Parquet or Arrow file: {error}"
            raise BatchwrightError(cause, "Save or download it again.") from error


def _refuse_swelling(file: DataFile) -> None:
    """A block is unpacked whole, however few of its rows are wanted."""
    for packed, unpacked in _parquet_blocks(file) if file.magic.startswith(_PARQUET) else _arrow_blocks(file):
        if unpacked > max(_SURELY_FITS, _MOST_SWELLING * packed):
            raise BatchwrightError(
                f"In {file.name}, a block of rows unpacks from {packed:,} to {unpacked:,} bytes, all at once.",
                "Write it with fewer rows in each block: row_group_size for Parquet, chunksize for Feather.",
            )


def _parquet_blocks(file: DataFile) -> Iterator[tuple[int, int]]:
    import pyarrow.parquet

    with file.binary() as stream:
        layout = pyarrow.parquet.read_metadata(stream)
    for number in range(layout.num_row_groups):
        group = layout.row_group(number)
        for column in map(group.column, range(group.num_columns)):
            values = column.num_values * _BATCH_ROWS // max(group.num_rows, _BATCH_ROWS)
            size = column.total_uncompressed_size
            yield column.total_compressed_size, max(size, 8 * values)
            repeats = (
                column.has_dictionary_page
                and column.physical_type == "BYTE_ARRAY"
                and column.num_values > 4 * group.num_rows
            )
            if repeats and values * size > _SURELY_FITS:
                yield size, values * _mean_value(file, number, column.path_in_schema)


def _mean_value(file: DataFile, group: int, path: str) -> int:
    """The bytes in one of a list column's different values, each of which is stored once."""
    import pyarrow.parquet

    with file.binary() as stream:
        reader = pyarrow.parquet.ParquetFile(stream, read_dictionary=[path])
        values = next(reader.iter_batches(1, [group], [path])).column(0)
    while hasattr(values, "flatten"):
        values = values.field(0) if hasattr(values, "field") else values.values
    values = getattr(values, "dictionary", values)
    return int(values.nbytes // max(len(values), 1))


def _arrow_blocks(file: DataFile) -> Iterator[tuple[int, int]]:
    import pyarrow

    with file.binary() as stream:
        stream.read(file.magic.find(_ARROW_STREAM))
        for message in pyarrow.ipc.MessageReader.open_stream(stream):
            if body := memoryview(message.body or b""):
                starts = (found.start() for found in _PACKED_BUFFER.finditer(body))
                if not _PACKED_BUFFER.match(body, 8):
                    return
                sizes = (int.from_bytes(body[at - 8 : at], "little") for at in starts if at % 8 == 0)
                yield len(body), sum(size for size in sizes if size < 2**40)


def _rows(file: DataFile) -> Rows:
    name = file.name
    number = 0
    with _opened(file) as (schema, batches):
        nested = [column.name for column in schema if "struct<" in str(column.type)]
        repeating = [at for at, column in enumerate(schema) if _REPEATING.search(str(column.type))]
        for whole in batches:
            for start in range(0, whole.num_rows, _BATCH_ROWS):
                for values in _python_rows(whole.slice(start, _BATCH_ROWS), repeating):
                    number += 1
                    place = Place(name, number, "row")
                    if values is None:
                        yield too_large(place)
                        continue
                    for column in nested:
                        values[column] = without_null_fields(values[column])
                    yield Row(values, place)


def _python_rows(batch: Any, repeating: list[int]) -> Iterator[dict[str, Any] | None]:
    """None for a row beyond the limit. `repeating` are the columns whose items may share their bytes."""
    if batch.nbytes + sum(_written_out(batch.column(at)) for at in repeating) <= MOST_CHARACTERS:
        yield from batch.to_pylist()
        return
    for row in (batch.slice(index, 1) for index in range(batch.num_rows)):
        if sum(_written_out(row.column(at)) for at in repeating) > _SURELY_FITS:
            yield None
            continue
        (values,) = row.to_pylist()
        yield None if beyond_limits(values, Place("", 0)) else values


def _written_out(values: Any) -> int:
    """About the bytes that an array takes once each item has a copy of its own."""
    import pyarrow.compute
    from pyarrow import types

    kind = values.type
    if types.is_struct(kind):
        return sum(map(_written_out, values.flatten()))
    if types.is_map(kind):
        start = values.offsets[0].as_py()
        end = values.offsets[-1].as_py()
        return _written_out(values.values[start:end])
    if hasattr(values, "flatten"):
        return _written_out(values.flatten())
    if 8 * len(values) > _SURELY_FITS or not values:
        return 8 * len(values)
    if types.is_run_end_encoded(kind):
        runs = values.values.slice(values.find_physical_offset(), values.find_physical_length())
        return len(values) * _written_out(runs) // len(runs)
    if types.is_dictionary(kind):
        used = pyarrow.compute.value_counts(values.indices.drop_null()).to_pylist()
        return sum(each["counts"] * _written_out(values.dictionary.slice(each["values"], 1)) for each in used)
    if str(kind).endswith("_view"):  # each view is four integers, of which the first is its length
        return sum(memoryview(values.buffers()[1]).cast("B").cast("i")[4 * values.offset :: 4][: len(values)])
    return int(values.nbytes)
