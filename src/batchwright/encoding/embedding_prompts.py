"""The words that an embedding model gets before a query, and before a document.

They become the objective's prompts, whoever gave them. So negatives get them too, and the saved folder declares them.
"""

import re
from dataclasses import replace
from pathlib import Path

from batchwright.data import names
from batchwright.data.meaning import Columns
from batchwright.data.records import Piece
from batchwright.data.templates import Template
from batchwright.model.multimodal import file_of
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Objective
from batchwright.objectives.embed import POSITIVE, QUERY
from batchwright.options import DataOptions
from batchwright.run_files import CARD

_QUOTED_IN_A_CARD = {
    QUERY: re.compile(r"""["'`]([a-z_]*query: )"""),
    POSITIVE: re.compile(r"""["'`]([a-z_]*(?:passage|document): )"""),
}
_TEXTS = {QUERY: "a query", POSITIVE: "a document"}


def side_of_input(columns: Columns) -> str:
    """Say whether the input is a query, or one of the columns of documents."""
    fields = columns.inputs[0].fields
    if columns.target is None:
        return POSITIVE if names.find(fields, *names.POSITIVES) else QUERY
    documents = [columns.target.fields, *((column,) for column in columns.beside_target.values())]
    return POSITIVE if fields in documents else QUERY


def with_prompts(
    source: ModelSource, objective: Objective, columns: Columns, options: DataOptions
) -> tuple[Objective, Columns]:
    """Move the words that open a template into the prompts. With no template, the model's card may have some."""
    given = {}
    if side_of_input(columns) == QUERY:
        given[QUERY], query = _opening_and_rest(columns.inputs[0])
        columns = replace(columns, inputs=(query,))
    if columns.target is not None:
        given[POSITIVE], document = _opening_and_rest(columns.target)
        columns = replace(columns, target=document)
    prompts = {side: words for side, words in given.items() if words}
    notices = [
        f"{_TEXTS[side].capitalize()} starts with {words!r}, in place of the model's own {objective.prompt(side)!r}."
        for side, words in prompts.items()
        if objective.prompt(side) not in ("", words)
    ]
    typed = {QUERY: "".join(options.input), POSITIVE: options.target or ""}
    if source.record is None and not any(map(objective.prompt, _TEXTS)):
        for side, words in _prompts_in_card(source).items():
            if "{" not in typed[side]:
                prompts[side] = words
                notices.append(f"As in the card of {source.name}, {_TEXTS[side]} starts with {words!r}.")
    return objective.with_prompts(prompts), replace(columns, notices=(*columns.notices, *notices))


def _opening_and_rest(template: Template) -> tuple[str, Template]:
    first, *rest = template.parts
    return (first.text, replace(template, parts=tuple(rest))) if isinstance(first, Piece) else ("", template)


def _prompts_in_card(source: ModelSource) -> dict[str, str]:
    """Models that are older than the file for prompts name theirs only there. It must quote one for each side."""
    files = (file_of(home, CARD, revision) for home, revision in source.homes.items())
    file = next(filter(None, files), None)
    card = Path(file).read_text(encoding="utf-8", errors="replace") if file else ""
    found = {side: match[1] for side, pattern in _QUOTED_IN_A_CARD.items() if (match := pattern.search(card))}
    return found if len(found) == len(_QUOTED_IN_A_CARD) else {}
