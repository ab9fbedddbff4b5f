"""What `train` does once the model is saved: score it beside the starting model, report, and upload."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from batchwright.api.opening import Opened
from batchwright.errors import BatchwrightError
from batchwright.inference import hub
from batchwright.inference.sampling import Sample, choose_sample, padding_factor
from batchwright.inference.scoring import Scores, score
from batchwright.options.data import DataOptions
from batchwright.options.inference import InferenceOptions, ResultOptions
from batchwright.preparation.prepare import Prepared
from batchwright.preparation.reading import BadRows
from batchwright.reports.console import print_notice
from batchwright.reports.model_card import model_card
from batchwright.reports.run_page import run_page
from batchwright.reports.scores import row_progress
from batchwright.run_folder import BEFORE, RunRecord, read_steps, write_atomically, write_record
from batchwright.tasks.metrics import UserMetric, require_function
from batchwright.training.hardware import device_kind
from batchwright.training.job import Job
from batchwright.training.passes import is_out_of_memory

REPORT = "report.html"


class WrapUp:
    """`begin` and `finish` are for the main process, and stand on either side of training."""

    def __init__(
        self, job: Job, prepared: Prepared, options: ResultOptions, metric: UserMetric | None, *, trains: bool
    ) -> None:
        """`trains` is False where --resume found the run finished."""
        require_function(metric)
        self._job, self._prepared, self._options, self._metric = job, prepared, options, metric
        self.trains = trains
        settings = job.settings
        self._steps = {"steps": settings.max_steps, "batch_size": settings.batch_size, "seed": settings.seed}
        self._repository: str | None = None
        self._notices: list[str] = []
        self._before: Scores | None = None
        by_name = isinstance(job.model, str | Path)
        self._start_survives = by_name and Path(job.model).resolve() != job.folder.resolve()

    def begin(self) -> None:
        """The starting model is scored now only if training is about to overwrite it."""
        self._repository = hub.open_repository(self._options)
        if self._repository and self._job.settings.lora and Path(self._job.info.name).is_dir():
            print_notice("The adapter names a local folder as its base. To share a whole model, use `export`.")
        if self._metric is not None and self._sample is None:
            raise BatchwrightError("This run scores no rows for metric= to judge.", "Hold some out, or drop it.")
        if self.trains and self._job.checkpoint is None and not self._start_survives and self._starts_with_a_head():
            with self._on_the_device(self._job.model):
                self._before = self._score(self._job.model, "Scoring the starting model")

    def finish(self, record: RunRecord) -> RunRecord:
        folder = self._job.folder
        if self.trains or not (folder / REPORT).exists():
            self._write(record, None)  # so that an interrupted scoring still leaves a report of this run
            if self._start_survives:
                self._before = self._score(self._job.model, "Scoring the starting model")
            if after := self._score(str(folder), "Scoring the trained model"):
                record = dataclasses.replace(record, metrics=record.metrics | _metrics(self._before, after))
                self._explain(after)
            self._write(record, after)
        if self._repository:
            print_notice(f"Uploaded to {hub.push(folder, record.files, self._repository)}")
        return record

    def _starts_with_a_head(self) -> bool:
        """A loaded model whose head does not fit is refused by training, with the cure."""
        model, recipe = self._job.model, self._prepared.recipe
        outputs = 1 if recipe.objective == "regress" else len(recipe.labels)
        return isinstance(model, str | Path) or not outputs or model.config.num_labels == outputs

    @contextmanager
    def _on_the_device(self, model: Any) -> Iterator[None]:
        """A loaded model often waits on the CPU for training to move it."""
        moves = self._sample and not self._job.settings.engine and str(getattr(model, "device", "")) == "cpu"
        if moves:
            model.to(device_kind(distributed=False))
        try:
            yield
        finally:
            if moves:
                model.to("cpu")

    @cached_property
    def _sample(self) -> Sample | None:
        settings, rows = self._job.settings, self._options.metric_rows
        if not self._prepared.eval or rows == 0 or self._prepared.recipe.columns.task == "text":
            return None
        if settings.shards_weights and rows is None:
            self._say("Only the loss is scored, since the model may not fit on one device. See --metric-rows.")
            return None
        return choose_sample(self._prepared, rows=rows, **self._steps)

    def _score(self, model: Any, doing: str) -> Scores | None:
        if self._sample is None:
            return None
        job, recipe = self._job, self._prepared.recipe
        if torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()
        options = DataOptions(seed=job.settings.seed, trust_remote_code=job.trust_remote_code)
        opened = Opened(model, job.info, None, options, InferenceOptions(four_bit=job.settings.four_bit))
        try:
            weights = opened.load(recipe.objective, recipe.labels).model
            predictor = opened.predictor(weights, recipe, self._sample.answer_tokens)
            with row_progress(doing, len(self._sample.records)) as on_rows:
                records, bad_rows = self._sample.records, BadRows(skip=True)
                return score(predictor, records, bad_rows, with_loss=False, metric=self._metric, on_rows=on_rows)
        except Exception as error:  # a model that cannot be scored must not cost the run its report
            if self._metric is not None and not is_out_of_memory(error):
                raise
            reason = next(iter(str(error).splitlines()), "")
            self._say(f"{doing} failed ({type(error).__name__}: {reason}). Try `batchwright evaluate`.")
            return None

    def _explain(self, after: Scores) -> None:
        held_out = len(self._prepared.eval or ())
        if after.rows < held_out:
            self._say(
                f"Metrics other than the loss are from {after.rows:,} of the {held_out:,} held-out rows, chosen at "
                "random. --metric-rows scores more."
            )
        for sentence in after.notices:
            self._say(sentence)

    def _say(self, sentence: str) -> None:
        self._notices.append(sentence)
        print_notice(sentence)

    def _write(self, record: RunRecord, after: Scores | None) -> None:
        folder = self._job.folder
        write_record(folder, record)
        padding = padding_factor(self._prepared, **self._steps)
        page = run_page(record, read_steps(folder), self._before, after, self._notices, padding)
        write_atomically(folder / REPORT, page)
        write_atomically(folder / "README.md", model_card(record, self._repository or folder.resolve().name))


def _metrics(before: Scores | None, after: Scores) -> dict[str, Any]:
    earlier = {name + BEFORE: value for name, value in before.metrics.items()} if before else {}
    return earlier | after.metrics | {"scored_rows": after.rows}
