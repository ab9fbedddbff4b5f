"""What `train` does once the model is saved: score it beside the starting model, report, and upload.

The scores are those that `evaluate` gives.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from batchwright.batching.grouping import LayoutPlan, computed_tokens
from batchwright.batching.held_out import RowScores, rows_as_text
from batchwright.batching.reference_scores import ReferenceScores
from batchwright.batching.steps import StepSource
from batchwright.data.reading import BadRows
from batchwright.data.records import Record
from batchwright.errors import BatchwrightError, brief
from batchwright.heads import Head, needs_reference
from batchwright.inference.output import Line, as_lines
from batchwright.inference.predictor import Predictor
from batchwright.inference.rewards import Judge
from batchwright.inference.scoring import Scores, score
from batchwright.inference.user_metric import UserMetric
from batchwright.model.device.device_memory import is_out_of_memory
from batchwright.model.device.hardware import device_kind
from batchwright.model.files.lineage import began_with
from batchwright.model.files.source import ModelSource
from batchwright.options import InferenceOptions
from batchwright.reports.progress import ProgressDisplay
from batchwright.reports.terminal import notices_once, print_notice
from batchwright.run import hub
from batchwright.run.record import BEFORE, ROW_SCORES, RunRecord
from batchwright.run_files import CARD, HELD_OUT, HELD_OUT_PREDICTIONS, REPORT
from batchwright.training.reports.model_card import model_card
from batchwright.training.reports.page import run_page
from batchwright.training.run import Run, Sample
from batchwright.training.scored_rows import HeldOutRows, is_scored, sample_size
from batchwright.training.signals import ending_by_exception
from batchwright.training.stored_loss import StoredLoss, stored_loss

if TYPE_CHECKING:
    from batchwright.model_types import Model

_SAMPLED_STEPS = 20
_REFERENCE_SCORES = "held_out_reference_scores"


class HeldOutScoring:
    """Scores the starting model and the trained one on the same held-out rows. For the main process alone."""

    def __init__(self, run: Run, rows: int | None, metric: UserMetric | None) -> None:
        self._run = run
        self._rows = rows
        self._held_out = HeldOutRows(run.dataset)
        self._metric = metric
        self._start_survives = run.source.loaded is None and not run.source.lies_in(run.folder.path)
        self.before: Scores | None = None
        self.after: Scores | None = None
        self.notices: list[str] = []
        self._start_is_scored = False
        self._losses: dict[str, float] = {}
        self._references: ReferenceScores | None = None
        self.row_scores: RowScores = {}
        """Where the loss was scored again."""

    def before_training(self) -> None:
        """The rows are read now, since their file may change. So is the starting model, if training overwrites it.

        A metric function is tried on that model too, so that its errors cost no training.
        """
        run = self._run
        self._held_out.read()
        if self._sample is None and self._metric is not None:
            raise BatchwrightError(
                "This run scores no rows for the metric function to judge.", "Hold some out, or drop it."
            )
        if run.previous and (run.was_finished or run.checkpoint):
            kept = run.previous.record.summary.get(_REFERENCE_SCORES, {})
            self._references = ReferenceScores({int(key): score for key, score in kept.items()}) or None
        if run.was_finished or run.checkpoint or not self._starts_with_a_head():
            return
        tries_the_metric = self._metric is not None and not (run.settings.engine or run.settings.select_by)
        if tries_the_metric or not self._start_survives:
            with self._on_the_device(run.source.loaded):
                self._score_the_start()
            _release_models()

    def to_choose_by(self) -> Sample | None:
        return Sample(self._sample, self._metric) if self._run.settings.select_by and self._sample else None

    def held_out_lines(self) -> list[Line]:
        return list(self._held_out.lines(self._run.source.tokenizer))

    def for_resuming(self) -> dict[str, object]:
        """What the run's summary must keep of a reference model that only memory holds."""
        if not self._references or self._start_survives:
            return {}
        return {_REFERENCE_SCORES: {str(key): score for key, score in self._references.items()}}

    def after_training(self) -> None:
        start = self._run.source
        folder = self._run.folder
        if not self._has_work:
            return
        if self._start_survives and not self._start_is_scored:
            self._score_the_start()
        with self._attempt("Scoring the trained model"):
            trained = ModelSource.open(folder.path, start.tokenizer, trust_remote_code=start.trust_remote_code)
            self._score_the_trained(trained)
        if "eval_loss" in self._losses:
            self.say(
                f"The eval losses during training were measured in {self._run.settings.precision}. The final one is "
                "measured again on the saved model, as `evaluate` does, so it may differ a little."
            )
        if self.after is None:
            return
        if self.after.rows < (held_out := len(self._run.dataset.eval or ())):
            self.say(
                f"{self._run.task.sampled_in_words} are from {self.after.rows:,} of the "
                f"{held_out:,} held-out rows, chosen at random. --metric-rows scores more."
            )
        for sentence in self.after.notices:
            self.say(sentence)

    def is_owed(self, record: RunRecord) -> bool:
        """The run may have been stopped while it scored."""
        return self._has_work and "scored_rows" not in record.metrics

    def metrics(self) -> dict[str, Any]:
        losses = self._losses if "eval_loss" in self._losses else {}  # or the loop's figures stay, on both sides
        if self.after is None:
            return losses | ({"scored_rows": 0} if losses and self._sample is None else {})
        earlier = {name + BEFORE: value for name, value in self.before.metrics.items()} if self.before else {}
        return losses | earlier | self.after.metrics | {"scored_rows": self.after.rows}

    @property
    def _has_work(self) -> bool:
        return self._sample is not None or self._scores_the_loss

    @property
    def _scores_the_loss(self) -> bool:
        """Whether the loop's own figures will not do. A pass in 16 bits rounds much of a small update away."""
        settings = self._run.settings
        fits = bool(self._rows) or not settings.shards_weights
        has_one = bool(self._run.dataset.eval) and not self._run.task.asks_the_model
        return has_one and settings.precision != "fp32" and fits

    def _score_the_start(self) -> None:
        self._start_is_scored = True
        run = self._run
        doing = "Scoring the starting model"
        # A loaded model is used in its own precision, whose rounding would pass for a difference from the trained one.
        scores_the_loss = self._scores_the_loss and getattr(run.source.loaded, "dtype", torch.float32) == torch.float32
        if self._sample is None and not scores_the_loss:
            return
        with self._attempt(doing):
            if scores_the_loss and run.reference is not None:
                self._score_as_reference(run.reference)
            predictor = self._predictor(run.source)
            if scores_the_loss and not predictor.has_new_head:
                loss = self._loss(predictor, doing)
                self._losses |= {name + BEFORE: value for name, value in loss.metrics.items()}
                self._references = self._references or loss.as_reference
            self.before = self._predicted(predictor, doing)

    def _score_the_trained(self, trained: ModelSource) -> None:
        run = self._run
        doing = "Scoring the trained model"
        wants_reference = self._scores_the_loss and needs_reference(run.head)
        if wants_reference and self._references is None:
            with self._attempt("Scoring the reference model"):
                self._score_as_reference(run.reference or began_with(trained))
        predictor = self._predictor(trained)
        if wants_reference and self._references is None:
            scored = run.task.loss_in_words
            self.say(f"With no reference model, {scored} is as training measured it, in {run.settings.precision}.")
        elif self._scores_the_loss:
            loss = self._loss(predictor, doing)
            self._losses |= loss.metrics
            self.row_scores = loss.by_row
        self.after = self._predicted(predictor, doing, keeps_lines=True)

    def _score_as_reference(self, reference: ModelSource | None) -> None:
        if reference is not None:
            self._references = self._loss(self._predictor(reference), "Scoring the reference model").as_reference

    def _starts_with_a_head(self) -> bool:
        """A loaded model whose head does not fit is refused by training, with the cure."""
        model = self._run.source.loaded
        recipe = self._run.recipe
        outputs = len(self._run.head.output_names(recipe.labels))
        return model is None or not outputs or model.config.num_labels == outputs

    @contextmanager
    def _on_the_device(self, model: Model) -> Iterator[None]:
        """A loaded model often waits on the CPU for training to move it."""
        moves = self._has_work and not self._run.settings.engine and str(getattr(model, "device", "")) == "cpu"
        if moves:
            model.to(device_kind(distributed=False))
        try:
            yield
        finally:
            if moves:
                model.to("cpu")

    @cached_property
    def _sample(self) -> list[Record] | None:
        run = self._run
        if not run.dataset.eval or self._rows == 0 or not run.task.scores_predictions:
            return None
        others = [each.name for each in run.dataset.sources if each.eval and not is_scored(each, run.recipe)]
        if others:
            self.say(f"Of {', '.join(others)}, only the loss is scored, since the model is prompted otherwise there.")
        if len(others) == sum(bool(each.eval) for each in run.dataset.sources):
            return None
        if run.settings.shards_weights and self._rows is None and not run.settings.select_by:
            scored = run.task.loss_in_words
            self.say(f"Only {scored} is scored, since the model may not fit on one device. See --metric-rows.")
            return None
        rows = self._rows or sample_size(run.dataset, run.settings, device_kind(distributed=False))
        return self._held_out.sample(rows, run.settings.seed)

    def _predictor(self, source: ModelSource) -> Predictor:
        _release_models()
        settings = self._run.settings
        options = InferenceOptions(four_bit=settings.four_bit)
        return Predictor.open(source, self._run.recipe, options, notices_once(), seed=settings.seed)

    def _loss(self, predictor: Predictor, doing: str) -> StoredLoss:
        dataset = self._run.dataset
        with ProgressDisplay() as display:
            return stored_loss(predictor, dataset, self._references, display.rows(doing, len(dataset.eval or ())))

    def _predicted(self, predictor: Predictor, doing: str, *, keeps_lines: bool = False) -> Scores | None:
        if self._sample is None:
            return None
        run = self._run
        judge = Judge(run.rewards, run.source.tokenizer) if run.rewards else None
        with ProgressDisplay() as display:
            on_rows = display.rows(doing, len(self._sample))
            return score(
                predictor,
                self._sample,
                BadRows(skip=True),
                with_loss=False,
                metric=self._metric,
                judge=judge,
                keeps_lines=keeps_lines,
                on_rows=on_rows,
            )

    @contextmanager
    def _attempt(self, doing: str) -> Iterator[None]:
        """A model that cannot be scored must not cost the run its report."""
        try:
            yield
        except Exception as error:
            if self._metric is not None and not is_out_of_memory(error):
                raise
            self.say(f"{doing} failed ({brief(error)}). Try `batchwright evaluate`.")

    def say(self, sentence: str) -> None:
        self.notices.append(sentence)
        print_notice(sentence)


