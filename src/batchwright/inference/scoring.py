"""How good a model is on some records: its loss, its task's metrics, and what a report shows of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from batchwright.batching.grouping import LayoutPlan
from batchwright.batching.layouts import lay_out
from batchwright.data.reading import BadRows, windows
from batchwright.data.records import Record
from batchwright.data.rows import BadRow
from batchwright.encoding.encoder import Encoded
from batchwright.encoding.labelled import listed_labels
from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.inference.binding import BoundRows
from batchwright.inference.mistakes import Mistakes
from batchwright.inference.predictor import Prediction, Predictor
from batchwright.inference.user_metric import UserMetric
from batchwright.model.loss import ModelWithLoss
from batchwright.model.patching import evaluating
from batchwright.model.probe import choose_layout
from batchwright.model.source import ModelSource
from batchwright.objectives import metrics
from batchwright.objectives.metrics import Metrics
from batchwright.options import DataOptions, InferenceOptions
from batchwright.reports.progress import OnRows, ProgressDisplay
from batchwright.run.record import BEFORE, RUN_FIGURES

SAMPLES = 8
_LOSS_EXAMPLES = 128
_ADDED_LATER = ("loss", "perplexity", "rows", "eval_loss", *RUN_FIGURES)


@dataclass
class Scores:
    mistakes: Mistakes
    metrics: Metrics = field(default_factory=dict)
    rows: int = 0
    samples: list[Prediction] = field(default_factory=list)
    """The first rows."""
    notices: list[str] = field(default_factory=list)
    new_head: bool = False
    """The head was random, so a right answer was luck."""

    def add_own(self, own: Metrics) -> None:
        """A user's metric never takes the place of another figure."""
        taken = {*self.metrics, *_ADDED_LATER}
        for name, value in own.items():
            kept = name
            while kept.removesuffix(BEFORE) in taken or (kept != name and kept in own):
                kept = f"own_{kept}"
            if kept != name:
                self.notices.append(f"The name {name!r} is taken, so the metric function's value is {kept!r}.")
            self.metrics[kept] = value


def evaluate_model(
    source: ModelSource, data: Any, options: DataOptions, speed: InferenceOptions, metric: UserMetric | None
) -> Scores:
    rows = BoundRows.open(source, data, options, need_target=True)
    if metric is not None and rows.recipe.learns_whole_text:
        raise BatchwrightError("The task text has no predictions to give a metric function.", "Leave the metric out.")
    count, predictor = rows.count(), rows.predictor(speed)
    if predictor.has_new_head:
        rows.notify(f"{source.name} has no trained head for this task, so its scores are those of chance.")
    bad_rows = BadRows(options.bad_rows == "skip")
    records = (
        replace(record, row=row.values) if row and isinstance(record, Record) else record for row, record in rows
    )
    with ProgressDisplay() as display:
        on_rows = display.rows("Evaluating", count)
        scores = score(predictor, records, bad_rows, with_loss=True, metric=metric, on_rows=on_rows)
    for sentence in (*scores.notices, *bad_rows.sentences()):
        rows.notify(sentence)
    scores.metrics["rows"] = scores.rows
    return scores


def score(
    predictor: Predictor,
    records: Iterable[Record | BadRow],
    bad_rows: BadRows,
    *,
    with_loss: bool,
    metric: UserMetric | None = None,
    on_rows: OnRows = lambda _: None,
) -> Scores:
    """Of each row, only its prediction and its reference are kept."""
    loss, tally = _Loss(predictor), _Tally(predictor, metric)
    for window in windows(records):
        good = _without_bad(window, bad_rows)
        if with_loss and good:
            good = loss.add(good, bad_rows)
        if predictor.recipe.learns_whole_text:
            tally.rows += len(good)
            on_rows(len(good))
        elif good:
            tally.add(_without_bad(predictor.predict(good, on_rows), bad_rows))
    if not tally.rows:
        raise BatchwrightError("\n  ".join(["No row can be scored.", *bad_rows.listed[:5]]), "Mend the rows.")
    scores = tally.scores()
    scores.metrics = loss.metrics() | scores.metrics
    scores.notices += loss.findings()
    return scores


