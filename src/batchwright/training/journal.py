"""All that a run writes: its steps, its checkpoints, its model, and what it tells trackers.

Nothing in the folder is touched before the first step has succeeded. Only the main rank touches the disk, so ranks
need not share one. In a checkpoint, a tensor's key is its name in the model, followed for an optimizer's moment by
`:exp_avg` or the like.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from batchwright.errors import BatchwrightError
from batchwright.run.checkpoints import Checkpoint, TrainingState, read_tensor
from batchwright.run.record import RunRecord
from batchwright.training.engines.base import Engine
from batchwright.training.model_files import gather_weights, stored_buffers, weights_are_finite, write_model
from batchwright.training.passes import Passes

_REFERENCES = "reference scores"


class Journal:
    def __init__(self, passes: Passes, state: TrainingState) -> None:
        self.passes, self.state, self.engine = passes, state, passes.engine
        self.folder = self.engine.run.folder
        self._steps_before = state.step
        self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self.engine.accelerator.trackers:
            tracker.finish()

    def add_step(self, line: dict[str, Any]) -> None:
        def add() -> None:
            self.folder.append_step(line)
            values = {name: value for name, value in line.items() if name != "step" and value is not None}
            self.engine.accelerator.log(values, step=line["step"])

        self._on_main(add)

    def save_checkpoint(self) -> None:
        if self.passes.scale:
            self.state.loss_scale = self.passes.scale.to_json()

        def write() -> None:
            self.folder.flush_steps()
            self.folder.checkpoints.write(
                chain(_tensors(self.engine), _references(self.state)), self.state, self._record()
            )
            self.folder.checkpoints.prune(self.engine.settings.keep_checkpoints)

        self._on_main(write)
        if not self.engine.ranks.is_main:
            deque(_tensors(self.engine), maxlen=0)  # gathering takes every rank
        self.engine.ranks.wait()

    def save_model(self) -> None:
        finite = weights_are_finite(self.engine)
        self.engine.ranks.from_main(lambda: self._refuse_diverged(finite))

        def publish() -> None:
            record = dataclasses.replace(self._record(), metrics=self._final_metrics())
            self.folder.flush_steps()
            self.folder.publish(partial(write_model, self.engine), record, trained_here=True)
            if not self.engine.settings.save_every:  # nobody asked for them, and they are thrice the model's size
                self.folder.checkpoints.remove_all()

        self._on_main(publish)
        if not self.engine.ranks.is_main:
            deque(gather_weights(self.engine), maxlen=0)
        self.engine.ranks.wait()

    def _refuse_diverged(self, finite: bool) -> None:
        """No later step's loss will show what the last update did."""
        state, settings = self.state, self.engine.settings
        lost_eval = state.eval_loss_before is not None and state.eval_loss is None and not state.best_step
        # In fp16 an evaluation can overflow while the weights are sound.
        if (lost_eval and settings.precision != "fp16") or not finite:
            raise BatchwrightError(
                f"After step {state.step} the weights or the eval loss are not finite, so no model was saved.",
                f"Lower --learning-rate from {settings.learning_rate:g}.",
            )

    def _on_main(self, write: Callable[[], None]) -> None:
        if not self.engine.ranks.is_main:
            return
        with self.folder.writing():
            if not self._begun:
                self.folder.begin(self._record(), self._steps_before)
                self._start_trackers()
                self._begun = True
            write()

    def _start_trackers(self) -> None:
        settings = {
            name: value for name, value in self._record().settings.items() if isinstance(value, str | int | float)
        }
        first_step = self._steps_before and self._steps_before + 1
        # TensorBoard hides what an earlier or a crashed run logged from that step on.
        self.engine.accelerator.init_trackers("batchwright", settings, {"tensorboard": {"purge_step": first_step}})
        if not first_step and self.state.eval_loss_before is not None:
            self.engine.accelerator.log({"eval_loss": self.state.eval_loss_before}, step=0)

    def _record(self) -> RunRecord:
        """With the choices that were made once the model ran."""
        record = self.engine.run.record
        chosen = {"layout": self.passes.plan.layout, "micro_batch_tokens": self.passes.max_tokens}
        return dataclasses.replace(record, settings=record.settings | chosen)

    def _final_metrics(self) -> dict[str, Any]:
        state, lines = self.state, self.folder.steps()
        last_tenth = [line["loss"] for line in lines[-max(1, len(lines) // 10) :]]
        metrics = {
            "steps": state.step,
            "train_loss": sum(last_tenth) / len(last_tenth) if last_tenth else None,
            "eval_loss_before": state.eval_loss_before,
            "eval_loss": state.best_loss if state.best_step else state.eval_loss,
            **state.figures,
            "best_step": state.best_step,
            **{name: sum(line[name] for line in lines) for name in ("tokens", "computed_tokens", "seconds")},
        }
        return {name: value for name, value in metrics.items() if value is not None}


def restore(engine: Engine, path: Path) -> TrainingState:
    def read_index() -> tuple[TrainingState, dict[str, Path]]:
        checkpoint = Checkpoint.open(path)
        assert checkpoint is not None
        return checkpoint.state, checkpoint.tensor_files()

    state, files = engine.ranks.from_main(read_index)
    buffers = stored_buffers(engine.module.model)
    for key, file in files.items():
        tensor = engine.ranks.tensor_from_main(partial(read_tensor, file, key))
        name, _, moment = key.partition(":")
        if key == _REFERENCES:
            state.references = dict(zip(tensor[0].tolist(), tensor[1].view(torch.float64).tolist(), strict=True))
        elif name in buffers:
            buffers[name].copy_(tensor)
        else:
            engine.scatter(name, moment or None, tensor)
    engine.set_step_count(state.step)
    return state


def _references(state: TrainingState) -> Iterator[tuple[str, torch.Tensor]]:
    if state.references:
        scores = torch.tensor(list(state.references.values()), dtype=torch.float64)
        yield _REFERENCES, torch.stack([torch.tensor(list(state.references)), scores.view(torch.int64)])


def _tensors(engine: Engine) -> Iterator[tuple[str, torch.Tensor]]:
    """Frozen weights are left out: the model that the run began with has them."""
    moments = engine.moments()
    for name in engine.trained:
        for moment in (None, *moments):
            if (tensor := engine.gather(name, moment)) is not None:
                yield f"{name}:{moment}" if moment else name, tensor
    yield from stored_buffers(engine.module.model).items()
