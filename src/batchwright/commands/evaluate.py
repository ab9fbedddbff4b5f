"""`batchwright evaluate`"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwright.commands.flags import Data, Model, with_options
from batchwright.commands.memory import lack_of_memory_explained
from batchwright.metrics import Metrics
from batchwright.options import METRIC_HELP, TRAINING_ONLY, DataOptions, InferenceOptions, inference_options
from batchwright.versions import needs_current_libraries

if TYPE_CHECKING:
    from batchwright.inference.scoring import Scores
    from batchwright.model_types import ModelOrName, TokenizerOrName

_Metric = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help=METRIC_HELP)]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@lack_of_memory_explained("evaluate")
def evaluate(
    model: ModelOrName,
    data: object,
    *,
    metric: object = None,
    tokenizer: TokenizerOrName | None = None,
    **options: object,
) -> Metrics:
    """The loss and the task's metrics, by name, and the number of "rows".

    `model` is a run's folder, whose own columns, template and lengths are used, or any other model, for a baseline.
    `metric(predictions, references)` may return a number or a dict of numbers, which are added. It may also be named as
    "FILE.py:NAME", and gets the rows too if it has a parameter `rows`. The options are the command line's, with
    underscores.
    """
    return _scores(model, data, metric, tokenizer, options).metrics


@needs_current_libraries
def _scores(
    model: ModelOrName, data: object, metric: object, tokenizer: TokenizerOrName, options: dict[str, Any]
) -> Scores:
    from batchwright.inference.scoring import evaluate_model
    from batchwright.inference.user_metric import UserMetric
    from batchwright.model.files.source import ModelSource

    data_options, speed = inference_options(options, ("metric", "tokenizer"))
    own_metric = UserMetric.of(metric)
    source = ModelSource.as_asked(model, tokenizer, data_options)
    return evaluate_model(source, data, data_options, speed, own_metric)


@with_options(DataOptions, InferenceOptions, without=TRAINING_ONLY)
def command(model: Model, data: Data, as_json: _Json = False, metric: _Metric = None, **options: object) -> None:
    """Score a run, or any model, on rows that have targets."""
    from batchwright.inference.answers_report import print_listings
    from batchwright.reports.terminal import console
    from batchwright.training.reports.terminal import print_metrics

    scores = _scores(model, data, metric, None, options)
    if as_json:
        print(json.dumps(scores.metrics))
        return
    print_metrics(scores.metrics)
    if not scores.new_head:
        print_listings(console(), scores.mistakes)
