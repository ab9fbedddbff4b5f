"""`batchwright.evaluate`: a model's metrics on rows that have targets."""

from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.inference import rows
from batchwright.options.data import DataOptions
from batchwright.options.declare import refuse_unknown
from batchwright.options.inference import InferenceOptions
from batchwright.preparation.reading import BadRows
from batchwright.reports.scores import row_progress
from batchwright.tasks.metrics import Metrics, UserMetric, require_function
from batchwright.training.versions import refuse_old_libraries


def evaluate(
    model: Any, data: Any, *, metric: UserMetric | None = None, tokenizer: Any = None, **options: Any
) -> Metrics:
    """The loss and the task's metrics, by name, and the number of "rows".

    `model` is a run's folder, whose own columns, template and lengths are used, or any other model, for a baseline.
    `metric(predictions, references)` may return a number or a dict of numbers, which are added. The options are the
    command line's, with underscores.
    """
    refuse_old_libraries()  # before the imports that old libraries would break
    from batchwright.api.opening import Opened
    from batchwright.inference.scoring import score

    refuse_unknown(options, [DataOptions, InferenceOptions], ("metric", "tokenizer"))
    require_function(metric)
    opened = Opened.of(model, tokenizer, options)
    table = opened.table(data)
    recipe = opened.recipe(table, need_target=True)
    if metric is not None and recipe.columns.task == "text":
        raise BatchwrightError("The task text has no predictions to give a metric function.", "Drop metric=.")
    bad_rows = BadRows(opened.options.bad_rows == "skip")
    count = rows.count_rows(table, recipe.columns, need_target=True, skip=bad_rows.skip)
    loaded = opened.load(recipe.objective, recipe.labels)
    if loaded.new_parameters:
        opened.notify(f"{opened.info.name} has no trained head for this task, so its scores are those of chance.")
    records = (record for _, record in rows.read(table, recipe.columns, need_target=True))
    with row_progress("Evaluating", count) as on_rows:
        predictor = opened.predictor(loaded.model, recipe)
        scores = score(predictor, records, bad_rows, with_loss=True, metric=metric, on_rows=on_rows)
    for sentence in (*scores.notices, *rows.skipped(bad_rows)):
        opened.notify(sentence)
    return scores.metrics | {"rows": scores.rows}
