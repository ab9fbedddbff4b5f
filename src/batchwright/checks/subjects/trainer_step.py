"""Run a Trainer's own training step, for real or with a hollow model."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from batchwright.checks.findings import Finding, worked
from batchwright.checks.patching import Patches, changed
from batchwright.checks.places import Place, written_by_user
from batchwright.checks.profile import is_stock
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.salvage import same_kind
from batchwright.checks.scanning.views import View, view_of
from batchwright.checks.spy import ModelSpy
from batchwright.checks.subject import Subject


class _Idle(torch.optim.SGD):
    """For a training step that calls the optimizer itself."""

    def step(self, closure: Any = None) -> Any:
        return None

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass


class Stepper:
    def __init__(self, subject: Subject, trainer: Any, patches: Patches) -> None:
        self._subject, self._trainer = subject, trainer
        self.spy = ModelSpy(self._crashed)
        self.optimizers = [trainer.optimizer] if trainer.optimizer is not None else []
        own_step = written_by_user(trainer.compute_loss) or written_by_user(trainer.training_step)
        self.is_custom = (
            own_step or getattr(trainer, "compute_loss_func", None) is not None or not is_stock(trainer.model)
        )
        """The batch may change on its way to the model and the loss, so each one has to be followed there."""
        trainer.optimizer = _Idle(trainer.model.parameters(), lr=0.0)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 1.0)
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        patches.set(trainer.accelerator, "backward", lambda loss, **_: loss.backward())
        self._accept_item_count()

    def _crashed(self, error: Exception) -> None:
        self._subject.step_crashes.append(error)

    def _accept_item_count(self) -> None:
        trainer = self._trainer
        for name in ("compute_loss", "training_step"):
            method = getattr(trainer, name)
            parameters = inspect.signature(method).parameters.values()
            if any(p.name == "num_items_in_batch" or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters):
                continue
            count = len(parameters)
            setattr(
                trainer, name, lambda *args, num_items_in_batch=None, _m=method, _n=count, **kw: _m(*args[:_n], **kw)
            )
            message = f"Trainer now passes num_items_in_batch to {name}, and this override does not take it."
            signature = f"{name}({', '.join(['self', *map(str, parameters)])}"
            place = Place(method.__code__.co_filename, method.__code__.co_firstlineno)
            fix = worked(f"def {signature}, num_items_in_batch=None):")
            self._subject.findings.append(
                Finding("removed-argument", "error", message, f"{signature})", str(place), fix)
            )

    def item_count(self, batches: list[Any]) -> Any:
        """What this version of Trainer passes as num_items_in_batch."""
        samples = self._trainer.get_batch_samples
        device = [self._trainer.args.device] if "device" in inspect.signature(samples).parameters else []
        with suppress(Exception):
            return samples(iter(batches), len(batches), *device)[1]
        return None

    def step(self, batch: Any, count: Any) -> Any:
        trainer, model = self._trainer, self._trainer.model
        halves = {parameter.dtype for parameter in model.parameters()} - {torch.float32} if not self.spy.hollow else ()
        mixed = halves and any(
            self._subject.asked.get(name) or getattr(trainer.args, name) for name in ("fp16", "bf16")
        )
        with torch.autocast(trainer.args.device.type, dtype=next(iter(halves))) if mixed else nullcontext():
            return trainer.training_step(model, same_kind(batch, batch) if isinstance(batch, Mapping) else batch, count)

    def train(self, batch: Any) -> float | None:
        """A real forward and backward pass. None if it crashes."""
        crashes, count = len(self._subject.step_crashes), self.item_count([batch])
        self.spy.hollow = False
        try:
            with self.spy.watching():
                loss = self.step(batch, count)
        except Exception as error:
            self._crashed(error)
        self.spy.take()
        return float(loss) if len(self._subject.step_crashes) == crashes else None

    def look(self, fetched: Fetched) -> View | None:
        """The batch as the model and the loss get it."""
        subject = self._subject
        if not isinstance(fetched.batch, Mapping):
            return None
        if not self.is_custom:
            assert subject.profile is not None
            return view_of(subject.profile, self._as_trl_calls(fetched.batch))
        self.rehearse(fetched.batch)
        call, losses = self.spy.take()
        return None if call is None else view_of(subject.use_model(call.model), call.inputs, losses)

    def _as_trl_calls(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        from_trl = self._trainer.compute_loss.__module__.startswith("trl")
        return {**batch, "use_cache": False} if from_trl and "position_ids" in batch else batch

    def rehearse(self, batch: Any) -> Exception | None:
        """A step with a hollow model. Its errors prove nothing by themselves; the real passes report theirs."""
        if not any(is_stock(module) for module in self._trainer.model.modules()):
            return None
        count, model = self.item_count([batch]), self._trainer.model
        with changed(self.spy, "hollow", True), Patches() as patches, self.spy.watching():
            patches.set(model, "train", lambda mode=True: model)
            try:
                self.step(batch, count)
            except Exception as error:
                return error
        return None
