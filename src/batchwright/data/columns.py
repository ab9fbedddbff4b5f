"""Decide which columns mean what, and which task they call for.

Options come first, then the usual names, then what the values look like. Where two readings are left, the user is
shown the columns and the options that would settle it.
"""

import dataclasses
from collections import Counter
from typing import Any

from batchwright.data import chat_columns, labels, names, profiles
from batchwright.data.guessing import Guesser
from batchwright.data.meaning import Columns, target_value
from batchwright.data.rows import ANY_COLUMN, BadRow, Row, Table
from batchwright.data.templates import Template, column_of
from batchwright.data.values import BadValue, as_label, is_blank, shown, unpacked
from batchwright.errors import BatchwrightError
from batchwright.objectives import usual_task
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions

_MOST_SPELLINGS = 20_000  # keeps memory flat when a target column holds numbers


def choose_columns(
    table: Table, options: DataOptions, family: Family, *, need_target: bool = True, inputs: tuple[Template, ...] = ()
) -> Columns:
    """`inputs` stand in for --input."""
    require_rows(table)
    if not (inputs := inputs or given_inputs(table, options)):
        _refuse_other_tables(table)
    target = given_target(table, options)
    for template in (*inputs, *([target] if target and need_target else [])):
        profiles.require_fields(table, template)
    guesser = Guesser(table, options, family, inputs, target, need_target)
    columns = chat_columns.recognise(guesser) or _plain_columns(guesser)
    refuse_misfits(columns, options, family)
    return dataclasses.replace(columns, notices=(*guesser.notices, *columns.notices, *_unused(guesser, columns)))


def given_inputs(table: Table, options: DataOptions) -> tuple[Template, ...]:
    if len(options.input) > 2:
        cure = 'Give one, or two for a sentence pair. A template joins more: --input "{a}\\n{b}\\n{c}".'
        raise BatchwrightError(f"--input is given {len(options.input)} times.", cure)
    return tuple(Template.parse(source, table.columns) for source in options.input)


def given_target(table: Table, options: DataOptions) -> Template | None:
    return None if options.target is None else Template.parse(options.target, table.columns)


def with_spelling_of(table: Table, columns: Columns) -> Columns:
    """The same meaning, with this table's way of writing labels and numbers."""
    assert columns.target is not None
    bare = Columns(task=columns.task, inputs=columns.inputs, target=columns.target)
    return _with_spelling(bare, table, _spellings(table, columns.target))


def require_rows(table: Table) -> None:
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
    kind = guesser.asked or guesser.kind_from_shape(target)
    spellings: Counter[str] = Counter()
    if target is not None and not (kind and kind.is_text):
        spellings = _spellings(guesser.table, target)
    if kind is None:
        assert target is not None
        kind = _kind_from_values(guesser, target, spellings)
    columns = Columns(task=guesser.options.task or usual_task(kind), inputs=guesser.inputs(kind, target), target=target)
    if guesser.options.as_chat:
        return dataclasses.replace(columns, conversational=True, extras=chat_columns.extras(guesser.table, columns))
    if kind is TargetKind.CLASSES and guesser.asked is None and labels.are_fractions(spellings):
        cure = f'One number is learned for each row. Choose it, as in --target "{{{target}.0}}".'
        raise BatchwrightError(f"In {guesser.table.name}, column {str(target)!r} holds lists of numbers.", cure)
    return columns if target is None else _with_spelling(columns, guesser.table, spellings)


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


def _kind_from_values(guesser: Guesser, target: Template, spellings: Counter[str]) -> TargetKind:
    table, column = guesser.table, target.fields[0]
    if not spellings or column_of(column, table.label_names):
        return TargetKind.CLASS
    kinds = labels.possible_kinds(column.rpartition(".")[2], spellings, decimal_comma=table.decimal_comma)
    if TargetKind.CLASSES in kinds and ANY_COLUMN in table.label_names:  # "8,20" beside a list of names is two ids
        return TargetKind.CLASSES
    if len(kinds) > 1:
        examples = ", ".join(map(shown, sorted(spellings, key=lambda text: "," not in text)[:4]))
        cause = f"In {table.name}, the values of column {column!r} ({examples}) fit more than one task."
        raise BatchwrightError(cause, f"Pass {' or '.join(f'--task {usual_task(kind)}' for kind in kinds)}.")
    return kinds[0]


