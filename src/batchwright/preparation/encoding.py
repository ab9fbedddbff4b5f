"""One table through its task and into an Arrow file, a batch at a time, so that memory stays flat."""

import contextlib
import dataclasses
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from batchwright.data.records import Record
from batchwright.data.rows import BadRow, Place, Table
from batchwright.errors import BatchwrightError
from batchwright.model_info import ModelInfo
from batchwright.preparation import arrow_file
from batchwright.preparation.arrow_file import EncodedRow
from batchwright.preparation.preamble import Preamble, in_common
from batchwright.preparation.reading import BadRows, Batch, read_batches, read_records
from batchwright.preparation.recipe import Recipe, has_labels
from batchwright.tasks import labels
from batchwright.tasks.base import Encoded, Task, TaskSettings

Progress = Callable[[int], None]
"""Is told how many of the table's rows are done."""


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


@dataclass(frozen=True, kw_only=True)
class Job:
    info: ModelInfo
    table: Table
    recipe: Recipe
    decides: bool
    """These are the training rows, which decide the labels and where a newline goes."""
    skip_bad_rows: bool
    skip_unseen_labels: bool
    on_progress: Progress | None = None

    def write(self, file: BinaryIO) -> None:
        recipe = self.recipe
        if has_labels(recipe.objective):
            recipe = self._with_labels()
        while (revised := self._attempt(recipe, file)) is not None:
            recipe = dataclasses.replace(recipe, settings=revised)
            file.seek(0)
            file.truncate()

    def _with_labels(self) -> Recipe:
        columns, known = self.recipe.columns, self.recipe.labels
        first_places: dict[str, Place] = {}
        for record in read_records(self.table, columns):
            if isinstance(record, BadRow):
                BadRows(self.skip_bad_rows).meet(record)
                continue
            for name in record.labels or ():
                first_places.setdefault(name, record.place)
        if self.decides:
            names = labels.ordered(first_places, known, columns.label_names, tags=columns.task == "tag")
            return self.recipe.with_settings(labels=names)
        unseen = sorted(first_places.keys() - set(known))
        if unseen and not (self.skip_bad_rows or self.skip_unseen_labels):
            raise _unseen_labels(unseen, first_places[unseen[0]], known)
        return self.recipe

    @_without_collector()
    def _attempt(self, recipe: Recipe, file: BinaryIO) -> TaskSettings | None:
        """Write the file, or stop at rows that call for other settings and give those."""
        task = recipe.task(self.info)
        writer = arrow_file.Writer(file, recipe.objective)
        bad_rows, warnings = BadRows(self.skip_bad_rows), _Warnings()
        known, unseen = set(recipe.labels), Counter[str]()
        preamble: Preamble | None = None
        for batch in read_batches(self.table, recipe.columns):
            done = batch[-1][0] + 1
            if self.skip_unseen_labels and known:
                batch = [item for item in batch if _has_known_labels(item[1], known, unseen)]
            records = [record for _, record in batch if isinstance(record, Record)]
            if self.decides and (revised := task.revised(records)) != task.settings:
                return revised
            if rows := list(_encode(task, batch, records, bad_rows, warnings)):
                lines = arrow_file.to_batch(rows, recipe.objective)
                _check_vocabulary(lines, self.info, recipe)
                writer.write(lines)
                preamble = reduce(in_common, filter(None, (row.record.conversation for row in rows)), preamble)
            del batch, records, rows
            gc.collect(0)
            if self.on_progress is not None:
                self.on_progress(done)
        writer.finish(
            {
                "settings": recipe.to_json()["settings"],
                "notices": [*task.notices],
                "warnings": warnings.sentences(),
                "skipped": bad_rows.count,
                "skipped_rows": bad_rows.listed,
                "unseen_labels": unseen,
                "preamble": preamble or {},
            }
        )
        return None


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


def _encode(
    task: Task, batch: Batch, records: list[Record], bad_rows: BadRows, warnings: _Warnings
) -> Iterator[EncodedRow]:
    results = iter(task.encode(records) if records else ())
    for number, record in batch:
        result = record if isinstance(record, BadRow) else next(results)
        if isinstance(result, BadRow):
            bad_rows.meet(result)
            continue
        assert isinstance(record, Record)
        if record.warnings or result.warnings:
            warnings.add(record, result)
        if task.examples_are_rows:
            for index, example in enumerate(result.examples):
                yield EncodedRow(number, record, Encoded([example], unknown=() if index else result.unknown))
        else:
            yield EncodedRow(number, record, result)


def _has_known_labels(record: Record | BadRow, known: set[str], unseen: Counter[str]) -> bool:
    missing = set() if isinstance(record, BadRow) else set(record.labels or ()) - known
    unseen.update(sorted(missing))
    return not missing


def _unseen_labels(unseen: Collection[str], place: Place, known: Collection[str]) -> BatchwrightError:
    return BatchwrightError(
        f"{place}: these rows have labels that do not occur in training: {labels.named(unseen)}. "
        f"The model's labels are: {labels.named(known) or 'none, since it has no trained head'}.",
        "Correct them, add training rows that have them, or pass --bad-rows skip to leave such rows out.",
    )


def _check_vocabulary(lines: pa.RecordBatch, info: ModelInfo, recipe: Recipe) -> None:
    sizes = {"input_ids": info.vocabulary_size}
    if recipe.objective in ("seq2seq", "masked"):
        sizes["labels"] = getattr(info.config, "decoder_vocab_size", None) or info.vocabulary_size
    for name, size in sizes.items():
        ids = lines[name].values
        if size is None or pc.max(ids).as_py() < size:
            continue
        position = pc.index(pc.greater_equal(ids, size), True).as_py()
        line = lines.slice(lines[name].value_parent_indices()[position].as_py(), 1).to_pylist()[0]
        token = ids[position].as_py()
        raise BatchwrightError(
            f"{line['place_source']}, {line['place_unit']} {line['place_number']}: the token "
            f"{info.tokenizer.convert_ids_to_tokens(token)!r} has id {token}, "
            f"but {info.name} has embeddings for only {size} tokens.",
            "Use the model's own tokenizer. If you added tokens, call model.resize_token_embeddings(len(tokenizer)) "
            "and save both.",
        )
