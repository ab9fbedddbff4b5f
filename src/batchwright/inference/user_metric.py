"""A metric that the user wrote: a function, or its place in a Python file."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from batchwright.errors import BatchwrightError
from batchwright.metrics import Answers, Metrics, finite
from batchwright.writing import expand_home

_CURE = "Give a function of predictions and references, or name one as FILE.py:NAME."


@dataclass(frozen=True)
class UserMetric:
    function: Callable[..., object]
    """Takes predictions and references, and the rows if it has a parameter `rows`."""
    file: Path | None = None

    @classmethod
    def of(cls, metric: object) -> "UserMetric | None":
        if metric is None or callable(metric):
            return None if metric is None else cls(metric)
        path, _, name = metric.rpartition(":") if isinstance(metric, str) else ("", "", "")
        if not (path and name.isidentifier()):
            raise BatchwrightError(f"metric cannot be {metric!r:.200}.", _CURE)
        file = Path(expand_home(path)).absolute()
        if not file.is_file():
            raise BatchwrightError(f"There is no file {path}.", _CURE)
        sys.path.append(str(file.parent))  # for the modules beside it, which its function may import later
        found = _explained(file, lambda: runpy.run_path(str(file)))
        if not callable(found.get(name)):
            raise BatchwrightError(f"{path} has no function {name!r}.", _CURE)
        return cls(found[name], file)

    @cached_property
    def wants_rows(self) -> bool:
        with suppress(ValueError):  # a built-in may have no signature
            return "rows" in inspect.signature(self.function).parameters
        return False

    def compute(self, predictions: Answers, references: Answers, rows: Sequence[object]) -> Metrics:
        def call() -> Any:
            return self.function(list(predictions), list(references), **{"rows": list(rows)} if self.wants_rows else {})

        result = call() if self.file is None else _explained(self.file, call)
        name = getattr(self.function, "__name__", "")
        named = result if isinstance(result, Mapping) else {name if name.isidentifier() else "metric": result}
        try:
            return {str(name): finite(value) for name, value in named.items()}
        except (TypeError, ValueError) as error:
            raise BatchwrightError(
                f"The metric function returned {result!r:.200}.", "Return a number, or a dict of numbers."
            ) from error


def _explained(file: Path, run: Callable[[], object]) -> Any:
    """A fault in the user's file is named by its line, and what the file prints stays out of our results."""
    try:
        with redirect_stdout(sys.stderr):
            return run()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise BatchwrightError(
            f"{place}: {type(error).__name__}: {error}", "Mend the metric's file. --debug shows the traceback."
        ) from error
