"""`batchwright preview`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchwright.commands.flags import Data, Model, with_options
from batchwright.options import DataOptions, build


@with_options(DataOptions)
def command(
    model: Model,
    data: Data,
    rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Rows to show. Default: 3, or all with --json.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --html replace a file that is no preview.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every example as a line of JSON: row, input_ids, labels.")
    ] = False,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Rows in a step, for comparing the layouts.")
    ] = None,
    **options: Any,
) -> None:
    """Show what the model will see and learn. Loads no weights."""
    from batchwright.encoding.preview import show_preview

    show_preview(
        model,
        data,
        build(DataOptions, options),
        rows=rows,
        html=html,
        overwrite=overwrite,
        as_json=as_json,
        batch_size=batch_size,
    )
