"""A run's progress: a bar on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from batchwright.reports.console import console, printable
from batchwright.reports.plan import fact_line

_SECONDS_BETWEEN_LINES = 30
_LINES_PER_RUN = 20


class TrainingProgress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = console(stderr=True)
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._printed_at = -float("inf")
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def notice(self, text: str) -> None:
        self._console.print(printable(text))

    def began(self, steps_done: int, layout: str, engine: str) -> None:
        self._console.print(fact_line("Layout", layout))
        self._console.print(fact_line("Engine", engine))
        if steps_done:
            self.notice(f"Going on after step {steps_done:,}.")
        if self._console.is_interactive:
            self._bar.update(self._task, completed=steps_done)
            self._bar.start()

    def stepped(self, line: dict[str, Any]) -> None:
        self._recent.append(line)
        step, status = line["step"], self._status(line)
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=step, description=status)
        elif self._line_is_due(step):
            self._printed_at = time.monotonic()
            self.notice(f"step {step:,}/{self._steps:,}  {status}")
        if line.get("eval_loss") is not None:
            self.notice(f"Eval loss after step {step:,}: {line['eval_loss']:.4f}")

    def _line_is_due(self, step: int) -> bool:
        on_the_beat = step % max(1, self._steps // _LINES_PER_RUN) == 0 or step == self._steps
        return on_the_beat or time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES

    def _status(self, line: dict[str, Any]) -> str:
        seconds = max(1e-9, sum(recent["seconds"] for recent in self._recent))
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round((self._steps - line["step"]) * seconds / len(self._recent)))
        return f"loss {line['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"


@contextmanager
def counting_rows(*, shown: bool) -> Iterator[Callable[[int], None] | None]:
    """Gives a function to call with the number of rows encoded so far. Only a terminal shows the count."""
    out = console(stderr=True)
    if not (shown and out.is_interactive):
        yield None
        return
    with out.status("Reading rows") as status:
        yield lambda rows: status.update(f"Encoded {rows:,} rows")
