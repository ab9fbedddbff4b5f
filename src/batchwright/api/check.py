"""`batchwright.check`: the checker, for objects that already exist."""

from dataclasses import fields
from typing import Any

from batchwright.checks.findings import Report
from batchwright.errors import BatchwrightError
from batchwright.reports.check import check_html, check_text, row_progress


class CheckReport(Report):
    """`findings`, `errors`, `exit_code` and `to_json()`. It prints as text, and renders in a notebook."""

    def __repr__(self) -> str:
        return check_text(self).plain

    def _repr_html_(self) -> str:
        return check_html(self)


def check(
    trainer: Any = None,
    *,
    model: Any = None,
    dataloader: Any = None,
    tokenizer: Any = None,
    processes: int | None = None,
    stream_rows: int = 10_000,
) -> CheckReport:
    """Check a Trainer, or a model and a data loader whose batches go to `model(**batch)`. Nothing is changed.

    `processes` predicts what breaks on that many devices. Of a stream, the first `stream_rows` rows are read.
    """
    from batchwright.checks.objects import check_objects
    from batchwright.checks.subject import Options

    for name, value in (("processes", processes), ("stream_rows", stream_rows)):
        if value is not None and value < 1:
            raise BatchwrightError(f"{name} is {value}.", "Give a whole number from 1 up.")
    with row_progress() as on_progress:
        options = Options(processes=processes, stream_rows=stream_rows, on_progress=on_progress)
        report = check_objects(options, trainer=trainer, model=model, loader=dataloader, tokenizer=tokenizer)
    return CheckReport(**{field.name: getattr(report, field.name) for field in fields(report)})
