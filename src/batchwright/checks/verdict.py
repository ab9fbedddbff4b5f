"""Apply every rule to a subject whose rows have been read, and put the report together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchwright.checks.catalogue import rules
from batchwright.checks.crashes import diagnose, users_traceback
from batchwright.checks.findings import Finding, Report, first_line
from batchwright.checks.remedies import with_tried_fix
from batchwright.checks.rules import RUN_RULES, SPLIT_RULES
from batchwright.checks.scanning.ledger import Ledger
from batchwright.checks.subject import Subject


def apply_rules(subject: Subject) -> None:
    """To be called while the script's objects and temporary files still exist."""
    for rule_of_run in RUN_RULES:
        with _survived(subject, rule_of_run.__name__):
            subject.findings += list(rule_of_run(subject))
    for ledger in subject.ledgers:
        for rule in SPLIT_RULES:
            with _survived(subject, rule.__name__):
                subject.findings += [with_tried_fix(finding, subject, ledger) for finding in rule(subject, ledger)]
        _note_coverage(subject, ledger)
    if subject.profile and subject.profile.tokenizer is None:
        subject.not_covered("No tokenizer was found: special tokens are taken from the model's config.")


@contextmanager
def _survived(subject: Subject, name: str) -> Iterator[None]:
    """One rule's failure must not cost the findings of the others, nor pass for a clean result."""
    try:
        yield
    except Exception as error:
        error.add_note(f"(in the checker's own rule {name}; please report this)")
        subject.other_crashes.append(error)


def _note_coverage(subject: Subject, ledger: Ledger) -> None:
    split, total = ledger.split, ledger.split.total()
    whole = ledger.finished and not (split.streams and ledger.read >= subject.options.stream_rows)
    extent = "All" if whole or ledger.read == total else "The first"
    of_stream = " of the stream" * (split.streams and split.dataset is not None and extent != "All")
    through = "as the loop made them" if split.dataset is None else f"through {split.collator_name}"
    if ledger.read:
        subject.covered(f"{extent} {ledger.read:,} {split.name} rows{of_stream}, {through}.")
    if extent != "All":
        subject.not_covered(f"Any {split.name} rows after the first {ledger.read:,}.")
    if ledger.read and not ledger["labelled"].any():
        reason = "no labels for it were seen" if len(ledger) else "no input_ids reached a transformers model"
        subject.not_covered(f"What the model learns from the {split.name} rows: {reason}.")


def report_of(subject: Subject, failure: str | None = None) -> Report:
    findings = list(subject.findings)
    explained = any(finding.severity == "error" and rules()[finding.rule].stops_a_batch for finding in findings)
    unknown: list[BaseException] = []
    for error in [*([] if explained else subject.step_crashes[:1]), *subject.other_crashes[:1]]:
        if (finding := diagnose(error)) is None:
            unknown.append(error)
        elif all(known.rule != finding.rule for known in findings):
            findings.append(finding)
    merged = sorted(_merged(findings), key=lambda f: (f.severity != "error", list(rules()).index(f.rule)))
    if explained and subject.step_crashes:
        first = next(index for index, finding in enumerate(merged) if rules()[finding.rule].stops_a_batch)
        crash = f"the run stops with {first_line(subject.step_crashes[0])}"
        merged[first] = replace(merged[first], evidence=f"{merged[first].evidence}\n{crash}")
    notes = {kind: tuple(texts) for kind, texts in subject.notes.items()}
    return Report(tuple(merged), **notes, failure="\n\n".join(map(users_traceback, unknown)) or failure)


def _merged(findings: Iterable[Finding]) -> Iterator[Finding]:
    """One finding for a fault that shows in several splits, or to several rules."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        many = finding.rule in ("deepspeed-conflict", "removed-argument", "column-dropped")
        groups.setdefault((finding.rule, finding.message if many else ""), []).append(finding)
    for group in groups.values():
        main, *others = sorted(group, key=lambda finding: finding.severity != "error")
        lines = main.evidence.split("\n")
        counts = [line for other in others if (line := other.evidence.split("\n")[0]) != lines[0]]
        yield replace(main, evidence="\n".join(["; ".join(dict.fromkeys([lines[0], *counts])), *lines[1:]]))
