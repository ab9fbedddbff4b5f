"""What `verify` found, for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.text import Text

from batchwright.reports.terminal import console, counted, fact_line, printable

if TYPE_CHECKING:
    from batchwright.verification.results import GradientCheck, MemoryCheck, SpeedCheck, Verification

_LAYOUTS = ("padded", "packed", "shared")
_SHOWN_VERSIONS = ("batchwright", "torch", "transformers", "peft")
_NOTHING = "-"


def print_verification(found: Verification) -> None:
    out = console()
    out.print(fact_line("Device", found.device))
    out.print(fact_line("Versions", ", ".join(f"{n} {v}" for n, v in found.versions.items() if n in _SHOWN_VERSIONS)))
    for precision, kernels in found.kernels.items():
        out.print(fact_line("Kernels", f"{precision}: {'; '.join(kernels) or 'those of the model itself'}"))
    for note in found.notes:
        out.print(fact_line("Note", note))

    timed = f"{found.model}, {found.parameters:,} parameters, {found.precision}"
    sections = {
        "Gradients: the worst weight's error against one example at a time": _gradient_rows(found.gradients),
        f"Peak memory: {timed}": _memory_rows(found.memory),
        f"Tokens a second: {timed}": _speed_rows(found.speed),
    }
    for title, rows in sections.items():
        out.print(Text(f"\n{printable(title)}", style="bold"))
        out.print(_aligned(rows))

    out.print()
    failures = _failures(found)
    for failure, places in failures.items():
        others = f" and {len(places) - 1} more" if len(places) > 1 else ""
        out.print(fact_line("Failed", f"{places[0]}{others}: {failure}", style="bold red"))
    checks = counted(len(found.gradients) + len(found.memory) + len(found.speed), "check")
    verdict = f"Passed {checks}" if found.passed else f"Failed {sum(map(len, failures.values()))} of {checks}"
    out.print(f"{verdict} in {found.seconds:.0f} s.", style="bold")


def _gradient_rows(checks: Sequence[GradientCheck]) -> Iterator[list[str]]:
    yield ["model", "precision", "training", *_LAYOUTS, "allowed"]
    for (model, precision, mode), group in groupby(checks, lambda check: (check.model, check.precision, _mode(check))):
        by_layout = {check.layout: check for check in group}
        allowed = next(iter(by_layout.values())).allowed
        cells = [_error_cell(by_layout[layout]) if layout in by_layout else _NOTHING for layout in _LAYOUTS]
        yield [model, precision, mode, *cells, _NOTHING if allowed is None else f"{allowed:.1e}"]


def _error_cell(check: GradientCheck) -> str:
    shown = "" if check.error is None else f"{check.error:.1e}" if check.layout_used == check.layout else "refused"
    return f"{shown} FAILED".strip() if check.failure else shown


def _memory_rows(checks: Sequence[MemoryCheck]) -> Iterator[list[str]]:
    yield ["training", "tokens a pass", "estimated", "measured"]
    for check in checks:
        sizes = (check.estimated_bytes, check.measured_bytes)
        estimated, measured = ("" if size is None else f"{size / 2**20:,.0f} MiB" for size in sizes)
        yield [
            _mode(check),
            f"{check.micro_batch_tokens:,}",
            estimated,
            measured + (" FAILED" if check.failure else ""),
        ]


def _speed_rows(checks: Sequence[SpeedCheck]) -> Iterator[list[str]]:
    names = list(dict.fromkeys(name for check in checks for name in check.tokens_per_second))
    yield ["a step's rows", "layout", *names, "speed-up"]
    for check in checks:
        rates = [f"{rate:,.0f}" if rate else _NOTHING for rate in map(check.tokens_per_second.get, names)]
        ratio = _NOTHING if check.speed_up is None else f"{check.speed_up:.2f}x"
        yield [_rows(check), ", ".join([check.layout or "FAILED", *check.ways]), *rates, ratio]


def _mode(check: GradientCheck | MemoryCheck) -> str:
    checkpointing = ["checkpointing"] if check.checkpointing else []
    return ", ".join(["LoRA" if check.lora else "full", *checkpointing, *getattr(check, "ways", ())])


def _rows(check: SpeedCheck) -> str:
    return f"{check.rows} of ~{check.mean_tokens} tokens, {check.common_prefix or 'none'} in common"


def _failures(found: Verification) -> dict[str, list[str]]:
    """Where each failure was met."""
    met = [
        (check.failure, f"{check.model}, {check.precision}, {_mode(check)}, {check.layout}")
        for check in found.gradients
    ]
    met += [(check.failure, f"memory, {_mode(check)}") for check in found.memory]
    met += [(check.failure, f"speed, {_rows(check)}") for check in found.speed]
    places: dict[str, list[str]] = {}
    for failure, place in met:
        if failure:
            places.setdefault(failure, []).append(place)
    return places


def _aligned(rows: Iterable[list[str]]) -> str:
    """Never cut or wrapped, so that it can be pasted into a report."""
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
