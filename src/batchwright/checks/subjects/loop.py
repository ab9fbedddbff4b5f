"""Follow a plain training loop through one pass over its data, with nothing updated.

The first steps are real. After them the model is hollow, so the loop's own code shows what every batch becomes on its
way to the model and the loss, whether it comes from a DataLoader or is cut from a list. The script is stopped when the
loader runs out, when the batches start to repeat, or when the loop is left.
"""

import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from batchwright.checks.findings import first_line
from batchwright.checks.patching import Patches, changed
from batchwright.checks.places import here, user_frames
from batchwright.checks.scanning.collation import Fetched, fetch
from batchwright.checks.scanning.scanner import Scanner
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import View, view_of
from batchwright.checks.spy import Call, Loss, ModelSpy
from batchwright.checks.subject import Subject
from batchwright.checks.subjects import common
from batchwright.checks.subjects.gradients import judge_gradients
from batchwright.checks.subjects.loop_end import Loop, call_on_leaving, running_loops, untraced
from batchwright.checks.subjects.loop_loaders import Loaders, Pass, variable_names
from batchwright.checks.subjects.loop_steps import Accumulation, Repeats, Routes
from batchwright.checks.verdict import apply_rules

_REAL_STEPS = 2


class LoopWatch:
    def __init__(self, subject: Subject, begin: Callable[[], None], stop: Callable[[], NoReturn]) -> None:
        """`begin` is called at the first backward pass in a loop; `stop` ends the script."""
        self._subject, self._begin, self._stop = subject, begin, stop
        self.spy = ModelSpy(subject.step_crashes.append)
        self._loaders, self._routes = Loaders(subject), Routes()
        self._accumulation, self._repeats = Accumulation(), Repeats()
        self._optimizers: list[Any] = []
        self._latest: Pass | None = None
        self._training: Pass | None = None
        self._scanners: dict[str, Scanner] = {}
        self._loops: list[Loop] = []
        self._forward_lines: dict[Any, int] = {}
        self._names: dict[int, str] = {}
        self._end_tracing: Callable[[], None] = lambda: None
        self._steps = self._real_steps = 0

    def watch(self, patches: Patches) -> None:
        self._patches = patches
        self.spy.on_call, self.spy.on_backward = self._forward, self._backward
        self._loaders.watch(patches, lambda split: None if self.spy.paused else self._follow(split))
        patches.wrap(torch.optim.Optimizer, "__init__", self._idle_optimizer)
        patches.enter_context(self.spy.watching())
        patches.callback(lambda: self._end_tracing())

    @property
    def has_trained(self) -> bool:
        return self._steps > 0

    @property
    def has_material(self) -> bool:
        return bool(self._steps or self.spy.calls or (self._latest and self._latest.current))

    def _idle_optimizer(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        def step(optimizer: Any, closure: Any = None, **_: Any) -> Any:
            loss = closure() if closure else None
            self._accumulation.end_step()
            return loss

        original(optimizer, *args, **kwargs)
        optimizer.step = types.MethodType(step, optimizer)
        self._optimizers += [] if self.spy.paused else [optimizer]

    def _follow(self, split: Split) -> Iterator[Any]:
        current = Pass(split, fetch(split, self._subject))
        try:
            yield from self._batches(current)
        finally:
            current.closed = True
        if current is self._training:
            self.finish(complete=True)
        current.current = None

    def _batches(self, current: Pass) -> Iterator[Any]:
        for count in range(2 if self._steps and self._training else 1 << 62):  # other loaders are read at the end
            with untraced(), changed(self.spy, "paused", True):
                fetched = next(current.batches, None)
            if fetched is None:
                break
            current.current, self._latest = fetched, current
            if fetched.error is not None and (fetched.batch is None or not (fetched.troubles or count)):
                raise fetched.error
            yield fetched.batch

    def _forward(self, model: Any) -> None:
        subject = self._subject
        if not self._steps:
            self._forward_lines = {frame: frame.f_lineno for frame in user_frames()}
            subject.places["model"] = subject.places.get("model") or here()
            del self.spy.calls[:-8], self.spy.losses[:-8]
            if subject.profile is None and self._latest and self._latest.split.batch_size != 1:
                common.lend_pad_id(subject, subject.use_model(model), self._patches)
        last = self.spy.calls[-1] if self.spy.calls else None
        if last and not last.learning and not last.model.training and last.model is model:
            self._evaluated(*self.spy.take())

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
        if self._repeats.all_seen or (self._steps > _REAL_STEPS and self._subject.profile is None):
            self.finish(complete=self._repeats.all_seen)

    def _left(self) -> None:
        self.finish(complete=self._training is None)

    def _record_step(self) -> None:
        subject, spy = self._subject, self.spy
        if not self._loops:
            self._restart()
        call, losses = spy.take()
        view = self._view(call, losses) if call else None
        fetched = self._training.current if self._training else None
        scanner = self._scanner("train", self._training)
        if self._training is None and view is not None and not self._repeats.seen("train", view):
            scanner.add(None, view)
            self._repeats.all_seen |= scanner.ledger.read >= 10 * subject.options.stream_rows
        elif self._training is not None and fetched is not None:
            scanner.add(fetched, view)
            self._training.current = None
        if call and view:
            self._routes.learn(fetched, view)
            self._accumulation.add(call, view)
        self._steps += 1
        self._real_steps += not spy.hollow
        if self._steps == 1:
            judge_gradients(subject, self._trained(call), self._optimizers, cut_off=spy.cut_off)
        if self._steps >= _REAL_STEPS and not spy.hollow and running_loops():
            spy.hollow = True
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def _restart(self) -> None:
        """A backward pass outside any loop was a trial of the user's own."""
        self._training = None if self._latest is None or self._latest.closed else self._latest
        self._names = variable_names()
        self._subject.places["training"] = here()
        self._subject.ledgers.clear()
        self._scanners, self._steps, self._repeats = {}, 0, Repeats()

    def _trained(self, call: Call | None) -> Any:
        """A frozen backbone may well serve a head that is trained."""
        held = (p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"])
        return None if call is None or any(parameter.grad is not None for parameter in held) else call.model

    def _view(self, call: Call, losses: list[Loss]) -> View | None:
        return view_of(self._subject.use_model(call.model), call.inputs, losses)

    def _scanner(self, name: str, source: Pass | None) -> Scanner:
        if name not in self._scanners:
            by_hand = Split(
                name=name, dataset=None, collate=id, batch_size=None, held_out=name != "train", place=here()
            )
            self._scanners[name] = common.open_scanner(self._subject, source.split if source else by_hand)
        return self._scanners[name]

    def finish(self, *, complete: bool) -> NoReturn:
        self._conclude(complete=complete)
        self._subject.not_covered(f"Whatever follows the first pass of the loop at {self._subject.place('training')}.")
        self._stop()

    def crashed(self, error: BaseException) -> None:
        """The script died. Read the rest of the data without it."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = variable_names([scope for frame in frames for scope in (frame.f_locals, frame.f_globals)] or [{}])
        self._names = names | self._names
        if not self._steps and self._latest and self._latest.current:
            self._training = self._latest
        with changed(self.spy, "paused", True):
            self._explain(error)
        self._conclude(complete=False)

    def ended(self) -> None:
        self._conclude(complete=self._training is None)

    def _explain(self, error: BaseException) -> None:
        subject, (call, losses) = self._subject, self.spy.take()
        scanner = self._scanner("train", self._training)
        fetched = self._training.current if self._training else None
        view = self._view(call, losses) if call and not (self._steps and not call.learning) else None
        if fetched and not (view or fetched.troubles):
            trouble = common.unusable(fetched, scanner.ledger.split) or common.stray_text(fetched, error)
            fetched.troubles += [trouble] if trouble else []
        if fetched or view:
            scanner.add(fetched, view)
            scanner.flush()
        if view:
            self._routes.learn(fetched, view)
        no_loss = isinstance(error, AttributeError | TypeError | KeyError) and (
            "None" in str(error) or "loss" in str(error)
        )
        if view and no_loss and view.target is None and not self._steps:
            common.report_missing_labels(subject, scanner.ledger)
        elif self.spy.hollow and not self._before_forward(error):
            subject.not_covered(f"The rest of the loop, which needs the model's real output ({first_line(error)}).")
        elif not (fetched and (fetched.error is error or fetched.troubles)):
            subject.other_crashes.append(error)

    def _before_forward(self, error: BaseException) -> bool:
        """A crash while a batch is being made is the script's own; after that, hollow outputs may be to blame."""
        loop = self._loops[-1] if self._loops else None
        lines = dict(traceback.walk_tb(error.__traceback__))
        if loop is None or loop.frame not in lines:
            return False
        return loop.lines.start <= lines[loop.frame] <= self._forward_lines.get(loop.frame, 0)

    def _conclude(self, *, complete: bool) -> None:
        self._end_tracing()
        subject, self.spy.paused = self._subject, True
        self._evaluated(*self.spy.take())
        train = self._scanner("train", self._training)
        if self._training is not None:
            common.scan(train, self._training.batches, self._routed)
        for scanner in self._scanners.values():
            scanner.flush()
            scanner.ledger.finished |= complete and train.ledger.read < 10 * subject.options.stream_rows
        for split in self._loaders.others(self._training.split if self._training else None, self._names):
            ledger = common.scan_split(subject, split, self._routed, as_given=self._routes.takes_ids_as_given)
            self._routes.try_forward(subject, ledger)
        if subject.step_crashes and common.lacks_labels(train.ledger):
            common.report_missing_labels(subject, train.ledger)
        if self._real_steps:
            subject.covered(
                f"Forward and backward passes of your loop on {self._real_steps} batch(es), with no optimizer step."
            )
        else:
            subject.not_covered("A whole forward and backward pass: none could be made.")
        self._accumulation.judge(subject)
        apply_rules(subject)

    def _routed(self, fetched: Fetched) -> View | None:
        return self._routes.view(self._subject, fetched)
