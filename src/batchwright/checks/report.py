"""A check's report and the rules, for the terminal, a notebook and the docs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from batchwright.reports.page import render
from batchwright.reports.terminal import printable

if TYPE_CHECKING:
    from batchwright.checks.common_errors import CommonError
    from batchwright.checks.findings import Finding, Report
    from batchwright.checks.rules.base import Rule

_WIDTH = 100
_COLOURS = {"error": "red", "warning": "yellow"}


def check_text(report: Report) -> Text:
    parts = [_finding_text(finding) for finding in report.findings]
    parts += [
        Text.assemble((f"{title}\n", "bold"), "\n".join(_wrapped(line, "  - ") for line in lines))
        for title, lines in _notes(report)
    ]
    if report.command:
        parts.append(Text.assemble(("The same job in one command\n", "bold"), printable(f"  {report.command}")))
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
        "Changed during the check, by the script or by another program": report.changed,
        "With the patch": report.patched,
    }
    return [(title, lines) for title, lines in sections.items() if lines]


def _summary(report: Report) -> str:
    errors = len(report.errors)
    warnings = len(report.findings) - len(report.errors)
    counts = f"{errors} error{'s' if errors != 1 else ''}, {warnings} warning{'s' if warnings != 1 else ''}"
    if report.failure:
        return f"{counts} so far; the check is incomplete."
    marked = any("«" in finding.evidence for finding in report.findings)
    return f"{counts} in what was covered." + " Text in «...» is what the model learns." * marked


def check_html(report: Report) -> str:
    return render("check.html", report=report, summary=_summary(report), notes=_notes(report))


def rule_text(rule: Rule) -> Text:
    return Text.assemble(
        (f"{rule.name}\n", "bold"),
        textwrap.fill(f"{rule.summary} {rule.explanation}", 100),
        (f"\n\nBad ({rule.setting} model)\n", "bold red"),
        textwrap.indent(rule.bad, "    "),
        ("\n\nGood\n", "bold green"),
        textwrap.indent(rule.good, "    "),
    )


def common_error_text(error: CommonError) -> Text:
    cures = "\n".join(_wrapped(cure, "  - ") for cure in error.cures)
    return Text.assemble((f"{error.name}\n", "bold"), textwrap.fill(error.cause, _WIDTH), f"\n\n{cures}")


def rule_list(rules: Sequence[Rule]) -> str:
    return "\n".join(f"{rule.name:<29}{rule.summary}" for rule in rules)


def rules_page(rules: Sequence[Rule]) -> str:
    return render("rules.md", rules=rules, fill=textwrap.fill)
