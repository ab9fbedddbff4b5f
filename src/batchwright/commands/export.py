"""`batchwright export`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwright.commands.flags import with_options
from batchwright.options import ExportOptions, HubOptions, build, refuse_unknown
from batchwright.reports.terminal import console, print_notice, printable
from batchwright.versions import needs_current_libraries

_Run = Annotated[str, typer.Argument(metavar="DIR", help="A run's folder, or any adapter.", show_default=False)]
_Out = Annotated[str, typer.Option(metavar="OUT", help="Where the plain model goes.", show_default=False)]


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    output_dir: Path
    difference: float
    """Between the logits of the saved model and of the run's, relative to their size."""
    url: str | None
    """Where it was uploaded to."""


@needs_current_libraries
def export(run: str | Path, output_dir: str | Path, **options: Any) -> ExportResult:
    """Write the model in `run` to `output_dir` as a folder that needs only transformers.

    The folder is loaded again and its logits are compared with the run's; if they differ, nothing is written. The
    options are those of `batchwright export --help`, with underscores.
    """
    from batchwright.inference.export import Export
    from batchwright.model.source import ModelSource
    from batchwright.run import hub
    from batchwright.run.folder import RunFolder

    refuse_unknown(options, [ExportOptions, HubOptions])
    chosen, folder = build(ExportOptions, options), RunFolder(Path(output_dir).expanduser())
    exporting = Export(ModelSource.open(run, trust_remote_code=chosen.trust_remote_code), folder, chosen)
    repository = hub.open_repository(build(HubOptions, options), print_notice)
    files, difference = exporting.carry_out()
    url = hub.push(folder, files, repository) if repository else None
    return ExportResult(output_dir=folder.path, difference=difference, url=url)


@with_options(ExportOptions, HubOptions)
def command(run: _Run, output_dir: _Out, **options: Any) -> None:
    """Write a plain model folder, with LoRA merged, and verify its outputs."""
    result = export(run, output_dir, **options)
    console().print(printable(f"Saved to {result.output_dir}. Its logits match the run's to {result.difference:.0e}."))
    if result.url:
        console().print(printable(f"Uploaded to {result.url}"))
