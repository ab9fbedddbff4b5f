"""The recipe for new rows: the run's own, with the user's changes, or for any other model one made from the rows."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from batchwright.data.columns import Columns, choose_columns
from batchwright.data.records import Record
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.inference import rows
from batchwright.model_info import ModelInfo
from batchwright.options.data import DataOptions, TaskName
from batchwright.preparation.recipe import Recipe, has_labels, plan_recipe
from batchwright.tasks import labels


def head_task(info: ModelInfo) -> TaskName | None:
    """What the checkpoint's own head does, where it has one with labels."""
    if not info.head_labels:
        return None
    if any(name.endswith("TokenClassification") for name in info.config.architectures):
        return "tag"
    kind = getattr(info.config, "problem_type", None)
    if kind == "multi_label_classification":
        return "multilabel"
    return "regress" if kind == "regression" or len(info.head_labels) == 1 else "classify"


def recipe_for(
    info: ModelInfo, stored: Recipe | None, table: Table, options: DataOptions, *, need_target: bool
) -> Recipe:
    if stored is None or options.task not in (None, stored.columns.task):
        return _from_rows(info, table, options, need_target)
    options = dataclasses.replace(options, input=_inputs(stored.columns, table, options.input))
    columns = _columns(info, stored, table, options, need_target)
    recipe = dataclasses.replace(stored, columns=columns)
    if options.chat_template is not None or columns.conversational != stored.columns.conversational:
        given = _with_columns(options, columns)
        planned = plan_recipe(info, table, given, need_target=need_target)
        recipe = dataclasses.replace(recipe, stop_token_ids=planned.stop_token_ids)
        recipe = recipe.with_settings(chat_template=planned.chat_template)
    if options.max_length and info.hard_limit and options.max_length > info.hard_limit:
        raise BatchwrightError(
            f"--max-length is past the last position of {info.name}.", f"Give at most {info.hard_limit}."
        )
    lengths = {name: getattr(options, name) for name in ("max_length", "max_target_length")}
    return recipe.with_settings(**{name: length for name, length in lengths.items() if length})


def rows_of_text(texts: Sequence[str], templates: Sequence[Template], *, as_messages: bool) -> list[dict[str, Any]]:
    """One row, in which each text fills one of the templates' fields."""
    fields = list(dict.fromkeys(path for template in templates for path in template.fields))
    if len(texts) != len(fields):
        raise BatchwrightError(
            f"The input has the fields {', '.join(fields)}, and --text is given {len(texts)} time(s).",
            "Give --text once for each field, in that order.",
        )
    values: Sequence[Any] = [[{"role": "user", "content": texts[0]}]] if as_messages else texts
    return [dict(zip(fields, values, strict=True))]


def _from_rows(info: ModelInfo, table: Table, options: DataOptions, need_target: bool) -> Recipe:
    # Here the length of answers is a limit on generation, which plain text may have too.
    limit = None if options.task == "text" else options.max_target_length
    options = dataclasses.replace(options, task=options.task or head_task(info), max_target_length=limit)
    recipe = plan_recipe(info, table, options, need_target=need_target)
    if not need_target:
        return recipe
    read = (record for _, record in rows.read(table, recipe.columns, need_target=True) if isinstance(record, Record))
    if not has_labels(recipe.objective):
        return dataclasses.replace(recipe, settings=recipe.task(info).revised(next(rows.windows(read), [])))
    names = {name for record in read for name in record.labels or ()}
    if not recipe.labels:
        found = labels.ordered(names, (), recipe.columns.label_names, tags=recipe.objective == "tag")
        return recipe.with_settings(labels=found)
    ids = {str(index) for index in range(len(recipe.labels))}
    if not names & set(recipe.labels) and names <= ids:
        notice = f"The rows' labels are read as ids of the model's own: {labels.named(recipe.labels)}."
        notices = (*recipe.columns.notices, notice)
        columns = dataclasses.replace(recipe.columns, label_names=recipe.labels, notices=notices)
        return dataclasses.replace(recipe, columns=columns)
    return recipe


def _inputs(stored: Columns, table: Table, given: tuple[str, ...]) -> tuple[str, ...]:
    """A bare column, or the lines of a text file, fill the one field of the run's template and keep its words."""
    template, *more = stored.inputs
    if more or len(set(template.fields)) > 1:
        return given
    if not given and table.columns == ("text",) and not _has_columns(stored, table):
        given = table.columns
    if len(given) != 1 or "{" in given[0]:
        return given
    return (str(Template(tuple(given[0] if isinstance(part, str) else part for part in template.parts))),)


def _words(columns: Columns) -> list[str]:
    return [part.text for template in columns.inputs for part in template.parts if not isinstance(part, str)]


def _columns(info: ModelInfo, recipe: Recipe, table: Table, options: DataOptions, need_target: bool) -> Columns:
    """The stored meaning, but for what belongs to a file: its way of writing chats, numbers and lists of labels."""
    stored = recipe.columns
    if stored.conversational and not options.input and (chat := _own_chat(info, stored, table, options, need_target)):
        return chat
    if not (options.input or options.target or options.as_chat):
        _require_columns(stored, table, need_target)
        if not need_target or stored.task in ("generate", "text"):
            return stored
    found = choose_columns(table, _with_columns(options, stored), info.family, need_target=need_target)
    if len(found.inputs) != len(stored.inputs):
        kind, times = ("pairs", "twice") if len(stored.inputs) == 2 else ("single texts", "once")
        raise BatchwrightError(f"The model was trained on {kind} ({stored.describe()}).", f"Give --input {times}.")
    notices = found.notices
    if _words(stored) and _words(found) != _words(stored):
        notices += (f"--input replaces the template that the model was trained with ({stored.describe()}).",)
    # Labels that were trained as bare ids stay ids, even where this file names them.
    names = found.label_names if set(found.label_names) & set(recipe.labels) else stored.label_names
    return dataclasses.replace(found, label_names=names, notices=notices)


def _own_chat(
    info: ModelInfo, stored: Columns, table: Table, options: DataOptions, need_target: bool
) -> Columns | None:
    """Conversations give the same tokens however a file spells them, and may bring system prompts or tools."""
    with suppress(BatchwrightError):
        found = choose_columns(table, options, info.family, need_target=need_target)
        if found.conversational and (found.inputs == stored.inputs or not _has_columns(stored, table)):
            return found if found.target or not stored.target else None
    return None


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


def _with_columns(options: DataOptions, columns: Columns) -> DataOptions:
    """The options that would choose these columns, where the user gave none."""
    named_inputs = () if columns.form == "instruction" else tuple(map(str, columns.inputs))
    return dataclasses.replace(
        options,
        task=columns.task,
        input=options.input or named_inputs,
        target=options.target or (str(columns.target) if columns.target else None),
        as_chat=options.as_chat or columns.conversational,
    )
