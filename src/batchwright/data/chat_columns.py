"""Recognise the columns of conversations and instruction rows, and refuse preference data."""

import dataclasses

from batchwright.data import names, profiles
from batchwright.data.guessing import Guesser, named
from batchwright.data.meaning import Columns
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError


def recognise(guesser: Guesser) -> Columns | None:
    """None where the columns are plain ones."""
    _refuse_preferences(guesser)
    columns = _messages(guesser) or _instructions(guesser)
    if columns is None or not columns.conversational:
        return columns
    return dataclasses.replace(columns, extras=columns.extras | extras(guesser, columns))


def extras(guesser: Guesser, columns: Columns) -> dict[str, str]:
    """The columns that add to a conversation. JSON rows may bring them at any point, so all are looked for."""
    table = guesser.table
    used = {names.plain(path) for text in (*columns.inputs, columns.target) if text for path in text.fields}
    wanted = {"system": names.SYSTEM, "tools": names.TOOLS, "history": ("history",)}
    found = {role: names.find(table.columns, *known) for role, known in wanted.items()}
    return {role: column for role, column in found.items() if column and names.plain(column) not in used}


def _refuse_preferences(guesser: Guesser) -> None:
    if guesser.given_target is not None or guesser.given_inputs:
        return
    table = guesser.table
    for pair in names.PREFERENCES:
        better, worse = (names.find(table.columns, name) for name in pair)
        if better and worse:
            prompt = named(guesser.columns, *names.MESSAGES, *names.INPUTS)
            whole = prompt is None or _opens_with_a_prompt(guesser, better)
            options = f"--input {better}" if whole or prompt is None else f"--input {prompt.path} --target {better}"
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


def _opens_with_a_prompt(guesser: Guesser, column: str) -> bool:
    roles = profiles.profile(guesser.table, f"{column}.0.role").values
    return bool(roles) and roles[0] in ("system", "user")


def _messages(guesser: Guesser) -> Columns | None:
    target = guesser.given_target
    if guesser.given_inputs:
        path = guesser.given_inputs[0].field
        source = profiles.profile(guesser.table, path) if path and len(guesser.given_inputs) == 1 else None
        if source is None or source.kind != "messages":
            return None
    else:
        if target and target.field and _opens_with_a_prompt(guesser, target.field):
            return Columns(task="generate", form="messages", conversational=True, inputs=(target,))
        lists = [column for column in guesser.free() if column.kind == "messages"]
        source = named(lists, *names.MESSAGES, *names.INPUTS) or named(guesser.free(), *names.MESSAGES[:2])
        if source is None and not lists:
            return None
        if source is None and len(lists) > 1:
            raise guesser.unsure("which column holds the conversation", [f"--input {found.path}" for found in lists])
        source = source or lists[0]
        if named([source], *names.ANSWERS):  # a plain prompt, answered by messages
            inputs = guesser.inputs("generate", Template.of(source.path))
            return Columns(task="generate", conversational=True, inputs=inputs, target=Template.of(source.path))
    if guesser.options.task not in (None, "generate"):
        cure = f'Drop --task, or name one message\'s text, as in --input "{{{source.path}.0.content}}".'
        raise BatchwrightError(
            f"The task {guesser.options.task} cannot read the conversations in {source.path!r}.", cure
        )
    last = profiles.profile(guesser.table, f"{source.path}.-1.role").values
    if target is None and (named([source], *names.INPUTS[:6]) or (last and "assistant" not in last)):
        answer = named(guesser.free(Template.of(source.path)), *names.ANSWERS)
        target = Template.of(answer.path) if answer else None
    inputs = (Template.of(source.path),)
    return Columns(task="generate", form="messages", conversational=True, inputs=inputs, target=target)


def _instructions(guesser: Guesser) -> Columns | None:
    table = guesser.table
    instruction = names.find(table.columns, "instruction")
    if instruction is None or guesser.given_inputs or guesser.options.task not in (None, "generate"):
        return None
    answer = names.find(table.columns, *names.ANSWERS)
    target = guesser.given_target or (Template.of(answer) if answer else None)
    if guesser.family == "encoder" or (target is None and guesser.need_target):
        return None
    more = names.find(table.columns, "input", "context")
    return Columns(
        task="generate",
        form="instruction",
        conversational=guesser.family == "causal" or guesser.options.as_chat,
        inputs=(Template.of(instruction),),
        target=target,
        extras={"input": more} if more else {},
    )
