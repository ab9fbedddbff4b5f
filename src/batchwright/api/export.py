"""`batchwright.export`: a plain model folder, with LoRA merged."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwright.options.declare import build, refuse_unknown
from batchwright.options.inference import ExportOptions, HubOptions
from batchwright.training.versions import refuse_old_libraries


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    output_dir: Path
    difference: float
    """Between the logits of the saved model and of the run's, relative to their size."""
    url: str | None
    """Where it was uploaded to."""


def export(run: str | Path, output_dir: str | Path, **options: Any) -> ExportResult:
    """Write the model in `run` to `output_dir` as a folder that needs only transformers.

    The folder is loaded again and its logits are compared with the run's; if they differ, nothing is written. The
    options are those of `batchwright export --help`, with underscores.
    """
    refuse_old_libraries()  # before the imports that they would break
    from batchwright.api.export_run import Export
    from batchwright.inference import hub

    refuse_unknown(options, [ExportOptions, HubOptions])
    job = Export(str(run), Path(output_dir).expanduser(), build(ExportOptions, options))
    repository = hub.open_repository(build(HubOptions, options))
    files, difference = job.carry_out()
    url = hub.push(job.folder, files, repository) if repository else None
    return ExportResult(output_dir=job.folder, difference=difference, url=url)
