"""What `train` does once the model is saved: score it beside the starting model, report, and upload.

As many held-out rows are scored as still leave the run's time to training.
Work is counted in tokens sent forward once, never by the clock, so that the same run scores the same rows anywhere.
"""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from batchwright.batching.grouping import LayoutPlan, computed_tokens, computed_tokens_by_layout
from batchwright.batching.steps import StepSource
from batchwright.data.reading import BadRows
from batchwright.data.records import Record
from batchwright.encoding.data_source import DataSource
from batchwright.encoding.dataset import Dataset
from batchwright.errors import BatchwrightError
from batchwright.inference.predictor import Predictor
from batchwright.inference.scoring import SAMPLES, Scores, score
from batchwright.inference.user_metric import UserMetric
from batchwright.model.device_memory import is_out_of_memory
from batchwright.model.hardware import device_kind
from batchwright.model.source import ModelSource
from batchwright.objectives.base import Coupled, Objective
from batchwright.options import InferenceOptions
from batchwright.recipe import Recipe
from batchwright.reports.model_card import model_card
from batchwright.reports.progress import ProgressDisplay
from batchwright.reports.run_page import run_page
from batchwright.reports.terminal import notices_once, print_notice
from batchwright.run import hub
from batchwright.run.record import BEFORE, RunRecord
from batchwright.run_files import CARD, REPORT
from batchwright.training.run import Run
from batchwright.training.signals import ending_by_exception

SHARE_OF_TRAINING = 0.08
_TRAINING_PASS = 3
# A generated token costs more than a token of a prompt, and each step of a batch reads all the weights.
_GENERATED_TOKEN, _DECODING_STEP = 3, 40
_MOST_ROWS, _FEWEST_LABELLED, _SHORT_ANSWER = 5000, 200, 48
_SAMPLED_STEPS = 20


@dataclass(frozen=True)
class EvalSample:
    records: list[Record]
    """In a seeded random order, so that the first few are as typical as any."""
    answer_tokens: int | None
    """The most that an answer may have; None where nothing is generated."""


class HeldOutScoring:
    """Scores the starting model and the trained one on the same held-out rows. For the main process alone."""

    def __init__(self, run: Run, rows: int | None, metric: UserMetric | None) -> None:
        self._run, self._rows, self._metric = run, rows, metric
        self._start_survives = run.source.loaded is None and not run.source.lies_in(run.folder.path)
        self.before: Scores | None = None
        self.after: Scores | None = None
        self.notices: list[str] = []

    def before_training(self) -> None:
        """The rows are read now, since their file may change. So is the starting model, if training overwrites it."""
        run = self._run
        if self._sample is None and self._metric is not None:
            raise BatchwrightError(
                "This run scores no rows for the metric function to judge.", "Hold some out, or drop it."
            )
        if not (run.was_finished or run.checkpoint or self._start_survives) and self._starts_with_a_head():
            with self._on_the_device(run.source.loaded):
                self.before = self._score(lambda: run.source, "Scoring the starting model")

    def after_training(self) -> None:
        start, folder = self._run.source, self._run.folder
        if self._start_survives:
            self.before = self._score(lambda: start, "Scoring the starting model")
        trained = partial(ModelSource.open, folder.path, start.tokenizer, trust_remote_code=start.trust_remote_code)
        self.after = self._score(trained, "Scoring the trained model")
        if self.after is None:
            return
        if self.after.rows < (held_out := len(self._run.dataset.eval or ())):
            self.say(
                f"Metrics other than {self._run.recipe.objective.loss_in_words} are from {self.after.rows:,} of the "
                f"{held_out:,} held-out rows, chosen at random. --metric-rows scores more."
            )
        for sentence in self.after.notices:
            self.say(sentence)

    def is_owed(self, record: RunRecord) -> bool:
        """The run may have been stopped while it scored."""
        return self._sample is not None and "scored_rows" not in record.metrics

    def metrics(self) -> dict[str, Any]:
        if self.after is None:
            return {}
        earlier = {name + BEFORE: value for name, value in self.before.metrics.items()} if self.before else {}
        return earlier | self.after.metrics | {"scored_rows": self.after.rows}

    def _starts_with_a_head(self) -> bool:
        """A loaded model whose head does not fit is refused by training, with the cure."""
        model, recipe = self._run.source.loaded, self._run.recipe
        outputs = len(recipe.objective.head_names(recipe.labels))
        return model is None or not outputs or model.config.num_labels == outputs

    @contextmanager
    def _on_the_device(self, model: Any) -> Iterator[None]:
        """A loaded model often waits on the CPU for training to move it."""
        moves = self._sample and not self._run.settings.engine and str(getattr(model, "device", "")) == "cpu"
        if moves:
            model.to(device_kind(distributed=False))
        try:
            yield
        finally:
            if moves:
                model.to("cpu")

    @cached_property
    def _sample(self) -> EvalSample | None:
        run = self._run
        if not run.dataset.eval or self._rows == 0 or not run.recipe.scores_predictions:
            return None
        others = [each.name for each in run.dataset.sources if each.eval and not _is_scored(each, run.recipe)]
        if others:
            self.say(f"Of {', '.join(others)}, only the loss is scored, since the model is prompted otherwise there.")
        if len(others) == sum(bool(each.eval) for each in run.dataset.sources):
            return None
        if run.settings.shards_weights and self._rows is None:
            scored = run.recipe.objective.loss_in_words
            self.say(f"Only {scored} is scored, since the model may not fit on one device. See --metric-rows.")
            return None
        settings = run.settings
        return choose_sample(
            run.dataset, rows=self._rows, steps=settings.max_steps, batch_size=settings.batch_size, seed=settings.seed
        )

    def _score(self, source: Callable[[], ModelSource], doing: str) -> Scores | None:
        if self._sample is None:
            return None
        settings, records = self._run.settings, self._sample.records
        if torch.cuda.is_available():
            gc.collect()
            torch.cuda.empty_cache()
        try:
            predictor = Predictor.open(
                source(),
                self._run.recipe,
                InferenceOptions(four_bit=settings.four_bit),
                notices_once(),
                seed=settings.seed,
                most_tokens=self._sample.answer_tokens,
            )
            with ProgressDisplay() as display:
                on_rows = display.rows(doing, len(records))
                return score(
                    predictor, records, BadRows(skip=True), with_loss=False, metric=self._metric, on_rows=on_rows
                )
        except Exception as error:  # a model that cannot be scored must not cost the run its report
            if self._metric is not None and not is_out_of_memory(error):
                raise
            reason = next(iter(str(error).splitlines()), "")
            self.say(f"{doing} failed ({type(error).__name__}: {reason}). Try `batchwright evaluate`.")
            return None

    def say(self, sentence: str) -> None:
        self.notices.append(sentence)
        print_notice(sentence)


