"""Find the loop that is running, and stop the script the moment it is left."""

import ast
import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from batchwright.checks.places import syntax, user_frames


@dataclass(frozen=True)
class Loop:
    frame: FrameType
    lines: range


def running_loops() -> list[Loop]:
    """The user's loops around the current line, outermost first."""
    loops = []
    for frame in reversed(list(user_frames())):
        nodes = (node for node in syntax(frame.f_code.co_filename) if isinstance(node, ast.For | ast.While))
        spans = [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes]
        inside = [span for span in spans if frame.f_lineno in span and span.start >= frame.f_code.co_firstlineno]
        loops += [Loop(frame, span) for span in sorted(inside, key=lambda span: span.start)]
    return loops


def call_on_leaving(loop: Loop, leave: Callable[[], None]) -> Callable[[], None]:
    """Not when an exception leaves it: that is reported as a crash. Gives a function that ends the watch."""
    before, handling = sys.gettrace(), sys.exc_info()[1]

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        outside = event == "line" and frame.f_lineno not in loop.lines and sys.exc_info()[1] is handling
        returns = event == "return" and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        if outside or returns:
            leave()
        return trace

    def end() -> None:
        loop.frame.f_trace = None
        sys.settrace(before)

    loop.frame.f_trace = trace
    sys.settrace(lambda frame, event, argument: None)
    return end


@contextmanager
def untraced() -> Iterator[None]:
    """Tracing slows every call, and only the loop's own frame needs it."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
