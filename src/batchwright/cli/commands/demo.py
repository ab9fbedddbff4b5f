"""`batchwright demo`"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from batchwright.reports.console import console, printable


def demo(
    output_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the model here. Default: it is not kept.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that DIR holds.")] = False,
    model: Annotated[str, typer.Option(metavar="NAME", help="A causal model.")] = "HuggingFaceTB/SmolLM2-135M",
) -> None:
    """Fine-tune a small model on bundled text-to-SQL rows, and show its answers before and after."""
    from batchwright.api.demo import run_demo

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        comparisons = run_demo(model, output_dir or Path(scratch) / "model", overwrite=overwrite)
    out = console()
    for item in comparisons:
        out.print(f"\n{item.question}", style="bold")
        for name, answer in (("before", item.before), ("after", item.after), ("wanted", item.reference)):
            out.print(f"  {name:7} {printable(answer.strip()).replace(chr(10), '↵')}")
    before = sum(item.before.strip() == item.reference for item in comparisons)
    after = sum(item.after.strip() == item.reference for item in comparisons)
    out.print(f"\nExactly right on {len(comparisons)} held-out questions: {before} before, {after} after.")


def register(app: typer.Typer) -> None:
    app.command()(demo)