def _with_spelling(columns: Columns, table: Table, spellings: Counter[str]) -> Columns:
    assert columns.target is not None
    if columns.target_kind is TargetKind.CLASSES and (flags := _flag_names(table, columns.target)):
        return dataclasses.replace(columns, label_flags=True, label_names=flags)
    if not spellings:
        return columns
    if columns.target_kind is TargetKind.NUMBER:
        mark = labels.decimal_mark_of(spellings)
        if mark is None and table.decimal_comma and not any("." in text for text in spellings):
            mark = ","
        said = mark == "," and any("," in text for text in spellings)
        notice = f"Commas in column {str(columns.target)!r} are read as decimal marks."
        return dataclasses.replace(columns, decimal_mark=mark, notices=(notice,) if said else ())
    separator = labels.separator_of(spellings)
    found = list(spellings)
    if columns.target_kind is TargetKind.CLASSES:
        found = [label for text in spellings for label in labels.several(text, separator)]
    label_names = table.label_names.get(column_of(columns.target.fields[0], table.label_names) or ANY_COLUMN, ())
    if not all(label.strip().lstrip("-").isdecimal() for label in found):
        label_names = ()
    notices = tuple(labels.near_duplicates(found))
    return dataclasses.replace(columns, label_separator=separator, label_names=label_names, notices=notices)


def refuse_misfits(columns: Columns, options: DataOptions, family: Family) -> None:
    task, kind = columns.task, columns.target_kind
    if kind is TargetKind.ANSWER and family == Family.ENCODER:
        cure = "Use a causal or seq2seq model. To learn labels or numbers, name them with --target and --task."
        raise BatchwrightError(f"An encoder cannot generate text, as these columns ask ({columns.describe()}).", cure)
    if options.as_chat and kind is not TargetKind.ANSWER:
        raise BatchwrightError(f"--as-chat does not go with the task {task}.", "Drop it, or pass --task generate.")
    if kind is TargetKind.WHOLE_TEXT and columns.target is not None:
        cure = 'Drop --target. To learn several columns as one text, pass --input "{a}\\n{b}".'
        raise BatchwrightError("The task text learns the whole input, and takes no target.", cure)
    if len(columns.inputs) == 2 and kind in (TargetKind.ANSWER, TargetKind.WHOLE_TEXT, TargetKind.TAGS):
        template = "\\n".join(f"{{{text}}}" if text.field else str(text) for text in columns.inputs)
        raise BatchwrightError(f"The task {task} takes one input, not a pair.", f'Join them: --input "{template}"')
    if kind is TargetKind.TAGS and columns.inputs[0].field is None:
        raise BatchwrightError("The task tag takes a column of words, not a template.", "Pass --input COLUMN.")
    if columns.target in columns.inputs:
        cure = "Name another column. To learn a text as a whole, pass --task text."
        raise BatchwrightError(f"{columns.target} is both the input and the target.", cure)


def _unused(guesser: Guesser, columns: Columns) -> list[str]:
    """Text that detection left out may have been meant for the model."""
    if guesser.given_inputs:
        return []
    templates = (*columns.inputs, *([columns.target] if columns.target else []))
    used = {path for template in templates for path in template.fields} | set(columns.extras.values())
    used = {names.plain(path) for path in used}
    left = [found.path for found in guesser.columns if found.kind == "text" and names.plain(found.path) not in used]
    if not left:
        return []
    return [f"Text in {', '.join(map(repr, left[:8]))} is not used. A template in --input can bring it in."]
