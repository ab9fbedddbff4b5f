"""Follow a plain training loop through one pass over its data, with nothing updated.

The first steps are real. After them the model's outputs are fake, so the loop's own code shows what every batch becomes
on its way to the model and the loss, whether it comes from a DataLoader or is cut from a list. The script is stopped
when the loader runs out, when the batches start to repeat, or when the loop is left.
"""

import ast
import dis
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import torch

from batchwright.checks.code_lines import here, syntax, user_frames
from batchwright.checks.events import NoLabelsReachedModel
from batchwright.checks.findings import first_line
from batchwright.checks.hooks import Hooks, changed
from batchwright.checks.observations import Observations
from batchwright.checks.scanning.collation import Fetched, fetch
from batchwright.checks.scanning.scanner import SplitScanner
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import BatchView, view_of
from batchwright.checks.verdict import apply_rules
from batchwright.checks.watching import common
from batchwright.checks.watching.call_recorder import Call, CallRecorder, Loss
from batchwright.checks.watching.common import note_gradients
from batchwright.checks.watching.loop_batches import Accumulation, LoaderPass, Loaders, Repeats, Routes, variable_names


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


_REAL_STEPS = 2


class LoopWatch:
    def __init__(self, seen: Observations, begin: Callable[[], None], stop: Callable[[], NoReturn]) -> None:
        """`begin` is called at the first backward pass in a loop; `stop` ends the script."""
        self._seen, self._begin, self._stop = seen, begin, stop
        self.recorder = CallRecorder(seen.step_crashes.append)
        self._loaders, self._routes = Loaders(seen), Routes()
        self._accumulation, self._repeats = Accumulation(), Repeats()
        self._optimizers: list[Any] = []
        self._latest: LoaderPass | None = None
        self._training: LoaderPass | None = None
        self._scanners: dict[str, SplitScanner] = {}
        self._loops: list[Loop] = []
        self._forward_lines: dict[Any, int] = {}
        self._names: dict[int, str] = {}
        self._end_tracing: Callable[[], None] = lambda: None
        self._steps = self._real_steps = 0

    def watch(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self.recorder.on_call, self.recorder.on_backward = self._forward, self._backward
        self._loaders.watch(hooks, lambda split: None if self.recorder.paused else self._follow(split))
        hooks.wrap(torch.optim.Optimizer, "__init__", self._idle_optimizer)
        hooks.enter_context(self.recorder.watching())
        hooks.callback(lambda: self._end_tracing())

    @property
    def has_trained(self) -> bool:
        return self._steps > 0

    @property
    def has_material(self) -> bool:
        return bool(self._steps or self.recorder.calls or (self._latest and self._latest.current))

    def _idle_optimizer(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        def step(optimizer: Any, closure: Any = None, **_: Any) -> Any:
            loss = closure() if closure else None
            self._accumulation.end_step()
            return loss

        original(optimizer, *args, **kwargs)
        optimizer.step = types.MethodType(step, optimizer)
        self._optimizers += [] if self.recorder.paused else [optimizer]

    def _follow(self, split: Split) -> Iterator[Any]:
        current = LoaderPass(split, fetch(split, self._seen))
        try:
            yield from self._batches(current)
        finally:
            current.closed = True
        if current is self._training:
            self.finish(complete=True)
        current.current = None

    def _batches(self, current: LoaderPass) -> Iterator[Any]:
        for count in range(2 if self._steps and self._training else 1 << 62):  # other loaders are read at the end
            with untraced(), changed(self.recorder, "paused", True):
                fetched = next(current.batches, None)
            if fetched is None:
                break
            current.current, self._latest = fetched, current
            if fetched.error is not None and (fetched.batch is None or not (fetched.faults or count)):
                raise fetched.error
            yield fetched.batch

    def _forward(self, model: Any) -> None:
        seen = self._seen
        if not self._steps:
            self._forward_lines = {frame: frame.f_lineno for frame in user_frames()}
            seen.lines.model = seen.lines.model or here()
            del self.recorder.calls[:-8], self.recorder.losses[:-8]
            if seen.profile is None and self._latest and self._latest.split.batch_size != 1:
                common.lend_pad_id(seen, seen.use_model(model), self._hooks)
        last = self.recorder.calls[-1] if self.recorder.calls else None
        if last and not last.learning and not last.model.training and last.model is model:
            self._evaluated(*self.recorder.take())

    def _evaluated(self, call: Call | None, losses: list[Loss]) -> None:
        """A pass that no backward followed. Where the loop cuts its own batches, eval is seen only here."""
        view = self._view(call, losses) if call and self._steps and self._training is None else None
        if view and not self._repeats.seen("eval", view):
            self._scanner("eval", None).add(None, view)

    def _backward(self) -> None:
        with untraced():
            loops = self._loops or running_loops()
            self._record_step()
        if not self._loops and loops:
            self._loops = loops
            self._end_tracing = call_on_leaving(loops[0], self._left)
            self._begin()
        if self._repeats.all_seen or (self._steps > _REAL_STEPS and self._seen.profile is None):
            self.finish(complete=self._repeats.all_seen)

    def _left(self) -> None:
        self.finish(complete=self._training is None)

    def _record_step(self) -> None:
        seen, recorder = self._seen, self.recorder
        if not self._loops:
            self._restart()
        call, losses = recorder.take()
        view = self._view(call, losses) if call else None
        fetched = self._training.current if self._training else None
        scanner = self._scanner("train", self._training)
        if self._training is None and view is not None and not self._repeats.seen("train", view):
            scanner.add(None, view)
            self._repeats.all_seen |= scanner.facts.read >= 10 * seen.options.stream_rows
        elif self._training is not None and fetched is not None:
            scanner.add(fetched, view)
            self._training.current = None
        if call and view:
            self._routes.learn(fetched, view)
            self._accumulation.add(call, view)
        self._steps += 1
        self._real_steps += not recorder.faking
        if self._steps == 1:
            note_gradients(seen, self._trained(call), self._optimizers, cut_off=recorder.cut_off)
        if self._steps >= _REAL_STEPS and not recorder.faking and running_loops():
            recorder.faking = True
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def _restart(self) -> None:
        """A backward pass outside any loop was a trial of the user's own."""
        self._training = None if self._latest is None or self._latest.closed else self._latest
        self._names = variable_names()
        self._seen.lines.training = here()
        self._seen.row_facts.clear()
        self._scanners, self._steps, self._repeats = {}, 0, Repeats()

    def _trained(self, call: Call | None) -> Any:
        """A frozen backbone may well serve a head that is trained."""
        held = (p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"])
        return None if call is None or any(parameter.grad is not None for parameter in held) else call.model

    def _view(self, call: Call, losses: list[Loss]) -> BatchView | None:
        return view_of(self._seen.use_model(call.model), call.inputs, losses)

    def _scanner(self, name: str, source: LoaderPass | None) -> SplitScanner:
        if name not in self._scanners:
            by_hand = Split(
                name=name, dataset=None, collate=id, batch_size=None, held_out=name != "train", place=here()
            )
            self._scanners[name] = common.open_scanner(self._seen, source.split if source else by_hand)
        return self._scanners[name]

    def finish(self, *, complete: bool) -> NoReturn:
        self._conclude(complete=complete)
        self._seen.not_covered(
            f"Whatever follows the first pass of the loop at {self._seen.location(self._seen.lines.training)}."
        )
        self._stop()

    def crashed(self, error: BaseException) -> None:
        """The script died. Read the rest of the data without it."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = variable_names([scope for frame in frames for scope in (frame.f_locals, frame.f_globals)] or [{}])
        self._names = names | self._names
        if not self._steps and self._latest and self._latest.current:
            self._training = self._latest
        with changed(self.recorder, "paused", True):
            self._explain(error)
        self._conclude(complete=False)

    def ended(self) -> None:
        self._conclude(complete=self._training is None)

    def _explain(self, error: BaseException) -> None:
        seen, (call, losses) = self._seen, self.recorder.take()
        scanner = self._scanner("train", self._training)
        fetched = self._training.current if self._training else None
        view = self._view(call, losses) if call and not (self._steps and not call.learning) else None
        if fetched and not (view or fetched.faults):
            fault = common.unusable(fetched, scanner.facts.split) or common.stray_text(fetched, error)
            fetched.faults += [fault] if fault else []
        if fetched or view:
            scanner.add(fetched, view)
            scanner.flush()
        if view:
            self._routes.learn(fetched, view)
        no_loss = isinstance(error, AttributeError | TypeError | KeyError) and (
            "None" in str(error) or "loss" in str(error)
        )
        if view and no_loss and view.target is None and not self._steps:
            seen.events.append(NoLabelsReachedModel(scanner.facts, loss_needed=True))
        elif self.recorder.faking and not self._before_forward(error):
            seen.not_covered(f"The rest of the loop, which needs the model's real output ({first_line(error)}).")
        elif not (fetched and (fetched.error is error or fetched.faults)):
            seen.other_crashes.append(error)

    def _before_forward(self, error: BaseException) -> bool:
        """A crash while a batch is being made is the script's own; after that, fake outputs may be to blame."""
        loop = self._loops[-1] if self._loops else None
        lines = dict(traceback.walk_tb(error.__traceback__))
        if loop is None or loop.frame not in lines:
            return False
        return loop.lines.start <= lines[loop.frame] <= self._forward_lines.get(loop.frame, 0)

    def _conclude(self, *, complete: bool) -> None:
        self._end_tracing()
        seen, self.recorder.paused = self._seen, True
        self._evaluated(*self.recorder.take())
        train = self._scanner("train", self._training)
        if self._training is not None:
            common.scan(train, self._training.batches, self._routed)
        for scanner in self._scanners.values():
            scanner.flush()
            scanner.facts.finished |= complete and train.facts.read < 10 * seen.options.stream_rows
        for split in self._loaders.others(self._training.split if self._training else None, self._names):
            facts = common.scan_split(seen, split, self._routed, as_given=self._routes.takes_ids_as_given)
            self._routes.try_forward(seen, facts)
        if seen.step_crashes and common.lacks_labels(train.facts):
            seen.events.append(NoLabelsReachedModel(train.facts, loss_needed=True))
        if self._real_steps:
            seen.covered(
                f"Forward and backward passes of your loop on {self._real_steps} batch(es), with no optimizer step."
            )
        else:
            seen.not_covered("A whole forward and backward pass: none could be made.")
        seen.events.append(self._accumulation.event())
        apply_rules(seen)

    def _routed(self, fetched: Fetched) -> BatchView | None:
        return self._routes.view(self._seen, fetched)
