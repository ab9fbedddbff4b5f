"""The file that holds a table's examples: Arrow IPC, one line for each example.

A row's examples are adjacent and lie in one record batch. Beside the tokens stand the few numbers that the hold-out and
the summary need, so that neither reads a token. What is known only at the end travels in a last, empty batch.
"""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwright.data.records import Record, joined
from batchwright.example import IGNORE, Objective
from batchwright.tasks.base import Cut, Encoded, Part

PARTS: tuple[Part, ...] = get_args(Part)

_CUT_FIELDS = attrgetter(*(field.name for field in dataclasses.fields(Cut)))
_IDS = pa.list_(pa.int32())
_LABEL_TYPES = {"classify": pa.int64(), "multilabel": pa.list_(pa.float32()), "regress": pa.float64()}


class EncodedRow(NamedTuple):
    source_row: int
    record: Record
    encoded: Encoded


def schema_of(objective: Objective) -> pa.Schema:
    return pa.schema(
        {
            "input_ids": _IDS,
            "labels": _LABEL_TYPES.get(objective, _IDS),
            "token_type_ids": _IDS,
            "starts_row": pa.bool_(),
            "source_row": pa.int64(),
            "place_source": pa.string(),
            "place_unit": pa.string(),
            "place_number": pa.int64(),
            "length": pa.int32(),
            "supervised": pa.int32(),
            # The rest describe a whole row, and are set on its first example.
            "input_key": pa.uint64(),
            "row_key": pa.uint64(),
            "cuts": pa.large_string(),
            **{f"cut_{part}": pa.int64() for part in PARTS},
            **{f"unknown_{part}": pa.string() for part in PARTS},
        }
    )


def to_batch(rows: Sequence[EncodedRow], objective: Objective) -> pa.RecordBatch:
    schema = schema_of(objective)
    examples = [example for row in rows for example in row.encoded.examples]
    counts = np.array([len(row.encoded.examples) for row in rows], dtype=np.int64)
    starts = np.cumsum(counts) - counts
    input_ids = pa.array([example.input_ids for example in examples], _IDS)
    labels = pa.array([example.labels for example in examples], schema.field("labels").type)
    owners = np.repeat(np.arange(len(rows)), counts)
    firsts = np.arange(len(examples)) == starts[owners]
    columns = {
        "input_ids": input_ids,
        "labels": labels,
        "token_type_ids": [example.token_type_ids for example in examples],
        "starts_row": firsts,
        "length": pc.list_value_length(input_ids),
        "supervised": _supervised(labels, objective),
    }
    keys = _keys(rows, objective, _row_bytes(input_ids, starts), _row_bytes(labels, starts))
    for values, spread in (
        (_origins(rows), pa.array(owners)),
        (keys | _findings(rows), pa.array(owners, mask=~firsts)),
    ):
        columns |= {name: pa.array(column, schema.field(name).type).take(spread) for name, column in values.items()}
    return pa.RecordBatch.from_pydict(columns, schema)


class Writer:
    def __init__(self, sink: Any, objective: Objective) -> None:
        self._schema = schema_of(objective)
        self._file = pa.ipc.new_file(sink, self._schema)

    def write(self, batch: pa.RecordBatch) -> None:
        self._file.write_batch(batch)

    def finish(self, facts: dict[str, Any]) -> None:
        empty = pa.RecordBatch.from_pylist([], self._schema)
        self._file.write_batch(empty, custom_metadata={"facts": json.dumps({"format": 1, **facts})})
        self._file.close()


def read(path: Path) -> tuple[list[pa.RecordBatch], dict[str, Any]]:
    """Memory-mapped batches, and the facts that ended the file."""
    file = pa.ipc.open_file(pa.memory_map(str(path)))
    last = file.num_record_batches - 1
    _, metadata = file.get_batch_with_custom_metadata(last)
    return [file.get_batch(index) for index in range(last)], json.loads(metadata[b"facts"])


def _supervised(labels: pa.Array, objective: Objective) -> np.ndarray:
    if objective in _LABEL_TYPES:
        return np.ones(len(labels), dtype=np.int32)
    offsets = labels.offsets.to_numpy()
    running = np.concatenate([[0], np.cumsum(labels.values.to_numpy() != IGNORE)])
    counts: np.ndarray = running[offsets[1:]] - running[offsets[:-1] + (objective == "causal")]
    return counts.astype(np.int32)


def _origins(rows: Sequence[EncodedRow]) -> dict[str, list[Any]]:
    return {
        "source_row": [row.source_row for row in rows],
        "place_source": [row.record.place.source for row in rows],
        "place_unit": [row.record.place.unit for row in rows],
        "place_number": [row.record.place.number for row in rows],
    }


def _findings(rows: Sequence[EncodedRow]) -> dict[str, list[Any]]:
    names = ["cuts", *(f"{kind}_{part}" for kind in ("cut", "unknown") for part in PARTS)]
    columns: dict[str, list[Any]] = {name: [None] * len(rows) for name in names}
    for index, (_, _, encoded) in enumerate(rows):
        if encoded.cuts:
            columns["cuts"][index] = json.dumps(list(map(_CUT_FIELDS, encoded.cuts)))
        for cut in encoded.cuts:
            columns[f"cut_{cut.part}"][index] = (columns[f"cut_{cut.part}"][index] or 0) + cut.tokens
        for part, characters in encoded.unknown:
            columns[f"unknown_{part}"][index] = (columns[f"unknown_{part}"][index] or "") + characters
    return columns


def _row_bytes(column: pa.Array, starts: np.ndarray) -> list[memoryview]:
    """Each row's values, over all of its examples."""
    edges = np.append(starts, len(column))
    if pa.types.is_list(column.type):
        edges, column = column.offsets.to_numpy()[edges], column.values
    values, bounds = memoryview(column.to_numpy()), edges.tolist()
    return [values[start:end] for start, end in pairwise(bounds)]


def _keys(
    rows: Sequence[EncodedRow], objective: Objective, inputs: list[memoryview], labels: list[memoryview]
) -> dict[str, Any]:
    """Rows with one `input_key` ask the model the same thing; rows with one `row_key` also want the same answer."""
    asked = [_question(row.record, objective) or ids for row, ids in zip(rows, inputs, strict=True)]
    return {
        "input_key": _hashes(asked),
        "row_key": _hashes(map(b"|".join, zip(inputs, labels, strict=True))),
    }


def _question(record: Record, objective: Objective) -> bytes | None:
    """The input as text, where the tokens hold the answer too. Elsewhere tokens are the better test of sameness."""
    if record.conversation is not None:
        given = [turn.message.get("content") or "" for turn in record.conversation.turns if not turn.learned]
    elif objective == "causal" and record.answer is not None:
        given = [joined(text).strip() for text in record.inputs]
    else:
        return None
    return "\0".join(given).encode(errors="surrogatepass")


def _hashes(values: Iterable[bytes | memoryview]) -> np.ndarray:
    return np.frombuffer(b"".join([blake2b(value, digest_size=8).digest() for value in values]), dtype="<u8")
