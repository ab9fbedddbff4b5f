"""Decide which columns mean what, and which task they call for.

Options come first, then the usual names, then what the values look like. Where two readings are left, the user is
shown the columns and the options that would settle it.
"""

import dataclasses
from collections import Counter
from typing import Any

from batchwright.data import chat_columns, labels, names, profiles
from batchwright.data.guessing import Family, Guesser
from batchwright.data.meaning import Columns, target_value
from batchwright.data.rows import ANY_COLUMN, BadRow, Row, Table
from batchwright.data.templates import Template, column_of
from batchwright.data.values import BadValue, as_label, is_blank, shown, unpacked
from batchwright.errors import BatchwrightError
from batchwright.options.data import DataOptions, TaskName

__all__ = ["Columns", "Family", "choose_columns"]

_MOST_SPELLINGS = 20_000  # keeps memory flat when a target column holds numbers


def choose_columns(table: Table, options: DataOptions, family: Family, *, need_target: bool = True) -> Columns:
    _require_rows(table)
    if not options.input:
        _refuse_other_tables(table)
    if len(options.input) > 2:
        cure = 'Give one, or two for a sentence pair. A template joins more: --input "{a}\\n{b}\\n{c}".'
        raise BatchwrightError(f"--input is given {len(options.input)} times.", cure)
    inputs = tuple(Template.parse(source, table.columns) for source in options.input)
    target = None if options.target is None else Template.parse(options.target, table.columns)
    for template in (*inputs, *([target] if target and need_target else [])):
        profiles.require_fields(table, template)
    guesser = Guesser(table, options, family, inputs, target, need_target)
    columns = chat_columns.recognise(guesser) or _plain_columns(guesser)
    _refuse_misfits(columns, options, family)
    return dataclasses.replace(columns, notices=(*guesser.notices, *columns.notices, *_unused(guesser, columns)))


def _require_rows(table: Table) -> None:
    if table.sample and table.columns:
        return
    first = next(iter(table), None)
    if isinstance(first, BadRow):
        raise first.as_error()
    raise BatchwrightError(f"{table.name} has no rows.", "Give data with at least one row.")


def _refuse_other_tables(table: Table) -> None:
    if len(table.columns) > profiles.MOST_COLUMNS:
        cause = f"{table.name} has {len(table.columns):,} columns, too many to be a table of examples."
        raise BatchwrightError(cause, "If it is one, name the columns with --input and --target.")
    if names.find(table.columns, "input_ids"):
        cure = "Give the text that it was made from; if a column still holds that, name it with --input."
        raise BatchwrightError(f"{table.name} is already tokenized.", cure)


def _plain_columns(guesser: Guesser) -> Columns:
    target = guesser.target()
    task = guesser.options.task or guesser.task_from_shape(target)
    spellings: Counter[str] = Counter()
    if target is not None and task not in ("generate", "text"):
        spellings = _spellings(guesser.table, target)
    if task is None:
        assert target is not None
        task = _task_from_values(guesser, target, spellings)
    columns = Columns(task=task, inputs=guesser.inputs(task, target), target=target)
    if guesser.options.as_chat:
        return dataclasses.replace(columns, conversational=True, extras=chat_columns.extras(guesser, columns))
    if task == "multilabel" and guesser.options.task is None and labels.are_fractions(spellings):
        cure = f'One number is learned for each row. Choose it, as in --target "{{{target}.0}}".'
        raise BatchwrightError(f"In {guesser.table.name}, column {str(target)!r} holds lists of numbers.", cure)
    if task == "multilabel" and target is not None and (flags := _flag_names(guesser.table, target)):
        return dataclasses.replace(columns, label_flags=True, label_names=flags)
    return _with_spelling(columns, guesser.table, spellings) if spellings else columns


def _flag_names(table: Table, target: Template) -> tuple[str, ...]:
    """The labels, where a row gives a 0 or a 1 for each of them."""
    columns = [profiles.profile(table, path) for path in target.fields]
    if len(columns) > 1:
        return target.fields if all(column.holds_flags for column in columns) else ()
    count = labels.flag_count(columns[0].values)
    given = table.label_names.get(ANY_COLUMN, ())
    return given if len(given) == count else tuple(map(str, range(count)))