def _release_models() -> None:
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def score_and_report(run: Run, record: RunRecord, scoring: HeldOutScoring, repository: str | None) -> RunRecord:
    """`record` is the finished run's. Gives it with the scores."""
    is_due = not run.was_finished or not (run.folder.path / REPORT).exists() or scoring.is_owed(record)
    if run.was_finished and record.trials and is_due:
        print_notice(f"\nThe best trial's model is in {run.folder}, and is scored now.")
    elif run.was_finished:
        rest = "its scores and its report are made now" if is_due else "there is nothing to resume"
        print_notice(f"The run in {run.folder} has finished; {rest}.")
    if is_due:
        record = _with_file(run, record, scoring, HELD_OUT, scoring.held_out_lines())
        _write_pages(run, record, scoring, repository)  # so that an interrupted scoring still leaves a report
        with _saying_how_to_go_on(run, record):
            scoring.after_training()
        record = replace(record, metrics=record.metrics | scoring.metrics())
        if scoring.after:
            record = _with_file(run, record, scoring, HELD_OUT_PREDICTIONS, scoring.after.lines)
        if scoring.row_scores:
            record = replace(record, summary=record.summary | {ROW_SCORES: rows_as_text(scoring.row_scores)})
        for sentence in run.task.remarks(record.metrics):
            scoring.say(sentence)
        _write_pages(run, record, scoring, repository)
    if repository:
        print_notice(f"Uploaded to {hub.push(run.folder, record.files, repository)}")
    return record


