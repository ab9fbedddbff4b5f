"""Several DATA in one run: which options each takes, and what they must have in common."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchwright import shell
from batchwright.data import names, profiles
from batchwright.data.rows import Splits, Table
from batchwright.data.several import each_source
from batchwright.data.sources import open_splits, reading_of
from batchwright.data.templates import Template
from batchwright.dataset.binding import Use, bind
from batchwright.dataset.inheriting import has_columns
from batchwright.dataset.settling import settle_recipe
from batchwright.encoding.labelled import ordered_labels
from batchwright.errors import BatchwrightError
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions, flag
from batchwright.recipe import Recipe
from batchwright.run.record import RunRecord
from batchwright.run.upgrade import predates_row_history
from batchwright.tasks import asked_kind, task_of
from batchwright.tasks.base import Task

_NO_COLUMN: dict[str, Any] = {"input": (), "target": None, "weight": None}
_NO_CHAT: dict[str, Any] = {"as_chat": False, "system": None, "chat_template": None, "max_target_length": None}


@dataclass(frozen=True)
class Draft:
    """One DATA, understood and not yet encoded."""

    name: str
    splits: Splits
    recipe: Recipe
    options: DataOptions

    @property
    def task(self) -> Task:
        return task_of(self.recipe)

    def noting(self, notice: str) -> "Draft":
        main = replace(self.splits.main, notices=(*self.splits.main.notices, notice))
        return replace(self, splits=replace(self.splits, main=main))


def draft_sources(source: ModelSource, data: object, options: DataOptions, resumed: RunRecord | None) -> list[Draft]:
    given = each_source(data)
    reading = replace(
        reading_of(options, asked_kind(options)),
        in_first_release=resumed is not None and predates_row_history(resumed.summary),
    )
    if len(given) == 1:
        splits = open_splits(given[0], options, reading)
        return [Draft("", splits, bind(source, splits.main, options, Use.TRAIN, resumed), options)]
    _refuse_merged_splits(given)
    opened = [open_splits(each, options, reading) for each in given]
    drafts = [
        _draft(source, name, splits, [each.main for each in opened], options, resumed, position)
        for position, (name, splits) in enumerate(zip(_short_names(given), opened, strict=True))
    ]
    if any(draft.task.name != drafts[0].task.name or not draft.task.settles_over_all_data for draft in drafts):
        _refuse_other_tasks(drafts)
    elif resumed is None:
        drafts = _with_common_settings(source, drafts)
    return _with_common_labels(source, _with_one_eval_set(drafts) if options.eval_data is not None else drafts)


def _draft(
    source: ModelSource,
    name: str,
    splits: Splits,
    tables: Sequence[Table],
    options: DataOptions,
    resumed: RunRecord | None,
    position: int,
) -> Draft:
    """An option that names columns is for the DATA that have them. One for chats is not for running text."""
    table = splits.main
    idle = [
        option
        for option in _NO_COLUMN
        if not _fits(table, options, option) and any(_fits(other, options, option) for other in tables)
    ]
    own = replace(options, **{option: _NO_COLUMN[option] for option in idle})
    if any(getattr(own, option) != off for option, off in _NO_CHAT.items()):
        plain = replace(own, **_NO_CHAT)
        if _is_running_text(source, table, plain):
            own = plain
    draft = Draft(name, splits, bind(source, table, own, Use.TRAIN, resumed, position), own)
    if idle:
        return draft.noting(f"{table.name} is read without {' and '.join(map(flag, idle))}, whose columns it lacks.")
    return draft


def _is_running_text(source: ModelSource, table: Table, options: DataOptions) -> bool:
    try:
        return task_of(bind(source, table, options, Use.TRAIN)).learns_whole_text
    except BatchwrightError:
        return False


def _fits(table: Table, options: DataOptions, option: str) -> bool:
    value = getattr(options, option)
    try:
        for text in value if isinstance(value, tuple) else filter(None, [value]):
            profiles.require_fields(table, Template.parse(text, table.columns))
    except BatchwrightError:
        return False
    return True


def _short_names(given: Sequence[object]) -> list[str]:
    """A file's own, or its folder's where that is only a split's. Where two are alike, each gets its number."""

    def short(data: object) -> str:
        if not isinstance(data, str | os.PathLike):
            return "data"
        path = Path(data).resolve()
        stem = path.name.partition(".")[0]
        return (path.parent.name if names.split_named(stem) or "*" in stem else stem) or "data"

    found = list(map(short, given))
    return [name if found.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(found, 1)]


def _refuse_merged_splits(given: Sequence[object]) -> None:
    """As a shell makes them of `data/*`."""
    files = [Path(data) for data in given if isinstance(data, str | os.PathLike)]
    trained = {file.resolve().parent for file in files if names.split_in(file.name) == "train"}
    for file in files:
        if names.split_in(file.name) not in (None, "train") and file.resolve().parent in trained:
            raise BatchwrightError(
                f"{file} is named as held-out rows, and would be trained on beside its own training file.",
                f"Give their folder as one DATA, or pass {shell.option('--eval-data', str(file))}",
            )


def _refuse_other_tasks(drafts: Sequence[Draft]) -> None:
    first = drafts[0]
    for draft in drafts:
        if draft.task.learns_as(first.task):
            continue
        if draft.task.name == first.task.name:
            raise BatchwrightError(
                f"{first.splits.main.name} and {draft.splits.main.name} call for different settings of the task.",
                first.task.mixing_cure,
            )
        raise BatchwrightError(
            f"{first.splits.main.name} calls for the task {first.task.name!r}, and "
            f"{draft.splits.main.name} for {draft.task.name!r}. One head cannot learn both.",
            "Pass --task to read them alike, or train on each by itself.",
        )


def _with_one_eval_set(drafts: Sequence[Draft]) -> list[Draft]:
    """--eval-data is read as the first DATA whose columns it has."""
    fitting = (d for d in drafts if d.splits.eval and has_columns(d.recipe.columns, d.splits.eval, need_target=True))
    reader = next(fitting, drafts[0])
    return [
        draft
        if draft is reader
        else replace(
            draft,
            splits=Splits(draft.splits.main, None),
            options=replace(draft.options, eval_data=None, eval_fraction=0),
        )
        for draft in drafts
    ]


def _with_common_settings(source: ModelSource, drafts: list[Draft]) -> list[Draft]:
    """Settle the task over the rows of one DATA after another, since one model answers for all."""
    task = drafts[0].task
    for draft in drafts:
        task = task_of(task.settled(source, task.stored_in(draft.recipe), draft.splits.main))
    return [replace(draft, recipe=task.stored_in(draft.recipe)) for draft in drafts]


def _with_common_labels(source: ModelSource, drafts: list[Draft]) -> list[Draft]:
    first = drafts[0].recipe
    head = drafts[0].task.head
    if not head.named_labels:
        return drafts
    own = [set(settle_recipe(source, replace(d.recipe, labels=()), d.splits.main).labels) for d in drafts]
    labels = ordered_labels(set[str]().union(*own), first.labels, first.columns.label_names, tags=head.per_token)
    drafts = [replace(draft, recipe=replace(draft.recipe, labels=labels)) for draft in drafts]
    for index, draft in enumerate(drafts):
        if len(own[index]) > 1 and not any(own[index] & other for other in own[:index] + own[index + 1 :]):
            notice = "shares no label with the other DATA, so its classes are learned as further ones."
            drafts[index] = draft.noting(f"{draft.splits.main.name} {notice}")
    return drafts