def _without_bad(items: Sequence[Any], bad_rows: BadRows) -> list[Any]:
    for item in items:
        if isinstance(item, BadRow):
            bad_rows.meet(item)
    return [item for item in items if not isinstance(item, BadRow)]


class _Loss:
    """The loss per supervised item, as training computes it."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._objective = predictor, predictor.recipe.objective
        self._module = ModelWithLoss(predictor.model, self._objective)
        self._plan: LayoutPlan | None = None
        self._total, self._items, self._cut_answers, self._unknown = 0.0, 0, 0, 0

    def add(self, records: Sequence[Record], bad_rows: BadRows) -> list[Record]:
        """Gives the records that could be used."""
        results = self._predictor.encoder.encode(records)
        encoded: list[Encoded] = _without_bad(results, bad_rows)
        self._cut_answers += sum(any(cut.part == "answer" for cut in row.cuts) for row in encoded)
        self._unknown += sum(any(lost.part == "answer" for lost in row.unknown) for row in encoded)
        examples = [example for row in encoded for example in row.examples]
        for start in range(0, len(examples), _LOSS_EXAMPLES):
            self._add_examples(examples[start : start + _LOSS_EXAMPLES])
        return [record for record, result in zip(records, results, strict=True) if not isinstance(result, BadRow)]

    def _add_examples(self, examples: Sequence[Example]) -> None:
        with evaluating(self._module):
            if self._plan is None:
                self._plan = choose_layout(self._module, examples, "auto", longest=0, training=False).plan
            batches = lay_out(examples, self._plan, self._predictor.limits.pass_tokens)
            self._total += sum(float(self._module(batch)) for batch in batches)
        self._items += sum(self._objective.items(example) for example in examples)

    def metrics(self) -> Metrics:
        if not self._items:
            return {}
        loss = self._total / self._items
        found = {"loss": metrics.finite(loss)}
        if self._objective.over_vocabulary:
            found["perplexity"] = math.exp(loss) if loss < 700 else None
        return found

    def findings(self) -> list[str]:
        sentences = {
            "References that are cut for the loss, though not for the other metrics": self._cut_answers,
            "References with characters that the tokenizer cannot write": self._unknown,
        }
        return [f"{sentence}: {count:,}." for sentence, count in sentences.items() if count]


class _Tally:
    def __init__(self, predictor: Predictor, metric: UserMetric | None) -> None:
        self.rows, self._predictor, self._metric = 0, predictor, metric
        self._mistakes = Mistakes(predictor.recipe.objective)
        self._samples: list[Prediction] = []
        self._values: list[Any] = []
        self._references: list[Any] = []
        self._whole_rows: list[Any] = []
        self._stopped: list[bool] = []

    def add(self, predictions: Sequence[Prediction]) -> None:
        self.rows += len(predictions)
        self._samples += predictions[: SAMPLES - len(self._samples)]
        compared = [prediction for prediction in predictions if prediction.reference is not None]
        self._values += [prediction.value for prediction in compared]
        self._references += [prediction.reference for prediction in compared]
        if self._metric and self._metric.wants_rows:
            self._whole_rows += [dict(prediction.record.row or {}) for prediction in compared]
        self._stopped += [p.fields["prediction_stopped"] for p in predictions if "prediction_stopped" in p.fields]
        self._mistakes.add(compared)

    def scores(self) -> Scores:
        recipe = self._predictor.recipe
        scores = Scores(self._mistakes, rows=self.rows, samples=self._samples, new_head=self._predictor.has_new_head)
        if self._values:
            scores.metrics, scores.notices = metrics.compute(
                recipe.objective.scorers(recipe.labels), self._values, self._references
            )
        if self._stopped:
            scores.metrics["stopped"] = sum(self._stopped) / len(self._stopped)
        if self._values and self._metric is not None:
            scores.add_own(self._metric.compute(self._values, self._references, self._whole_rows))
        if self._samples and (unanswered := self.rows - len(self._values)):
            scores.notices.append(f"Conversations that end with no answer to compare with: {unanswered:,}.")
        if not scores.new_head and (unused := self._mistakes.never_predicted()):
            scores.notices.append(f"Labels that the rows have and the model never gave: {listed_labels(unused)}.")
        scores.notices += self._predictor.findings()
        return scores
