"""Write the page of schemas: python -m batchwright.detection docs/schemas.md"""

import sys
from pathlib import Path

from batchwright.data.regrouping import REGROUPINGS
from batchwright.data.schemas import Role, Schema
from batchwright.detection.schemas import all_schemas
from batchwright.tasks import usual_task
from batchwright.tasks.answer_pairs import PAIRS, VERDICTS
from batchwright.writing import write_text

_OPENING = """# Schemas

A schema is a shape of [data](data.md) that Batchwright knows by name. The first one whose roles are all filled decides,
and the plan prints its name. Case and spaces in a column's name do not matter. `--input` and `--target` fill their
roles directly. `make docs` writes this page from the code.
"""
_REGROUPED = """## Rows that are regrouped first

A note says so. Regrouping stands aside if `--input` or `--target` names a field that it would remove.

| Read as | Effect |
|---|---|"""


def schemas_page() -> str:
    shapes = [f"| {shape.name} | {shape.effect} |" for shape in REGROUPINGS]
    return "\n".join([_OPENING, *map(_section, all_schemas()), _preferences(), _REGROUPED, *shapes, ""])


def _preferences() -> str:
    pairs = "; ".join(f"`{a}`, `{b}`" for a, b in PAIRS)
    verdicts = ", ".join(f"`{name}`" for name in VERDICTS)
    return (
        "## Preferences\n\nThese columns are set aside first, and a schema above then finds the prompt. See "
        f"[Preferences](preferences.md).\n\n| Role | Names |\n|---|---|\n| better and worse answer | {pairs} |\n"
        f"| thumbs up or down | {verdicts} |\n"
    )


def _section(schema: Schema) -> str:
    tasks = " or ".join(f"`{usual_task(kind).name}`" for kind in schema.learns)
    inputs = " and ".join(f"`{template}`".replace("\n", "\\n") for template in schema.templates)
    rows = [_row(name, role) for name, role in schema.roles.items()]
    more = [schema.beside.__doc__, ""] if schema.beside.__doc__ else []
    table = ["| Role | Names | Values | Failing a name |", "|---|---|---|---|", *rows]
    return "\n".join([f"## {schema.name.capitalize()}", "", f"Task: {tasks}. Input: {inputs}.", "", *table, "", *more])


def _row(name: str, role: Role) -> str:
    names = ", ".join(f"`{'… ' * role.last_word}{each}`" for each in dict.fromkeys(role.names))
    otherwise = role.otherwise.__doc__ if role.otherwise else ""
    return (
        f"| {name}{' (optional)' if role.optional else ''} | {names} | {', '.join(role.kinds) or 'any'} | {otherwise} |"
    )


if __name__ == "__main__":
    write_text(Path(sys.argv[1]), schemas_page())
