"""Options to offer a user. Each is tried first, and offered only if it gives sound examples on the first rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations
from typing import Any

from batchwright.data import names, nesting, profiles
from batchwright.data.columns import Columns
from batchwright.data.detection import Detection
from batchwright.data.target_kind import TargetKind
from batchwright.data.templates import Template
from batchwright.detection import sanity_checks
from batchwright.detection.matching import read_columns
from batchwright.errors import BatchwrightError
from batchwright.family import Family
from batchwright.options import flag
from batchwright.shell import option
from batchwright.tasks import asked_kind, usual_task

Changes = dict[str, Any]
_MOST_OFFERED = 6
_MOST_TRIED = 40


def typed(changes: Changes) -> str:
    each = (
        (flag(name), one) for name, value in changes.items() for one in (value if isinstance(value, tuple) else [value])
    )
    return " ".join(name if value is True else option(name, value) for name, value in each)


def tried(rows: Detection, changes: Changes) -> tuple[Columns, int] | None:
    """The meaning that these options would give, and the number of bad rows among the first."""
    table = rows.first_rows
    options = replace(rows.options, **changes)
    try:
        if "records" in changes:
            table = nesting.descended(table, changes["records"].removeprefix(table.records), passed=table.records)
        trial = Detection.of(table, options, rows.family, asked_kind(options), rows.need_target)
        columns = read_columns(trial)
    except BatchwrightError:
        return None
    if columns is None or any(doubt.stops for doubt in sanity_checks.doubts(trial, columns)):
        return None
    records, bad = sanity_checks.first_records(trial, columns)
    return (columns, len(bad)) if records and len(bad) <= len(records) else None


def offers(rows: Detection, candidates: list[Changes] | None = None) -> list[str]:
    found: dict[str, str] = {}
    for changes in islice(candidates or _candidates(rows), _MOST_TRIED):
        if result := tried(rows, changes):
            skipping = {"bad_rows": "skip"} if result[1] and rows.options.bad_rows != "skip" else {}
            found.setdefault(repr((result[0].to_json(), changes.get("records"))), typed(changes | skipping))
        if len(found) == _MOST_OFFERED:
            break
    return list(found.values())


def refusal(rows: Detection, cause: str, cure: str = "", *, insisting: Changes | None = None) -> BatchwrightError:
    """`insisting` are the options that would go through with the reading that is refused."""
    lines = "".join(f"\n  {offer}" for offer in offers(rows))
    cure = f"{cure} These options work on the first rows:{lines}" if lines else cure
    cure = cure or "No choice of columns gave sound examples. Give each row an input and a target, in two columns."
    cure += f"\nIf it is meant so, pass {typed(insisting)}." if insisting else ""
    said = [notice for notice in rows.table.notices if "--" in notice]
    return BatchwrightError("\n".join([cause, profiles.listing(rows.table), *said]), cure.strip())


def _candidates(rows: Detection) -> Iterator[Changes]:
    for path in profiles.deeper_records(rows.table)[:4]:
        yield {"records": path}
    for column in rows.free("list", "passages", "object"):
        if questions := rows.inputs or [Template.of(c.path) for c in rows.free() if c.is_named(*names.PROMPTS)]:
            lettered = Template.joining([questions[0], "\n", Template.of(column.path, "A"), "\nAnswer: "])
            yield from (
                [{"input": (str(lettered),)}]
                if any(sanity_checks.are_letters(other.values) for other in rows.columns)
                else []
            )
    usable = [column for column in rows.free() if column.values and column.kind not in ("object", "images", "other")]
    usable = [column for column in usable if not column.is_constant and column.kind != "identifier"][:12]
    by_length = sorted(usable, key=lambda column: (column.kind not in ("text", "messages"), -column.mean_length))
    sources = [
        column for column in usable if column in by_length[:3] and column.kind in ("text", "messages", "passages")
    ]
    if (usual := profiles.named(sources, *names.PROMPTS)) is not None:
        sources = [usual, *(c for c in sources if c is not usual)]
        usable = [c for c in usable if c is not usual]
    sources = sources or [column for column in usable if column.kind in ("list", "code")]
    known = (*names.TARGETS, *names.RIGHT_CHOICES)
    marks_first = sorted(
        usable,
        key=lambda c: (
            not {names.plain(c.name), names.plain(c.name).split("_")[-1]} & {*known},
            (c.kind == "text") != rows.can_write,
        ),
    )
    for target in [None] if rows.target else marks_first:
        free = [column.path for column in sources if column is not target]
        inputs: list[tuple[str, ...]] = [()] if rows.inputs else [(path,) for path in free]
        if len(free) > 1 and not rows.inputs:
            joined = Template.listing("\n", free)
            inputs += [(str(joined),), *list(permutations(free[:2]))[: rows.family == Family.ENCODER]]
        for given in inputs:
            changes: Changes = ({"input": given} if given else {}) | ({"target": target.path} if target else {})
            yield changes
            if rows.asked is None and target and target.kind == "number" and not tried(rows, changes):
                yield changes | {"task": usual_task(TargetKind.NUMBER).name}
    if rows.asked is None and rows.target is None and rows.family != Family.SEQ2SEQ:
        whole: Changes = {"task": usual_task(TargetKind.WHOLE_TEXT).name}
        texts = [column.path for column in by_length[:1] if column.kind in ("text", "passages")]
        yield from [whole] if rows.inputs else (whole | {"input": (path,)} for path in texts)
