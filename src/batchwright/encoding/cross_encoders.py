"""Keep the head of a model that gives one score to a pair of texts, such as a reranker."""

from dataclasses import replace

from batchwright.data.meaning import Columns, target_value
from batchwright.data.rows import Table
from batchwright.data.values import is_blank, readings, shown
from batchwright.errors import BatchwrightError
from batchwright.model.source import ModelSource
from batchwright.objectives import usual_task
from batchwright.objectives.base import Objective, TargetKind
from batchwright.options import DataOptions

OTHER_LABELS = (
    f"Write 1 for a pair that belongs together, and 0 for one that does not. For grades, pass --task "
    f"{usual_task(TargetKind.NUMBER)}. For a new head with an output for each class, pass --task "
    f"{usual_task(TargetKind.CLASS)}."
)


def learns_odds(source: ModelSource, columns: Columns, options: DataOptions) -> bool:
    """Say whether the labels of these pairs are to be learned by the model's one score, as their log-odds."""
    if options.task is not None or len(columns.inputs) != 2 or not _gives_one_score(source):
        return False
    if columns.target_kind is TargetKind.NUMBER:
        return source.record is not None and source.record.recipe.objective.gives_odds
    return columns.target_kind is TargetKind.CLASS


def as_numbers(source: ModelSource, columns: Columns) -> Columns:
    notice = f"{source.name} keeps its head: its score learns the log-odds that a pair's label is 1."
    return replace(columns, task=usual_task(TargetKind.NUMBER), label_names=(), notices=(*columns.notices, notice))


def without_its_head(source: ModelSource, columns: Columns, options: DataOptions) -> Columns:
    """Say that vectors take the place of the model's head. A scorer's is dropped only if the task was named."""
    if options.task is None and _gives_one_score(source):
        raise BatchwrightError(
            f"{source.name} gives one score, as a reranker does. These rows would train it to give vectors instead, "
            "and its head would be lost.",
            "To keep it, give each pair a row, with the columns query, passage and label (1 or 0). "
            f"To make an embedding model of it, pass --task {columns.task}.",
        )
    notice = f"The head of {source.name} is dropped: the trained model gives vectors, and no scores or labels."
    return replace(columns, notices=(*columns.notices, notice))


def refuse_other_labels(objective: Objective, columns: Columns, table: Table) -> None:
    """Refuse named classes as a whole, since each row would only be told that its label is no number."""
    if not objective.gives_odds or columns.target is None:
        return
    labels = [label for row in table.sample if not is_blank(label := target_value(columns.target, row.values))]
    if labels and all(isinstance(label, str) and not readings(label) for label in labels):
        raise BatchwrightError(
            f"The model gives one score for a pair, and {table.name} has labels such as {shown(labels[0])}.",
            OTHER_LABELS,
        )


def _gives_one_score(source: ModelSource) -> bool:
    head = source.head_objective
    return head is not None and TargetKind.NUMBER in head.tasks.values()
