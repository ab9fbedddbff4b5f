"""`batchwright demo`"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwright.commands.predict import predict
from batchwright.commands.train import train
from batchwright.reports.terminal import console, printable

_DATA = Path(__file__).parents[1] / "demo_data"
_PROMPT = """bikes(id, model, kind, color, price)
stations(id, name, city, docks)
rides(id, bike_id, station_id, year, minutes)
Question: {question}
SQL: """
_EXAMPLES: dict[str, Any] = {"input": _PROMPT, "target": "sql", "max_target_length": 32}


def command(
    output_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the model here. Default: it is not kept.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that DIR holds.")] = False,
    model: Annotated[str, typer.Option(metavar="NAME", help="A causal model.")] = "HuggingFaceTB/SmolLM2-135M",
) -> None:
    """Fine-tune a small model on bundled text-to-SQL rows, and show its answers before and after."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = output_dir or Path(scratch) / "model"
        train(model, _DATA, **_EXAMPLES, output_dir=folder, overwrite=overwrite, batch_size=8, epochs=3, metric_rows=0)
        before = predict(model, _DATA / "eval.jsonl", **_EXAMPLES) or []
        after = predict(folder, _DATA / "eval.jsonl") or []
    out = console()
    for old, new in zip(before, after, strict=True):
        out.print(f"\n{old['question']}", style="bold")
        for name, answer in (("before", old["prediction"]), ("after", new["prediction"]), ("wanted", old["sql"])):
            out.print(f"  {name:7} {printable(answer.strip()).replace(chr(10), '↵')}")
    right = [sum(row["prediction"].strip() == row["sql"] for row in rows) for rows in (before, after)]
    out.print(f"\nExactly right on {len(after)} held-out questions: {right[0]} before, {right[1]} after.")
