"""All that a run writes: its steps, its checkpoints, its model, and what it tells trackers.

Nothing in the folder is touched before the first step has succeeded.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from batchwright.errors import BatchwrightError
from batchwright.run_folder import STEP_LOG, RunRecord, flush_to_disk, read_steps
from batchwright.training import checkpoints, folder, state
from batchwright.training.checkpoints import Progress
from batchwright.training.model_files import gather_weights, write_model
from batchwright.training.passes import Passes

_TRACKED = ("loss", "learning_rate", "grad_norm", "tokens", "computed_tokens", "seconds", "eval_loss")


class Journal:
    def __init__(self, passes: Passes, progress: Progress) -> None:
        self.passes, self.progress, self.engine = passes, progress, passes.engine
        self.folder = self.engine.job.folder
        self._steps_before = progress.step
        self._begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self.engine.accelerator.trackers:
            tracker.finish()

    def add_step(self, line: dict[str, Any]) -> None:
        def add() -> None:
            folder.append_step(self.folder, line)
            values = {name: line[name] for name in _TRACKED if line.get(name) is not None}
            self.engine.accelerator.log(values, step=line["step"])

        self._on_main(add)

    def save_checkpoint(self) -> None:
        self._on_main(lambda: flush_to_disk(self.folder / STEP_LOG))
        if self.passes.scale:
            self.progress.loss_scale = dataclasses.asdict(self.passes.scale)
        with folder.writing_to(self.folder):
            state.save(self.engine, self.progress, self._record())

    def save_model(self) -> None:
        weights = gather_weights(self.engine)
        self.engine.ranks.from_main(lambda: self._refuse_diverged(weights))

        def publish() -> None:
            record = dataclasses.replace(self._record(), metrics=self._final_metrics())
            folder.publish(self.folder, lambda staging: write_model(self.engine, weights, staging), record)
            if not self.engine.settings.save_every:  # nobody asked for them, and they are thrice the model's size
                checkpoints.remove_after(self.folder, 0)
                with suppress(OSError):
                    (self.folder / checkpoints.FOLDER).rmdir()

        self._on_main(publish)
        self.engine.ranks.wait()

    def _refuse_diverged(self, weights: dict[str, Any]) -> None:
        """No later step's loss will show what the last update did."""
        progress, settings = self.progress, self.engine.settings
        lost_eval = progress.eval_loss_before is not None and progress.eval_loss is None and not progress.best_step
        # In fp16 an evaluation can overflow while the weights are sound.
        if (lost_eval and settings.precision != "fp16") or not all(
            weights[name].isfinite().all() for name in self.engine.trained
        ):
            raise BatchwrightError(
                f"After step {progress.step} the weights or the eval loss are not finite, so no model was saved.",
                f"Lower --learning-rate from {settings.learning_rate:g}.",
            )

    def _on_main(self, write: Callable[[], None]) -> None:
        if not self.engine.ranks.is_main:
            return
        with folder.writing_to(self.folder):
            if not self._begun:
                folder.begin(self.folder, self._record(), self._steps_before)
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
        if not first_step and self.progress.eval_loss_before is not None:
            self.engine.accelerator.log({"eval_loss": self.progress.eval_loss_before}, step=0)

    def _record(self) -> RunRecord:
        """With the choices that were made once the model ran."""
        record = self.engine.job.record
        chosen = {"layout": self.passes.plan.layout, "micro_batch_tokens": self.passes.max_tokens}
        return dataclasses.replace(record, settings=record.settings | chosen)

    def _final_metrics(self) -> dict[str, Any]:
        progress, lines = self.progress, read_steps(self.folder)
        last_tenth = [line["loss"] for line in lines[-max(1, len(lines) // 10) :]]
        metrics = {
            "steps": progress.step,
            "train_loss": sum(last_tenth) / len(last_tenth) if last_tenth else None,
            "eval_loss_before": progress.eval_loss_before,
            "eval_loss": progress.best_loss if progress.best_step else progress.eval_loss,
            "best_step": progress.best_step,
            **{name: sum(line[name] for line in lines) for name in ("tokens", "computed_tokens", "seconds")},
        }
        return {name: value for name, value in metrics.items() if value is not None}


def refuse_missing_trackers(names: tuple[str, ...]) -> None:
    """Accelerate would leave one out in silence."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise BatchwrightError(f"There is no tracker {name!r}.", f"Give one of: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise BatchwrightError(f"--report-to needs {name}, which is not installed.", f"Run: pip install {name}")