def _with_file(run: Run, record: RunRecord, scoring: HeldOutScoring, name: str, lines: list[Line]) -> RunRecord:
    written = run.folder.write_held_out(name, b"".join(as_lines(lines))) if lines else {}
    if lines and not written:
        scoring.say(f"{run.folder.path / name} is your own file, so the run leaves it as it is, and writes none.")
    return replace(record, held_out_files=record.held_out_files | written)


@contextmanager
def _saying_how_to_go_on(run: Run, record: RunRecord) -> Iterator[None]:
    how = f"The model is saved in {run.folder}. For its scores, add --resume to: {record.command}"
    try:
        with ending_by_exception():
            yield
    except BatchwrightError as error:
        raise BatchwrightError(error.cause, f"{error.cure}\n{how}".strip()) from error
    except BaseException:
        print_notice(how)
        raise


def _write_pages(run: Run, record: RunRecord, scoring: HeldOutScoring, repository: str | None) -> None:
    folder = run.folder
    with folder.writing():
        folder.write_record(record)
    padding = padding_factor(run.stored_steps(), run.settings.max_steps, run.head)
    page = run_page(record, folder.steps(), scoring.before, scoring.after, scoring.notices, padding, folder.samples())
    folder.write_page(REPORT, page)
    folder.write_page(CARD, model_card(record, repository or folder.path.resolve().name))


def padding_factor(steps: StepSource, count: int, head: Head) -> float:
    """The tokens of the first of `count` steps as single padded batches, over those of their examples."""
    batches = [steps.stored_examples(step + 1) for step in range(min(count, _SAMPLED_STEPS))]
    padded = sum(computed_tokens(batch, LayoutPlan(layout="padded", head=head)) for batch in batches)
    return padded / sum(head.tokens(example) for batch in batches for example in batch)
