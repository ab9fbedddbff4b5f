"""A check's report for the terminal and for a notebook, and its progress bar."""

import html
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from batchwright.checks.findings import Finding, Report
from batchwright.reports.console import printable

_WIDTH = 100
_COLOURS = {"error": "red", "warning": "yellow"}
_REFRESH_SECONDS = 0.1


def check_text(report: Report) -> Text:
    parts = [_finding_text(finding) for finding in report.findings]
    parts += [
        Text.assemble((f"{title}\n", "bold"), "\n".join(_wrapped(line, "  - ") for line in lines))
        for title, lines in _notes(report)
    ]
    if report.failure:
        parts.append(Text.assemble(("Could not finish the check\n", "bold red"), printable(report.failure)))
    return Text("\n\n").join([*parts, Text(_summary(report), style="bold")])


def _finding_text(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity}: {finding.rule}", f"bold {_COLOURS[finding.severity]}"),
        (printable(f"  {finding.location}".rstrip()), "cyan"),
        f"\n{_wrapped(finding.message, '  ')}\n",
        ("  Evidence\n", "bold"),
        printable(textwrap.indent(finding.evidence, "    ")),
        ("\n  Fix\n", "bold"),
        (printable(textwrap.indent(finding.fix, "    ")), "green"),
    )


def _wrapped(text: str, first: str) -> str:
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    return textwrap.fill(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _notes(report: Report) -> list[tuple[str, tuple[str, ...]]]:
    sections = {
        "Covered": report.covered,
        "Not covered": report.not_covered,
        "Substituted": report.substituted,
        "Held back": report.held_back,
    }
    return [(title, lines) for title, lines in sections.items() if lines]


def _summary(report: Report) -> str:
    errors, warnings = len(report.errors), len(report.findings) - len(report.errors)
    counts = f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}"
    if report.failure:
        return f"{counts} so far; the check is incomplete."
    marked = any("«" in finding.evidence for finding in report.findings)
    return f"{counts} in what was covered." + " Text in «...» is what the model learns." * marked


def check_html(report: Report) -> str:
    def block(text: str) -> str:
        return f'<pre style="white-space:pre-wrap;margin:.4em 0">{_escaped(text)}</pre>'

    parts = [f"<p><strong>{_escaped(_summary(report))}</strong></p>"]
    for finding in report.findings:
        colour = "#d33" if finding.severity == "error" else "#c80"
        parts.append(
            f'<div style="border-left:4px solid {colour};padding-left:.8em;margin:1em 0">'
            f"<strong>{finding.severity}: {finding.rule}</strong> <code>{_escaped(finding.location)}</code>"
            f"<p>{_escaped(finding.message)}</p>{block(finding.evidence)}<em>Fix</em>{block(finding.fix)}</div>"
        )
    for title, lines in _notes(report):
        parts.append(f"<strong>{title}</strong><ul>{''.join(f'<li>{_escaped(line)}</li>' for line in lines)}</ul>")
    if report.failure:
        parts.append(f"<strong>Could not finish the check</strong>{block(report.failure)}")
    return f"<div>{''.join(parts)}</div>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


@contextmanager
def row_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar for each split, on standard error. It appears with the first row, below whatever the script printed."""
    columns = (TextColumn("Checking {task.description} rows", markup=False), BarColumn(), MofNCompleteColumn())
    bars = Progress(
        *columns, console=Console(file=sys.stderr), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    tasks: dict[str, TaskID] = {}
    latest: dict[str, int] = {}
    drawn = 0.0

    def draw() -> None:
        for split, done in latest.items():
            bars.update(tasks[split], completed=done)
        bars.refresh()

    def advance(split: str, done: int, total: int | None) -> None:
        nonlocal drawn
        if split not in tasks:
            bars.start()
            tasks[split] = bars.add_task(printable(split), total=total)
        latest[split] = done
        if time.monotonic() - drawn > _REFRESH_SECONDS:
            drawn = time.monotonic()
            draw()

    try:
        yield advance
    finally:
        if tasks:
            draw()
            bars.stop()
