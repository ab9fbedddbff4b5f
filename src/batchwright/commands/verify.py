"""`batchwright verify`"""

import json
from typing import Annotated

import typer

from batchwright.versions import needs_current_libraries


@needs_current_libraries
def command(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub name or a folder; only its config is read.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
) -> None:
    """Test the gradients, the memory estimate and the speed on this machine, with random weights and no data."""
    from batchwright.reports.progress import ProgressDisplay
    from batchwright.verification.report import print_verification
    from batchwright.verification.suite import verify

    with ProgressDisplay() as display:
        found = verify(model, display, trust_remote_code=trust_remote_code)
    if as_json:
        print(json.dumps(found.to_json()))
    else:
        print_verification(found)
    raise typer.Exit(0 if found.passed else 1)
