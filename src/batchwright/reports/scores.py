"""Metrics in the terminal, and progress while rows are scored."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from batchwright.reports.console import console, print_notice, printable
from batchwright.run_folder import BEFORE, RUN_FIGURES

_SECONDS_BETWEEN_LINES = 15


def figure(value: Any) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}" if abs(value) < 1e9 else f"{value:.2e}"


def before_and_after(metrics: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Of a run's metrics, each held-out one: its name, and its value before and after training."""
    return [
        (name, figure(metrics[name + BEFORE]) if name + BEFORE in metrics else "–", figure(value))
        for name, value in metrics.items()
        if name not in RUN_FIGURES
        and not (name.endswith(BEFORE) and name.removesuffix(BEFORE) in (*metrics, "eval_loss"))
    ]


def print_metrics(metrics: Mapping[str, Any]) -> None:
    _print_rows([(name, figure(value)) for name, value in metrics.items()])


def print_scores(metrics: Mapping[str, Any]) -> None:
    """A run's task metrics, before and after."""
    if rows := [row for row in before_and_after(metrics) if row[0] != "eval_loss"]:
        _print_rows([("held out", "before", "after"), *rows])


def _print_rows(rows: list[Any]) -> None:
    width = max(len(name) for name, *_ in rows)
    for name, *values in rows:
        console().print(printable(name.ljust(width) + "".join(value.rjust(12) for value in values)))


@contextmanager
def row_progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to tell of more rows done. A terminal gets a bar; a log, a line now and then."""
    from rich.progress import MofNCompleteColumn, Progress

    terminal = console(stderr=True)
    if terminal.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda rows: bar.advance(task, rows)
        return
    done, said_at = 0, time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, said_at
        done += rows
        if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            print_notice(f"{doing}: {done:,} of {total:,} rows")

    yield advance
