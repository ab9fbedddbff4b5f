"""The columns that the options name, and the refusal of options and tables that cannot work."""

from batchwright.data import names, profiles
from batchwright.data.meaning import Columns
from batchwright.data.rows import BadRow, Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.objectives.base import Family, TargetKind
from batchwright.options import DataOptions
from batchwright.shell import option


def given_inputs(table: Table, options: DataOptions) -> tuple[Template, ...]:
    if len(options.input) > 2:
        cure = 'Give one, or two for a sentence pair. A template joins more: --input "{a}\\n{b}\\n{c}".'
        raise BatchwrightError(f"--input is given {len(options.input)} times.", cure)
    return tuple(Template.parse(source, table.columns) for source in options.input)


def given_target(table: Table, options: DataOptions) -> Template | None:
    return None if options.target is None else Template.parse(options.target, table.columns)


def require_rows(table: Table) -> None:
    if table.sample and table.columns:
        return
    first = next(iter(table), None)
    if isinstance(first, BadRow):
        raise first.as_error()
    raise BatchwrightError(f"{table.name} has no rows.", "Give data with at least one row.")


def refuse_other_tables(table: Table) -> None:
    if len(table.columns) > profiles.MOST_COLUMNS:
        cause = f"{table.name} has {len(table.columns):,} columns, too many to be a table of examples."
        raise BatchwrightError(cause, "If it is one, name the columns with --input and --target.")
    if names.find(table.columns, "input_ids"):
        cure = "Give the text that it was made from; if a column still holds that, name it with --input."
        raise BatchwrightError(f"{table.name} is already tokenized.", cure)


def refuse_misfits(columns: Columns, options: DataOptions, family: Family) -> None:
    task, kind = columns.task, columns.target_kind
    chat_option = "--as-chat" if options.system is None else "--system"
    if options.as_chat and family == Family.ENCODER:
        raise BatchwrightError(f"{chat_option} is for chats, and an encoder has none.", "Drop it.")
    if kind is TargetKind.ANSWER and family == Family.ENCODER:
        cure = (
            "Use a causal or seq2seq model. To learn labels or numbers, name them with --target and --task. To learn "
            "vectors by which one text finds the other, pass --task embed."
        )
        raise BatchwrightError(f"An encoder cannot generate text, as these columns ask ({columns.describe()}).", cure)
    if options.as_chat and kind is not TargetKind.ANSWER:
        raise BatchwrightError(f"{chat_option} does not go with the task {task}.", "Drop it, or pass --task generate.")
    if kind is TargetKind.WHOLE_TEXT and columns.target is not None:
        cure = 'Drop --target. To learn several columns as one text, pass --input "{a}\\n{b}".'
        raise BatchwrightError("The task text learns the whole input, and takes no target.", cure)
    if len(columns.inputs) == 2 and kind in (
        TargetKind.ANSWER,
        TargetKind.WHOLE_TEXT,
        TargetKind.TAGS,
        TargetKind.MATCH,
    ):
        template = "\\n".join(f"{{{text}}}" if text.field else str(text) for text in columns.inputs)
        raise BatchwrightError(
            f"The task {task} takes one input, not a pair.", f"Join them: {option('--input', template)}"
        )
    if kind is TargetKind.SPAN and len(columns.inputs) != 2:
        raise BatchwrightError(f"The task {task} takes a question and a passage.", "Give --input twice, in that order.")
    if kind is TargetKind.TAGS and columns.inputs[0].field is None:
        raise BatchwrightError("The task tag takes a column of words, not a template.", "Pass --input COLUMN.")
    if columns.target in columns.inputs:
        cure = "Name another column. To learn a text as a whole, pass --task text."
        raise BatchwrightError(f"{columns.target} is both the input and the target.", cure)