def score_and_report(run: Run, record: RunRecord, scoring: HeldOutScoring, repository: str | None) -> RunRecord:
    """`record` is the finished run's. Gives it with the scores."""
    is_due = not run.was_finished or not (run.folder.path / REPORT).exists() or scoring.is_owed(record)
    if run.was_finished:
        rest = "its scores and its report are made now" if is_due else "there is nothing to resume"
        print_notice(f"The run in {run.folder} has finished; {rest}.")
    if is_due:
        if isinstance(objective := run.recipe.objective, Coupled):
            for sentence in objective.remarks(record.metrics):
                scoring.say(sentence)
        _write_pages(run, record, scoring, repository)  # so that an interrupted scoring still leaves a report
        with _saying_how_to_go_on(run, record):
            scoring.after_training()
        record = replace(record, metrics=record.metrics | scoring.metrics())
        _write_pages(run, record, scoring, repository)
    if repository:
        print_notice(f"Uploaded to {hub.push(run.folder, record.files, repository)}")
    return record


@contextmanager
def _saying_how_to_go_on(run: Run, record: RunRecord) -> Iterator[None]:
    try:
        with ending_by_exception():
            yield
    except (KeyboardInterrupt, SystemExit):
        print_notice(f"The model is saved in {run.folder}. For its scores, add --resume to: {record.command}")
        raise


def _write_pages(run: Run, record: RunRecord, scoring: HeldOutScoring, repository: str | None) -> None:
    folder = run.folder
    with folder.writing():
        folder.write_record(record)
    padding = padding_factor(run.steps(), run.settings.max_steps, run.recipe.objective)
    folder.write_page(REPORT, run_page(record, folder.steps(), scoring.before, scoring.after, scoring.notices, padding))
    folder.write_page(CARD, model_card(record, repository or folder.path.resolve().name))


def choose_sample(dataset: Dataset, *, rows: int | None, steps: int, batch_size: int, seed: int) -> EvalSample:
    """`rows`: as many as the user asked for, scored as `evaluate` would."""
    assert dataset.eval is not None
    most = dataset.recipe.answer_limit() if dataset.recipe.learns_answers else None
    if rows is None:
        rows, most = _affordable(dataset, steps, batch_size, most)
    sources = [source for source in dataset.sources if _is_scored(source, dataset.recipe)]
    available = sum(len(source.eval or ()) for source in sources)
    chosen = random.Random(seed).sample(range(available), min(rows, available))
    wanted, records = set(chosen), chain.from_iterable(source.rows("eval") for source in sources)
    found = {number: record for number, record in enumerate(records) if number in wanted}
    return EvalSample([found[number] for number in chosen if number in found], most)


def _is_scored(source: DataSource, leading: Recipe) -> bool:
    """Whether it has held-out rows that are prompted as the trained model is."""
    own, usual = source.recipe.columns, leading.columns
    return bool(source.eval) and (own.conversational, own.target_kind) == (usual.conversational, usual.target_kind)


def padding_factor(steps: StepSource, count: int, objective: Objective) -> float:
    """The tokens of the first of `count` steps as single padded batches, over those of their examples."""
    batches = [steps.examples(step + 1) for step in range(min(count, _SAMPLED_STEPS))]
    padded = sum(computed_tokens(batch, LayoutPlan(layout="padded", objective=objective)) for batch in batches)
    return padded / sum(objective.tokens(example) for batch in batches for example in batch)


def _affordable(dataset: Dataset, steps: int, batch_size: int, most: int | None) -> tuple[int, int | None]:
    store, objective = dataset.eval, dataset.recipe.objective
    assert store is not None
    examples = dataset.train.examples(range(min(batch_size, len(dataset.train))))
    computed = min(computed_tokens_by_layout(examples, objective, max_tokens=2**31).values())
    unshared = computed / sum(objective.tokens(example) for example in examples)
    trained = dataset.train.tokens / len(dataset.train) * batch_size * steps
    allowance = SHARE_OF_TRAINING * _TRAINING_PASS * unshared * trained
    per_row = 2 * unshared * store.tokens / len(store)
    if most is None:
        return min(max(int(allowance / per_row), _FEWEST_LABELLED), _MOST_ROWS), None
    answers = store.supervised()
    most = min(most, max(_SHORT_ANSWER, 2 * int(np.percentile(answers, 90))))
    per_row += _GENERATED_TOKEN * (most + answers.mean())  # before training, a model may ramble to the limit
    rows = int((allowance - 2 * _DECODING_STEP * most) / per_row)
    if rows < SAMPLES:  # a very short run still shows a few answers
        return SAMPLES, min(most, _SHORT_ANSWER)
    return min(rows, _MOST_ROWS), most
