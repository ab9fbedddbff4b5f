"""One table through its encoder and into an Arrow file, a batch at a time, so that memory stays flat."""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from batchwright.data.reading import BadRows, Batch, read_batches, usable_records
from batchwright.data.records import Record, SharedContext, in_common
from batchwright.data.rows import BadRow, Place, Table
from batchwright.encoding.encoder import Encoded, Encoder
from batchwright.encoding.labelled import listed_labels
from batchwright.encoding.settling import encoder_for
from batchwright.encoding.store import EncodedRow, Writer, to_batch
from batchwright.errors import BatchwrightError
from batchwright.model.source import ModelSource
from batchwright.recipe import Recipe
from batchwright.reports.progress import OnRows


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """A batch's many small objects would make Python search the whole heap for cycles, over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collector()
def encode_table(
    source: ModelSource,
    table: Table,
    recipe: Recipe,
    file: BinaryIO,
    *,
    content: str,
    skip_bad_rows: bool,
    skip_unseen_labels: bool,
    on_rows: OnRows,
) -> None:
    """`content` is the table's fingerprint, which the file keeps."""
    encoder, writer = encoder_for(source, recipe), Writer(file, recipe.objective)
    bad_rows, warnings = BadRows(skip_bad_rows), _Warnings()
    known, unseen = set(recipe.labels), Counter[str]()
    context: SharedContext | None = None
    rows_read = 0
    for batch in read_batches(table, recipe.columns):
        read = len(batch)
        if skip_unseen_labels and known:
            batch = [item for item in batch if _has_known_labels(item[1], known, unseen)]
        if rows := list(_encode(encoder, batch, bad_rows, warnings)):
            lines = to_batch(rows, recipe.objective)
            _check_vocabulary(lines, source, recipe)
            writer.write(lines)
            context = reduce(in_common, filter(None, (row.record.conversation for row in rows)), context)
        del batch, rows
        gc.collect(0)
        rows_read += read
        on_rows(read)
    writer.finish(
        {
            "recipe": recipe.to_json(),
            "content": content,
            "rows": rows_read,
            "notices": [*encoder.notices],
            "remarks": [*encoder.remarks],
            "warnings": warnings.sentences(),
            "skipped": bad_rows.count,
            "skipped_rows": bad_rows.listed,
            "unseen_labels": unseen,
            "shared_context": context or {},
        }
    )


def refuse_unseen_labels(table: Table, recipe: Recipe) -> None:
    """Reads the whole table, so that one message names them all."""
    first_places: dict[str, Place] = {}
    for record in usable_records(table, recipe.columns, BadRows(skip=False)):
        for name in record.labels or ():
            first_places.setdefault(name, record.place)
    if unseen := sorted(first_places.keys() - set(recipe.labels)):
        raise BatchwrightError(
            f"{first_places[unseen[0]]}: these rows have labels that do not occur in training: "
            f"{listed_labels(unseen)}. "
            f"The model's labels are: {listed_labels(recipe.labels) or 'none, since it has no trained head'}.",
            "Correct them, add training rows that have them, or pass --bad-rows skip to leave such rows out.",
        )


class _Warnings:
    _MOST = 20

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def add(self, record: Record, encoded: Encoded) -> None:
        for warning in dict.fromkeys((*record.warnings, *encoded.warnings)):
            self._counts[warning] += 1
            self._first_places.setdefault(warning, str(record.place))

    def sentences(self) -> list[str]:
        shown = [
            f"{self._first_places[warning]}{f' and {count - 1:,} more' if count > 1 else ''}: {warning}"
            for warning, count in self._counts.most_common(self._MOST)
        ]
        rest = len(self._counts) - len(shown)
        return [*shown, f"There are {rest:,} rarer warnings."] if rest else shown


def _encode(encoder: Encoder, batch: Batch, bad_rows: BadRows, warnings: _Warnings) -> Iterator[EncodedRow]:
    records = [record for _, record in batch if isinstance(record, Record)]
    results = iter(encoder.encode(records) if records else ())
    for number, record in batch:
        result = record if isinstance(record, BadRow) else next(results)
        if isinstance(result, BadRow):
            bad_rows.meet(result)
            continue
        assert isinstance(record, Record)
        if record.warnings or result.warnings:
            warnings.add(record, result)
        if encoder.examples_are_rows:
            for index, example in enumerate(result.examples):
                yield EncodedRow(number, record, Encoded([example], unknown=() if index else result.unknown))
        else:
            yield EncodedRow(number, record, result)


def _has_known_labels(record: Record | BadRow, known: set[str], unseen: Counter[str]) -> bool:
    missing = set() if isinstance(record, BadRow) else set(record.labels or ()) - known
    unseen.update(sorted(missing))
    return not missing


def _check_vocabulary(lines: pa.RecordBatch, source: ModelSource, recipe: Recipe) -> None:
    sizes = {"input_ids": source.vocabulary_size}
    if recipe.objective.over_vocabulary and not recipe.objective.predicts_next:
        sizes["labels"] = getattr(source.config, "decoder_vocab_size", None) or source.vocabulary_size
    for name, size in sizes.items():
        ids = lines[name].values
        if size is None or pc.max(ids).as_py() < size:
            continue
        position = pc.index(pc.greater_equal(ids, size), True).as_py()
        line = lines.slice(lines[name].value_parent_indices()[position].as_py(), 1).to_pylist()[0]
        token = ids[position].as_py()
        raise BatchwrightError(
            f"{line['place_source']}, {line['place_unit']} {line['place_number']}: the token "
            f"{source.tokenizer.convert_ids_to_tokens(token)!r} has id {token}, "
            f"but {source.name} has embeddings for only {size} tokens.",
            "Use the model's own tokenizer. If you added tokens, name each with --add-tokens, or call "
            "model.resize_token_embeddings(len(tokenizer)) and save both.",
        )
