"""DATA to its splits: the first is learned from, the next is evaluated on, and none is ever merged with another."""

import dataclasses
import os
from functools import partial
from itertools import islice
from typing import Any

from batchwright.data import names, objects
from batchwright.data.files import Reading
from batchwright.data.locations import read_location
from batchwright.data.rows import UNSPLIT, BadRow, Parts, Rows, Splits, Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.options.data import DataOptions


def open_splits(data: Any, options: DataOptions) -> Splits:
    reading = _reading(options)
    parts = _read(data, "the data", reading)
    split = _main_split(parts, options.split)
    main, held_out, following = parts[split], None, None
    if options.eval_data is not None:
        held_out = _read_eval(options.eval_data, data, dataclasses.replace(reading, expected=main.columns))
    elif (options.split is None or names.split_in(split) == "train") and (following := _eval_split(parts, split)):
        held_out = parts[following]
        if others := [name for name in parts if name not in (split, following)]:
            notice = f"The split {following!r} is the one for evaluation; not read: {', '.join(others)}."
            main = dataclasses.replace(main, notices=(*main.notices, notice))
    if held_out is not None:
        held_out = held_out.lined_up_with(main)
        own_notices = tuple(notice for notice in held_out.notices if notice not in main.notices)
        held_out = _first_rows(dataclasses.replace(held_out, notices=own_notices), options.max_rows)
    return Splits(_first_rows(main, options.max_rows), held_out, following or "")


def _reading(options: DataOptions) -> Reading:
    sources = [*options.input, *([] if options.target is None else [options.target])]
    return Reading(
        records=options.records,
        subset=options.subset,
        encoding=options.encoding,
        first_row=options.first_row,
        by_line=options.task not in (None, "text"),
        expected=tuple(path for source in sources for path in Template.parse(source, ()).fields),
    )


def _is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _read(data: Any, name: str, reading: Reading) -> Parts:
    if isinstance(data, list | tuple) and data and _is_location(data[0]) and os.path.isfile(data[0]):  # noqa: PTH113
        raise BatchwrightError(f"{name.capitalize()} is a list of files.", "Give their folder, or a glob.")
    parts = read_location(os.fspath(data), reading) if _is_location(data) else objects.read_object(data, name, reading)
    return _by_split_column(parts[UNSPLIT]) if UNSPLIT in parts else parts


def _read_eval(data: Any, training_data: Any, reading: Reading) -> Table:
    """--subset chose among the training data, so it only counts here where both are the same place."""
    if not (_is_location(data) and _is_location(training_data) and os.fspath(data) == os.fspath(training_data)):
        reading = dataclasses.replace(reading, subset=None)
    parts = _read(data, "the eval data", reading)
    return parts[_eval_split(parts, "train") or _main_split(parts, None)]


def _by_split_column(table: Table) -> Parts:
    """One table may hold several splits, told apart by a column."""
    column = names.find(table.columns, "split", "set", "partition")
    if column is None or not table.sample or not all(_split_of(row.values.get(column)) for row in table.sample):
        return {UNSPLIT: table}
    found = dict.fromkeys(_split_of(row.values.get(column)) for row in table if not isinstance(row, BadRow))
    splits = [split for split in found if split is not None]
    if len(splits) == 1:
        return {UNSPLIT: table}
    return {
        split: dataclasses.replace(
            table,
            read=partial(_rows_of_split, table, column, split, split == splits[0]),
            reading=(*table.reading, column, split),
            notices=(*table.notices, f"{table.name}: column {column!r} divides the rows into {', '.join(splits)}."),
        )
        for split in splits
    }


def _split_of(value: Any) -> str | None:
    return names.split_named(value) if isinstance(value, str) else None


def _rows_of_split(table: Table, column: str, split: str, with_bad_rows: bool) -> Rows:
    for row in table:
        if not isinstance(row, BadRow) and _split_of(row.values.get(column)) is None:
            row = BadRow(row.place, "the row names no split", "Write train, validation or test.", column)
        if with_bad_rows if isinstance(row, BadRow) else _split_of(row.values[column]) == split:
            yield row


def _main_split(parts: Parts, wanted: str | None) -> str:
    cure = "Pass one of: " + ", ".join(f"--split {name}" for name in parts)
    if wanted is None:
        for split in names.SPLITS:
            found = [name for name in parts if name == split] or [n for n in parts if names.split_in(n) == split]
            if len(found) == 1:
                return found[0]
            if found:
                break
        if len(parts) > 1:
            raise BatchwrightError("It is not clear which split to read.", cure)
        return next(iter(parts))
    if UNSPLIT in parts:
        if names.split_named(wanted) in ("train", names.split_in(os.path.basename(parts[UNSPLIT].name)) or "train"):  # noqa: PTH119
            return UNSPLIT
        raise BatchwrightError(f"{parts[UNSPLIT].name} has no splits, so none named {wanted!r}.", "Drop --split.")
    if (name := names.find(parts, wanted, names.split_named(wanted) or wanted)) is None:
        slices = " To read only the first rows, pass --max-rows." if "[" in wanted else ""
        raise BatchwrightError(f"The data has no split {wanted!r}.", f"{cure}.{slices}")
    return name


def _eval_split(parts: Parts, main: str) -> str | None:
    others = sorted((name for name in parts if name != main), key=lambda name: names.split_named(name) is None)
    return next((name for split in names.SPLITS[1:] for name in others if names.split_in(name) == split), None)


def _first_rows(table: Table, count: int | None) -> Table:
    if count is None:
        return table
    return dataclasses.replace(table, read=lambda: islice(table, count), reading=(*table.reading, count))
