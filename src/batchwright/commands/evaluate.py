"""`batchwright evaluate`"""

import json
from typing import Annotated, Any

import typer

from batchwright.commands.flags import Data, Model, with_options
from batchwright.objectives.metrics import Metrics, UserMetric, require_function
from batchwright.options import TRAINING_ONLY, DataOptions, InferenceOptions, inference_options
from batchwright.versions import needs_current_libraries

_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@needs_current_libraries
def evaluate(
    model: Any, data: Any, *, metric: UserMetric | None = None, tokenizer: Any = None, **options: Any
) -> Metrics:
    """The loss and the task's metrics, by name, and the number of "rows".

    `model` is a run's folder, whose own columns, template and lengths are used, or any other model, for a baseline.
    `metric(predictions, references)` may return a number or a dict of numbers, which are added. The options are the
    command line's, with underscores.
    """
    from batchwright.inference.scoring import evaluate_model
    from batchwright.model.source import ModelSource

    data_options, speed = inference_options(options, ("metric", "tokenizer"))
    require_function(metric)
    source = ModelSource.open(model, tokenizer, trust_remote_code=data_options.trust_remote_code)
    return evaluate_model(source, data, data_options, speed, metric)


@with_options(DataOptions, InferenceOptions, without=TRAINING_ONLY)
def command(model: Model, data: Data, as_json: _Json = False, **options: Any) -> None:
    """Score a run, or any model, on rows that have targets."""
    from batchwright.reports.run import print_metrics

    metrics = evaluate(model, data, **options)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_metrics(metrics)
