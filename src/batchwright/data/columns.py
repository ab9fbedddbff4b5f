"""Decide which columns mean what, and which task they call for.

A schema is matched, its sense is checked, and every other column is accounted for. Where no schema fits, or the one
that does makes no sense, the user is shown the columns and options that were tried.
"""

from dataclasses import replace

from batchwright.data import account, chat_columns, sense, suggestions
from batchwright.data.matching import detection, read_columns
from batchwright.data.meaning import Columns
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions


def choose_columns(
    table: Table, options: DataOptions, family: Family, *, need_target: bool = True, inputs: tuple[Template, ...] = ()
) -> Columns:
    """`inputs` stand in for --input."""
    rows = detection(table, options, family, need_target, inputs)
    chat_columns.refuse_other_chats(rows)
    if (columns := read_columns(rows)) is None:
        known = rows.target or rows.asked is TargetKind.WHOLE_TEXT or not need_target
        only_target = rows.inputs or len(rows.columns) == 1 or len(table.columns) == 1
        side = "input" if known else "target" if only_target else "input, and which the target,"
        raise suggestions.refusal(rows, f"It is not clear which column is the {side} in {table.name}.")
    notices = []
    for doubt in sense.doubts(rows, columns):
        insisting: suggestions.Changes = {"task": columns.task}
        if columns.target_kind is not TargetKind.WHOLE_TEXT:
            insisting |= {"input": tuple(map(str, columns.inputs))}
        meant = options.task is not None and (bool(rows.inputs) or "input" not in insisting)
        if doubt.stops and not (meant or (rows.inputs and rows.target)):
            sound = sense.first_records(rows, columns)[0]
            cause = f"In {table.name}, {doubt.problem}."
            raise suggestions.refusal(rows, cause, doubt.cure, insisting=insisting if sound else None)
        notices.append(f"In {table.name}, {doubt.problem}. {doubt.cure}")
    return replace(columns, notices=(*columns.notices, *notices, *account.unused_columns(rows, columns)))
