"""Follow a plain training loop through one pass over its data, its evaluation, and into its second epoch.

The first steps are real. After them the model's outputs are fake, so the loop's own code shows what every batch becomes
on its way to the model and the loss, whether it comes from a DataLoader or is cut from a list. The script is stopped
at the second epoch's first backward pass, when the batches start to repeat, or when the loop is left.
"""

import ast
import dis
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from batchwright.checks.code_lines import here, syntax, user_frames, variable_scopes
from batchwright.checks.events import NoLabelsReachedModel
from batchwright.checks.findings import first_line
from batchwright.checks.fixes.names import note_names
from batchwright.checks.hooks import Hooks, changed
from batchwright.checks.observations import Observations
from batchwright.checks.rehearsal.of_loop import LoopRehearsal
from batchwright.checks.rehearsal.schedule import can_stop_early, turns_of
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
    node: ast.For | ast.While

    @property
    def lines(self) -> range:
        return range(self.node.lineno, (self.node.end_lineno or 0) + 1)


def running_loops() -> list[Loop]:
    """The user's loops around the current line, outermost first."""
    loops = []
    for frame in reversed(list(user_frames())):
        nodes = (node for node in syntax(frame.f_code.co_filename) if isinstance(node, ast.For | ast.While))
        own = [Loop(frame, node) for node in nodes if node.lineno >= frame.f_code.co_firstlineno]
        loops += sorted((loop for loop in own if frame.f_lineno in loop.lines), key=lambda loop: loop.node.lineno)
    return loops


def epochs_around() -> int | None:
    """Asked as a loader begins: how often the run goes through it, where the loops' heads say so."""
    if not (loops := running_loops()):
        return None
    inner = loops.pop()
    if inner.frame.f_lineno >= inner.node.body[0].lineno or can_stop_early(inner.node):
        return None
    return 1 if not loops else turns_of(loops[0].node, loops[0].frame) if len(loops) == 1 else None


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
_SMALL_NETWORK, _PASSES_OF_A_SMALL_NETWORK = 20_000_000, 24
"""A network that is not from transformers cannot be faked, so all of its passes are real."""