def _spellings(table: Table, target: Template) -> Counter[str]:
    """How often each target value occurs in the whole table. The first rows would mislead: files are often sorted."""
    counts: Counter[str] = Counter()
    for row in table:
        if not isinstance(row, Row):
            continue
        try:
            value = unpacked(target_value(target, row.values))
            items: list[Any] = value if isinstance(value, list) else [value]
            for item in items:
                if not is_blank(item):
                    counts[as_label(item)] += 1
        except BadValue:
            continue  # it is reported, with its place, when the row is encoded
        if len(counts) >= _MOST_SPELLINGS:
            break
    return counts


def _task_from_values(guesser: Guesser, target: Template, spellings: Counter[str]) -> TaskName:
    table, column = guesser.table, target.fields[0]
    if not spellings or column_of(column, table.label_names):
        return "classify"
    tasks = labels.possible_tasks(column.rpartition(".")[2], spellings, decimal_comma=table.decimal_comma)
    if "multilabel" in tasks and ANY_COLUMN in table.label_names:  # "8,20" beside a list of names is two ids
        return "multilabel"
    if len(tasks) > 1:
        examples = ", ".join(map(shown, sorted(spellings, key=lambda text: "," not in text)[:4]))
        cause = f"In {table.name}, the values of column {column!r} ({examples}) fit more than one task."
        raise BatchwrightError(cause, f"Pass {' or '.join(f'--task {task}' for task in tasks)}.")
    return tasks[0]


def _with_spelling(columns: Columns, table: Table, spellings: Counter[str]) -> Columns:
    assert columns.target is not None
    if columns.task == "regress":
        mark = labels.decimal_mark_of(spellings)
        if mark is None and table.decimal_comma and not any("." in text for text in spellings):
            mark = ","
        said = mark == "," and any("," in text for text in spellings)
        notice = f"Commas in column {str(columns.target)!r} are read as decimal marks."
        return dataclasses.replace(columns, decimal_mark=mark, notices=(notice,) if said else ())
    separator = labels.separator_of(spellings)
    found = list(spellings)
    if columns.task == "multilabel":
        found = [label for text in spellings for label in labels.several(text, separator)]
    label_names = table.label_names.get(column_of(columns.target.fields[0], table.label_names) or ANY_COLUMN, ())
    if not all(label.strip().lstrip("-").isdecimal() for label in found):
        label_names = ()
    notices = tuple(labels.near_duplicates(found))
    return dataclasses.replace(columns, label_separator=separator, label_names=label_names, notices=notices)


def _refuse_misfits(columns: Columns, options: DataOptions, family: Family) -> None:
    task = columns.task
    if task == "generate" and family == "encoder":
        cure = "Use a causal or seq2seq model. To learn labels or numbers, name them with --target and --task."
        raise BatchwrightError(f"An encoder cannot generate text, as these columns ask ({columns.describe()}).", cure)
    if options.as_chat and task != "generate":
        raise BatchwrightError(f"--as-chat does not go with the task {task}.", "Drop it, or pass --task generate.")
    if task == "text" and columns.target is not None:
        cure = 'Drop --target. To learn several columns as one text, pass --input "{a}\\n{b}".'
        raise BatchwrightError("The task text learns the whole input, and takes no target.", cure)
    if len(columns.inputs) == 2 and task in ("generate", "text", "tag"):
        template = "\\n".join(f"{{{text}}}" if text.field else str(text) for text in columns.inputs)
        raise BatchwrightError(f"The task {task} takes one input, not a pair.", f'Join them: --input "{template}"')
    if task == "tag" and columns.inputs[0].field is None:
        raise BatchwrightError("The task tag takes a column of words, not a template.", "Pass --input COLUMN.")
    if columns.target in columns.inputs:
        cure = "Name another column. To learn a text as a whole, pass --task text."
        raise BatchwrightError(f"{columns.target} is both the input and the target.", cure)


def _unused(guesser: Guesser, columns: Columns) -> list[str]:
    """Text that detection left out may have been meant for the model."""
    if guesser.options.input:
        return []
    templates = (*columns.inputs, *([columns.target] if columns.target else []))
    used = {path for template in templates for path in template.fields} | set(columns.extras.values())
    used = {names.plain(path) for path in used}
    left = [found.path for found in guesser.columns if found.kind == "text" and names.plain(found.path) not in used]
    if not left:
        return []
    return [f"Text in {', '.join(map(repr, left[:8]))} is not used. A template in --input can bring it in."]
