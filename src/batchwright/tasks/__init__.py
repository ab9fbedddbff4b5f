"""What a run can learn. Each task is a module here with a tuple `TASKS`, and a name in `task_names.py`.

`TASKS` has one entry, unless the task needs another head for another family of models.
"""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from batchwright.data.columns import Columns
from batchwright.data.readers import RowReader
from batchwright.data.target_kind import TargetKind
from batchwright.errors import BatchwrightError
from batchwright.family import Family
from batchwright.model.files.hub_files import NotCachedError
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions
from batchwright.recipe import Recipe
from batchwright.task_names import TASK_NAMES
from batchwright.tasks.base import Task


def variants(name: str) -> tuple[Task, ...]:
    tasks: tuple[Task, ...] = import_module(f"{__name__}.{name}").TASKS if name in TASK_NAMES else ()
    return tasks


def all_variants() -> Iterator[Task]:
    return (task for name in TASK_NAMES for task in variants(name))


def all_tasks() -> Iterator[Task]:
    return map(task_named, TASK_NAMES)


def task_named(name: str) -> Task:
    """Give the task with its defaults. That serves for reading rows; `task_for` gives the one for a model."""
    if not variants(name):
        raise _of_a_newer_release()
    return variants(name)[0]


def usual_task(kind: TargetKind) -> Task:
    return next(task for task in all_tasks() if task.target_kind is kind)


def asked_kind(options: DataOptions) -> TargetKind | None:
    return None if options.task is None else task_named(options.task).target_kind


def reader_for(columns: Columns) -> RowReader:
    return task_named(columns.task).reader(columns)


def describe(columns: Columns) -> str:
    return columns.describe(task_named(columns.task).target_kind)


def task_for(name: str, source: ModelSource) -> Task:
    """Give the task as this model learns it, with the settings that the model's own files hold."""
    for task in variants(name):
        if source.family in task.families:
            return task.as_saved(source)
    able = (family for family in Family if any(family in task.families for task in variants(name)))
    others = dict.fromkeys(task.name for task in all_variants() if source.family in task.families)
    raise BatchwrightError(
        f"The task is {name!r}, which {source.name} cannot learn: it is {source.family.in_words}.",
        f"Choose {' or '.join(family.in_words for family in able)}, or set --task to one of: {', '.join(others)}.",
    )


def task_of(recipe: Recipe) -> Task:
    """Give the task that a recipe holds, with its stored settings."""
    for task in variants(recipe.columns.task):
        if task.head.name == recipe.head:
            return task.with_settings(recipe.task_settings)
    raise _of_a_newer_release()


def saved_task(source: ModelSource) -> Task | None:
    """Tell from a checkpoint's files what it was trained for, unless that is only to write text or to fill gaps."""
    with suppress(NotCachedError):  # a task that needs the file asks for it again
        return next((task for task in all_tasks() if task.is_saved_in(source)), None)
    return None


def _of_a_newer_release() -> BatchwrightError:
    return BatchwrightError(
        "The run's recipe was written by a newer Batchwright.", "Run: pip install --upgrade batchwright"
    )
