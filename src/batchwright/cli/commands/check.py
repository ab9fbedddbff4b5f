"""`batchwright check`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from batchwright.errors import BatchwrightError


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(check)


def check(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file or an .ipynb notebook.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Everything after SCRIPT goes to the script.")
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", dir_okay=False, help="Also write the report as JSON.")
    ] = None,
    processes: Annotated[int | None, typer.Option(metavar="N", min=1, help="Predict what breaks on N devices.")] = None,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="Build a shrunken model from the config; download no weights.")
    ] = False,
    stream_rows: Annotated[
        int, typer.Option(metavar="N", min=1, help="Rows to read from a streaming data set.")
    ] = 10_000,
) -> None:
    """Find the faults in your own training script, before it trains.

    This executes the script, up to where training would begin, and is no sandbox: check only code that you would run.
    No optimizer step is taken, and nothing is saved or pushed.

    Exits 0 if no error was found, 1 if errors were found, and 2 if the script could not be checked.
    """
    if not script.is_file():
        raise BatchwrightError(f"There is no file {script}.", "Give the path of a training script or a notebook.")
    if json_file is not None and not json_file.absolute().parent.is_dir():
        raise BatchwrightError(f"There is no folder {json_file.parent} for --json.", "Make it, or name another file.")
    # Before torch is imported: an index out of range on a GPU would end the process instead of raising.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from batchwright.checks.script.run import check_script
    from batchwright.checks.subject import Options
    from batchwright.reports.check import check_text, row_progress
    from batchwright.reports.console import console

    with row_progress() as on_progress:
        options = Options(processes=processes, no_weights=no_weights, stream_rows=stream_rows, on_progress=on_progress)
        report = check_script(script, arguments or [], options)
    console().print(check_text(report))
    if json_file is not None:
        json_file.write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
    raise typer.Exit(report.exit_code)
