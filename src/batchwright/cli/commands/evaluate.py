"""`batchwright evaluate`"""

import json
from typing import Annotated, Any

import typer

from batchwright.cli.flags import Data, Model, with_options
from batchwright.options.data import DataOptions
from batchwright.options.inference import TRAINING_ONLY, InferenceOptions
from batchwright.reports.scores import print_metrics

_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@with_options(DataOptions, InferenceOptions, without=TRAINING_ONLY)
def evaluate(model: Model, data: Data, as_json: _Json = False, **options: Any) -> None:
    """Score a run, or any model, on rows that have targets."""
    from batchwright.api.evaluate import evaluate as run

    metrics = run(model, data, **options)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_metrics(metrics)


def register(app: typer.Typer) -> None:
    app.command()(evaluate)
