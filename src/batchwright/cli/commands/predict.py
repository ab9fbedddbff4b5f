"""`batchwright predict`"""

from typing import Annotated, Any

import typer

from batchwright.cli.flags import Model, with_options
from batchwright.options.data import DataOptions
from batchwright.options.inference import TRAINING_ONLY, InferenceOptions
from batchwright.reports.console import console, printable

_Data = Annotated[
    str | None, typer.Argument(metavar="[DATA]", help="A file, a folder, a glob or a hub data set.", show_default=False)
]
_Output = Annotated[
    str | None, typer.Option(metavar="FILE", help="A .jsonl, .json, .csv or .tsv file. Default: JSON lines, printed.")
]
_Text = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="One input, in place of DATA. Once for each of its fields.")
]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Let --output replace a file that holds no predictions.")]


@with_options(DataOptions, InferenceOptions, without=TRAINING_ONLY)
def predict(
    model: Model,
    data: _Data = None,
    output: _Output = None,
    text: _Text = None,
    overwrite: _Overwrite = False,
    **options: Any,
) -> None:
    """Give each row a prediction, with the prompt that the model was trained on."""
    from batchwright.api.predict import predict as run
    from batchwright.api.predict import stream
    from batchwright.inference.writing import as_json

    if output is not None:
        run(model, data, text=text or None, output=output, overwrite=overwrite, **options)
        return
    for line in stream(model, data, text or None, None, options):
        if not text:
            print(as_json(line, ascii_only=True))
        else:
            value = line["prediction"]
            console().file.write(printable(value if isinstance(value, str) else as_json(value)) + "\n")


def register(app: typer.Typer) -> None:
    app.command()(predict)
