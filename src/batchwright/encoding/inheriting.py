"""The columns of a stored run, bound to a table that it has not seen."""

from contextlib import suppress
from dataclasses import replace

from batchwright.data import chat_columns
from batchwright.data.columns import (
    choose_columns,
    given_inputs,
    given_target,
    refuse_misfits,
    require_rows,
    with_spelling_of,
)
from batchwright.data.meaning import Columns, Form
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.model.source import ModelSource
from batchwright.objectives.base import TargetKind
from batchwright.options import DataOptions
from batchwright.recipe import Recipe


def bound_columns(
    source: ModelSource, recipe: Recipe, table: Table, options: DataOptions, need_target: bool
) -> Columns:
    """The stored meaning, but for what belongs to a file: its way of writing chats, numbers and lists of labels."""
    stored = columns = recipe.columns
    inputs = _inputs(stored, table, options)
    if stored.conversational and not inputs and (chat := _own_chat(source, stored, table, options, need_target)):
        return chat
    if inputs or options.target or options.as_chat:
        columns = _with_changes(source, stored, table, options, inputs, need_target)
    else:
        _require_columns(stored, table, need_target)
    if need_target and not columns.target_kind.is_text:
        columns = with_spelling_of(table, columns)
        # Labels that were trained as bare ids stay ids, even where this file names them.
        if not set(columns.label_names) & set(recipe.labels):
            columns = replace(columns, label_names=stored.label_names)
    if _words(stored) and _words(columns) != _words(stored):
        notice = f"--input replaces the template that the model was trained with ({stored.describe()})."
        columns = replace(columns, notices=(*columns.notices, notice))
    return columns


def _inputs(stored: Columns, table: Table, options: DataOptions) -> tuple[Template, ...]:
    """A bare column, or the lines of a text file, fill the one field of the run's template and keep its words."""
    given, (template, *more) = given_inputs(table, options), stored.inputs
    if more or len(set(template.fields)) > 1:
        return given
    if not given and table.columns == ("text",) and not _has_columns(stored, table):
        given = (Template.of("text"),)
    if len(given) != 1 or any("{" in text for text in options.input):
        return given
    return (Template(tuple(given[0].fields[0] if isinstance(part, str) else part for part in template.parts)),)


def _with_changes(
    source: ModelSource,
    stored: Columns,
    table: Table,
    options: DataOptions,
    inputs: tuple[Template, ...],
    need_target: bool,
) -> Columns:
    """The stored columns, under --input, --target and --as-chat."""
    options = replace(options, task=stored.task, as_chat=options.as_chat or stored.conversational)
    form: Form = "instruction" if stored.form == "instruction" and not inputs else "plain"
    inputs, target = inputs or stored.inputs, given_target(table, options) or stored.target
    if target is None and stored.conversational:  # its answers were inside its conversations, so none is stored
        return choose_columns(table, options, source.family, need_target=need_target, inputs=inputs)
    require_rows(table)
    columns = replace(stored, inputs=inputs, target=target).for_table(table, need_target=need_target)
    if chat := chat_columns.conversation_column(table, inputs):
        if stored.target_kind is not TargetKind.ANSWER:
            raise chat_columns.cannot_read_conversations(stored.task, chat.path)
        form = "messages"
    extras = {role: name for role, name in stored.extras.items() if role == "input" and form == "instruction"}
    conversational = options.as_chat or form == "messages"
    extras |= chat_columns.extras(table, columns) if conversational else {}
    columns = replace(columns, form=form, conversational=conversational, extras=extras)
    refuse_misfits(columns, options, source.family)
    if len(inputs) != len(stored.inputs):
        kind, times = ("pairs", "twice") if len(stored.inputs) == 2 else ("single texts", "once")
        raise BatchwrightError(f"The model was trained on {kind} ({stored.describe()}).", f"Give --input {times}.")
    return columns


def _own_chat(
    source: ModelSource, stored: Columns, table: Table, options: DataOptions, need_target: bool
) -> Columns | None:
    """Conversations give the same tokens however a file spells them, and may bring system prompts or tools."""
    with suppress(BatchwrightError):
        found = choose_columns(table, options, source.family, need_target=need_target)
        if found.conversational and (found.inputs == stored.inputs or not _has_columns(stored, table)):
            return found if found.target or not stored.target else None
    return None


def _words(columns: Columns) -> list[str]:
    return [part.text for template in columns.inputs for part in template.parts if not isinstance(part, str)]


def _has_columns(columns: Columns, table: Table) -> bool:
    try:
        return bool(columns.for_table(table))
    except BatchwrightError:
        return False


def _require_columns(stored: Columns, table: Table, need_target: bool) -> None:
    if not table.sample:
        raise BatchwrightError(f"{table.name} has no readable rows.", "Give data with at least one row.")
    try:
        stored.for_table(table, need_target=need_target)
    except BatchwrightError as absent:
        cure = f"The model was trained on {stored.describe()}. Rename the column, or pass --input or --target."
        raise BatchwrightError(absent.cause, cure) from absent
