"""`batchwright export`"""

from typing import Annotated, Any

import typer

from batchwright.cli.flags import with_options
from batchwright.options.inference import ExportOptions, HubOptions
from batchwright.reports.console import console, printable

_Run = Annotated[str, typer.Argument(metavar="DIR", help="A run's folder, or any adapter.", show_default=False)]
_Out = Annotated[str, typer.Option(metavar="OUT", help="Where the plain model goes.", show_default=False)]


@with_options(ExportOptions, HubOptions)
def export(run: _Run, output_dir: _Out, **options: Any) -> None:
    """Write a plain model folder, with LoRA merged, and verify its outputs."""
    from batchwright.api.export import export as carry_out

    result = carry_out(run, output_dir, **options)
    console().print(printable(f"Saved to {result.output_dir}. Its logits match the run's to {result.difference:.0e}."))
    if result.url:
        console().print(printable(f"Uploaded to {result.url}"))


def register(app: typer.Typer) -> None:
    app.command()(export)