class LoopWatch:
    def __init__(self, seen: Observations, begin: Callable[[], None], stop: Callable[[], NoReturn]) -> None:
        """`begin` is called at the first backward pass in a loop; `stop` ends the script."""
        self._seen, self._begin, self._stop = seen, begin, stop
        self.recorder = CallRecorder(seen.step_crashes.append)
        self._loaders, self._routes = Loaders(seen), Routes()
        self._accumulation, self._repeats = Accumulation(), Repeats()
        self._rehearsal = LoopRehearsal(seen, self.recorder, self._stepped)
        self._epoch_over = self._whole_run = self._in_a_loop = False
        self._latest: LoaderPass | None = None
        self._training: LoaderPass | None = None
        self._scanners: dict[str, SplitScanner] = {}
        self._loops: list[Loop] = []
        self._forward_lines: dict[Any, int] = {}
        self._names: dict[int, str] = {}
        self._end_tracing: Callable[[], None] = lambda: None
        self._steps = self._real_steps = self._batch = 0

    def watch(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self.recorder.on_call, self.recorder.on_backward = self._forward, self._backward
        self._loaders.watch(hooks, lambda split: None if self.recorder.paused else self._follow(split))
        self.recorder.before_backward = self._rehearsal.updates.settle
        self.recorder.on_decoder_labels = partial(common.note_decoder_labels, self._seen)
        self._rehearsal.updates.watch(hooks)
        hooks.enter_context(self.recorder.watching())
        hooks.callback(lambda: self._end_tracing())

    @property
    def has_trained(self) -> bool:
        return self._steps > 0

    @property
    def has_material(self) -> bool:
        last = self.recorder.calls[-1] if self.recorder.calls else None
        trains = last and last.learning and (last.failed or "labels" in last.inputs or self._in_a_loop)
        return bool(self._steps or trains or (self._latest and self._latest.current))

    @property
    def _optimizers(self) -> list[Any]:
        return self._rehearsal.updates.optimizers

    def _stepped(self, real: bool) -> None:
        self._accumulation.end_step()
        if real and not self._epoch_over:  # the next pass shows what the step did
            self.recorder.trace.updates += 1
            self.recorder.faking = False

    def _follow(self, split: Split) -> Iterator[Any]:
        current = LoaderPass(split, fetch(split, self._seen), epochs=epochs_around())
        try:
            yield from self._batches(current)
        finally:
            current.closed = True
        current.current = None
        if current is self._training:
            self._end_epoch()

    def _end_epoch(self) -> None:
        assert self._training is not None
        facts = self._scanner("train", self._training).facts
        if self._seen.profile is None or self._seen.step_crashes or not self._loops or facts.split.streams:
            self._whole_run = self._training.epochs == 1 and not facts.split.streams
            self.finish(complete=True)
        self._epoch_over = self.recorder.faking = self._loaders.closed = True

    def _batches(self, current: LoaderPass) -> Iterator[Any]:
        for count in range(2 if self._steps and self._training else 1 << 62):  # other loaders are read at the end
            with untraced(), changed(self.recorder, "paused", True):
                fetched = next(current.batches, None)
            if fetched is None:
                break
            current.current, current.count, self._latest = fetched, count, current
            if fetched.error is not None and (fetched.batch is None or not (fetched.faults or count)):
                raise fetched.error
            yield fetched.batch

    def _forward(self, model: Any) -> None:
        seen = self._seen
        if not self._steps:
            self._forward_lines = {frame: frame.f_lineno for frame in user_frames()}
            self._in_a_loop = torch.is_grad_enabled() and bool(running_loops())
            seen.lines.model = seen.lines.model or here()
            del self.recorder.calls[:-8], self.recorder.losses[:-8]
            if seen.profile is None and self._latest and self._latest.split.batch_size != 1:
                common.lend_pad_id(seen, seen.use_model(model), self._hooks)
        if self._training and self._latest is not self._training and not torch.is_grad_enabled():
            self._rehearsal.note_evaluation(model, self.recorder.dropout_of(model))
        last = self.recorder.calls[-1] if self.recorder.calls else None
        if last and not last.learning and not last.model.training and last.model is model:
            self._evaluated(*self.recorder.take())

    def _evaluated(self, call: Call | None, losses: list[Loss]) -> None:
        """A pass that no backward followed. Where the loop cuts its own batches, eval is seen only here."""
        view = self._view(call, losses) if call and self._steps and self._training is None else None
        if view and not self._repeats.seen("eval", view):
            self._scanner("eval", None).add(None, view)

    def _backward(self) -> None:
        if self._epoch_over:
            self._rehearsal.note_mode(self.recorder.take()[0])
            self._whole_run = True
            self.finish(complete=True)
        with untraced():
            loops = self._loops or running_loops()
            self._record_step()
        if not self._loops and loops:
            self._loops = loops
            self._end_tracing = call_on_leaving(loops[0], self._left)
            self._begin()
        if self._repeats.all_seen or (self._seen.profile is None and self._steps > self._most_real_passes()):
            self.finish(complete=self._repeats.all_seen)

    def _most_real_passes(self) -> int:
        size = sum(weight.numel() for root in self.recorder.trace.roots.values() for weight in root.parameters())
        return _PASSES_OF_A_SMALL_NETWORK if size < _SMALL_NETWORK else _REAL_STEPS

    def _left(self) -> None:
        self._whole_run = True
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
        self._rehearsal.note_backward(call, self._identity(view))
        if self._steps >= _REAL_STEPS and not recorder.faking and seen.profile is not None and running_loops():
            recorder.faking = True

    def _identity(self, view: BatchView | None) -> int:
        """Several backward passes may serve one batch, as in adversarial training."""
        if self._training is not None:
            return self._training.count
        self._batch = self._batch if view is None else hash(view.ids.tobytes())
        return self._batch if self._seen.profile else self._steps

    def _restart(self) -> None:
        """A backward pass outside any loop was a trial of the user's own."""
        self._training = None if self._latest is None or self._latest.closed else self._latest
        self._names = variable_names()
        self._seen.lines.training = here()
        self._seen.row_facts.clear()
        self._scanners, self._steps, self._repeats = {}, 0, Repeats()
        self._rehearsal.restart()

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
        self._seen.not_covered(f"Whatever follows the first epoch of the loop at {self._seen.location(None)}.")
        self._stop()

    def crashed(self, error: BaseException) -> None:
        """The script died. Read the rest of the data without it."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = variable_names([scope for frame in frames for scope in (frame.f_locals, frame.f_globals)] or [{}])
        self._names = names | self._names
        if not self._steps and self._latest and self._latest.current:
            self._training = self._latest
        with changed(self.recorder, "paused", True):
            if self._epoch_over:
                self._seen.not_covered(f"The end of the epoch, which may need real outputs ({first_line(error)}).")
            else:
                self._explain(error)
        self._conclude(complete=False)

    def ended(self) -> None:
        self._conclude(complete=self._training is None)

    def _explain(self, error: BaseException) -> None:
        seen, (call, losses) = self._seen, self.recorder.take()
        scanner = self._scanner("train", self._training)
        fetched = self._training.current if self._training else None
        view = self._view(call, losses) if call and (call.learning or (fetched and call.failed)) else None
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
        no_loss |= "cannot be converted to Scalar" in str(error)  # output[0] is the logits where there is no loss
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
        self._rehearsal.updates.backup.restore()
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
        epochs = self._training.epochs if self._training else 1 if self._whole_run else None
        updates = self._rehearsal.conclude(whole_run=self._whole_run, epochs=epochs)
        if self._real_steps:
            passes = f"Forward and backward passes of your loop on {self._real_steps} batch(es)"
            seen.covered(f"{passes}, with {updates} real optimizer step(s).")
        else:
            seen.not_covered("A whole forward and backward pass: none could be made.")
        seen.events.append(self._accumulation.event())
        note_names(seen, variable_scopes(), self._optimizers)
        apply_rules(seen)

    def _routed(self, fetched: Fetched) -> BatchView | None:
        return self._routes.view(self._seen, fetched)
