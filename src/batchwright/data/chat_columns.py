"""Recognise the columns of conversations and instruction rows, and refuse preference data."""

import dataclasses

from batchwright.data import conversations, names, profiles
from batchwright.data.guessing import Guesser, named
from batchwright.data.meaning import Columns
from batchwright.data.profiles import ColumnProfile
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.objectives import usual_task
from batchwright.objectives.base import Family, TargetKind


def recognise(guesser: Guesser) -> Columns | None:
    """None where the columns are plain ones."""
    _refuse_preferences(guesser)
    _refuse_loose_messages(guesser)
    columns = _messages(guesser) or _instructions(guesser)
    if columns is None or not columns.conversational:
        return columns
    return dataclasses.replace(columns, extras=columns.extras | extras(guesser.table, columns))


def extras(table: Table, columns: Columns) -> dict[str, str]:
    """The columns that add to a conversation."""
    used = {names.plain(path) for text in (*columns.inputs, columns.target) if text for path in text.fields}
    found = {role: names.find(table.columns, *known) for role, known in names.EXTRAS.items()}
    return {role: column for role, column in found.items() if column and names.plain(column) not in used}


def conversation_column(table: Table, inputs: tuple[Template, ...]) -> ColumnProfile | None:
    """Where the input is one column, and it holds messages."""
    path = inputs[0].field if len(inputs) == 1 else None
    column = profiles.profile(table, path) if path else None
    return column if column and column.kind == "messages" else None


def cannot_read_conversations(task: str, path: str) -> BatchwrightError:
    cure = f'Drop --task, or name one message\'s text, as in --input "{{{path}.0.content}}".'
    return BatchwrightError(f"The task {task} cannot read the conversations in {path!r}.", cure)


def _refuse_preferences(guesser: Guesser) -> None:
    table = guesser.table
    if guesser.given_target is not None or not guesser.need_target:
        return
    asked_for = {names.plain(path) for template in guesser.given_inputs for path in template.fields}
    for pair in names.PREFERENCES:
        better, worse = (names.find(table.columns, name) for name in pair)
        if better and worse and pair[0] not in asked_for:
            prompt = named(guesser.columns, *names.MESSAGES, *names.INPUTS)
            options = f"--input {prompt.path} --target {better}" if prompt else f"--task text --input {better}"
            options = f"--input {better}" if _opens_with_a_prompt(guesser, better) else options
            raise BatchwrightError(
                f"{table.name} is preference data: it ranks {better!r} above {worse!r}."
                " Batchwright does supervised fine-tuning, not preference tuning such as DPO.",
                f"To learn the preferred answers alone, pass: {options}",
            )
    verdict = named(guesser.columns, "label", "kto_tag")
    answers = named(guesser.columns, "completion", *names.MESSAGES[:2])
    if verdict and answers and guesser.options.task is None and all(type(v) is bool for v in verdict.values):
        raise BatchwrightError(
            f"{table.name} is preference data: {verdict.path!r} marks each answer as wanted or unwanted.",
            "Keep the wanted rows only and drop that column; or pass --task classify to learn the marks.",
        )


def _refuse_loose_messages(guesser: Guesser) -> None:
    """Left to detection, these would train a classifier of who is speaking."""
    roles = {conversations.role_at([row.values], 0) for row in guesser.table.sample}
    if roles >= {"user", "assistant"} and guesser.given_target is None and guesser.asked is not TargetKind.WHOLE_TEXT:
        cure = 'Put each conversation in a row of its own: {"messages": [{"role": "user", "content": "…"}, …]}.'
        raise BatchwrightError(f"{guesser.table.name} has one message in each row.", cure)


def _roles(guesser: Guesser, column: str, position: int) -> set[str | None]:
    return {conversations.role_at(value, position) for value in profiles.profile(guesser.table, column).values}


def _opens_with_a_prompt(guesser: Guesser, column: str) -> bool:
    return bool(_roles(guesser, column, 0) & {"system", "user"})


def _messages(guesser: Guesser) -> Columns | None:
    target = guesser.given_target
    if guesser.given_inputs:
        if (source := conversation_column(guesser.table, guesser.given_inputs)) is None:
            return None
    else:
        if target and target.field and _opens_with_a_prompt(guesser, target.field):
            return Columns(task=usual_task(TargetKind.ANSWER), form="messages", conversational=True, inputs=(target,))
        lists = [column for column in guesser.free() if column.kind == "messages"]
        lists = [column for column in lists if not named([column], "history")]
        source = named(lists, *names.MESSAGES, *names.INPUTS) or named(guesser.free(), "messages", "conversations")
        labelled = guesser.asked not in (None, TargetKind.ANSWER) or target or guesser.family == Family.ENCODER
        if not lists and (source is None or labelled):  # a column of plain text may be called messages too
            return None
        if source is None and len(lists) > 1:
            raise guesser.unsure("which column holds the conversation", [f"--input {found.path}" for found in lists])
        source = source or lists[0]
        if named([source], *names.ANSWERS):  # a plain prompt, answered by messages
            inputs = guesser.inputs(TargetKind.ANSWER, Template.of(source.path))
            return Columns(
                task=usual_task(TargetKind.ANSWER), conversational=True, inputs=inputs, target=Template.of(source.path)
            )
    if guesser.asked not in (None, TargetKind.ANSWER):
        raise cannot_read_conversations(str(guesser.options.task), source.path)
    if target is None and (named([source], *names.INPUTS[:6]) or "assistant" not in _roles(guesser, source.path, -1)):
        answer = named(guesser.free(Template.of(source.path)), *names.ANSWERS)
        target = Template.of(answer.path) if answer else None
    inputs = (Template.of(source.path),)
    return Columns(
        task=usual_task(TargetKind.ANSWER), form="messages", conversational=True, inputs=inputs, target=target
    )


def _instructions(guesser: Guesser) -> Columns | None:
    table = guesser.table
    instruction = names.find(table.columns, "instruction")
    if instruction is None or guesser.given_inputs or guesser.asked not in (None, TargetKind.ANSWER):
        return None
    answer = names.find(table.columns, *names.ANSWERS)
    target = guesser.given_target or (Template.of(answer) if answer else None)
    if guesser.family == Family.ENCODER or (target is None and guesser.need_target):
        return None
    more = names.find(table.columns, "input", "context")
    return Columns(
        task=usual_task(TargetKind.ANSWER),
        form="instruction",
        conversational=guesser.family == Family.CAUSAL or guesser.options.as_chat,
        inputs=(Template.of(instruction),),
        target=target,
        extras={"input": more} if more else {},
    )
