"""What is particular to the columns of conversations."""

from batchwright.data import conversations, names, profiles
from batchwright.data.columns import Columns
from batchwright.data.profiles import ColumnProfile
from batchwright.data.rows import Table
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.shell import option


def extras(table: Table, columns: Columns) -> dict[str, str]:
    """The columns that add to a conversation."""
    used = {names.plain(path) for text in (*columns.inputs, columns.target) if text for path in text.fields}
    found = {role: names.find(table.columns, *known) for role, known in names.EXTRAS.items()}
    holder = columns.inputs[0].fields[0].rpartition(".")[0]  # OpenAI's preference rows keep both under "input"
    if holder and not found["tools"] and profiles.profile(table, f"{holder}.tools").values:
        found["tools"] = f"{holder}.tools"
    return {role: column for role, column in found.items() if column and names.plain(column) not in used}


def conversation_column(table: Table, inputs: tuple[Template, ...]) -> ColumnProfile | None:
    """Where the input is one column, and it holds messages."""
    column = profiles.profile(table, inputs[0]) if len(inputs) == 1 and inputs[0].field else None
    return column if column and column.kind in profiles.MESSAGES else None


def cannot_read_conversations(task: str, path: str) -> BatchwrightError:
    cure = f"Drop --task, or name one message's text, as in {option('--input', f'{path}.0.content')}."
    return BatchwrightError(f"The task {task} cannot read the conversations in {path!r}.", cure)


def opens_with_a_prompt(table: Table, path: str) -> bool:
    return any(conversations.role_at(value, 0) in ("system", "user") for value in profiles.profile(table, path).values)
