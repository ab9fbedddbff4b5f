"""How good a model is on some records: its loss, its task's metrics, and what a report shows of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice

from batchwright import metrics
from batchwright.batching.held_out import RowScores
from batchwright.batching.reference_scores import ReferenceScores
from batchwright.data.reading import BadRows, windows
from batchwright.data.records import Record, Values
from batchwright.data.rows import BadRow
from batchwright.dataset.corpus import Corpus, read_corpus
from batchwright.encoding.chat.tools import uses_tools
from batchwright.encoding.encoder import Encoder, without_reasoning
from batchwright.encoding.labelled import listed_labels
from batchwright.errors import BatchwrightError
from batchwright.heads import needs_reference
from batchwright.inference.bound_rows import BoundRows
from batchwright.inference.held_out_loss import HeldOutLoss, without_bad
from batchwright.inference.mistakes import Mistakes
from batchwright.inference.outcomes import CORRECT, EARLIER_CALLS, REASONING, Outcome, figures_of
from batchwright.inference.output import Line, own_values
from batchwright.inference.predictor import Prediction, Predictor
from batchwright.inference.rewards import Judge, Rewards, reward_figures
from batchwright.inference.user_metric import UserMetric
from batchwright.metrics import Metrics
from batchwright.model.files.lineage import began_with
from batchwright.model.files.source import ModelSource
from batchwright.options import DataOptions, InferenceOptions
from batchwright.reports.progress import OnRows, ProgressDisplay
from batchwright.tasks.base import Rollouts, Task

SAMPLES = 8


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
    lines: list[Line] = field(default_factory=list)
    """Each row with what the model made of it, where they were asked for."""


def evaluate_model(
    source: ModelSource,
    data: object,
    options: DataOptions,
    speed: InferenceOptions,
    metric: UserMetric | None,
    *,
    keeps_lines: bool = False,
) -> Scores:
    rows = BoundRows.open(source, data, options, need_target=True)
    if metric is not None and not rows.task.scores_predictions:
        cause = f"The task {rows.recipe.columns.task} has no predictions to give a metric function."
        raise BatchwrightError(cause, "Leave the metric out.")
    if rows.task.asks_the_model and not options.reward:
        rows.notify("A run's rewards are code, which is run only if you name it. To score the answers, add --reward.")
    count = rows.count()
    corpus = None if options.corpus is None else read_corpus(source, rows.recipe, options)
    for sentence in corpus.notices if corpus else ():
        rows.notify(sentence)
    references = _reference_scores(rows, speed, count)
    predictor = rows.predictor(speed)
    if predictor.has_new_head:
        rows.notify(f"{source.name} has no trained head for this task, so its scores are those of chance.")
    bad_rows = BadRows(options.bad_rows == "skip")
    records = (
        replace(record, row=row.values) if row and isinstance(record, Record) else record for row, record in rows
    )
    with ProgressDisplay() as display, Rewards(options) if options.reward else nullcontext() as rewards:
        scores = score(
            predictor,
            records,
            bad_rows,
            with_loss=not rows.task.asks_the_model,
            references=references,
            corpus=corpus,
            keeps_lines=keeps_lines,
            metric=metric,
            judge=Judge(rewards.of_columns(rows.table.columns), source.tokenizer) if rewards else None,
            on_rows=display.rows("Evaluating", count),
        )
    for sentence in (*scores.notices, *bad_rows.sentences()):
        rows.notify(sentence)
    scores.metrics["rows"] = scores.rows
    return scores


def _reference_scores(rows: BoundRows, speed: InferenceOptions, count: int) -> ReferenceScores | None:
    """The reference is gone before the model itself is loaded. None where the model is its own reference."""
    head = rows.task.head
    source = rows.source
    options = rows.options
    if not needs_reference(head):
        return None
    named = options.reference or (source.record.data_options.get("reference") if source.record else None)
    try:
        other = source.reference_for(replace(options, reference=named)) or began_with(source)
    except BatchwrightError as error:
        if options.reference:
            raise
        cause = f"The run's reference model is needed for its rewards. {error.cause}"
        raise BatchwrightError(cause, "Name its folder with --reference.") from error
    if other is None:
        rows.notify(f"{source.name} is its own reference, so every margin is 0. Name another with --reference.")
        return None
    rows.notify(f"Rewards are measured against {other.name}.")
    if speed.four_bit is None and source.record:  # training held the reference as it held the model
        speed = replace(speed, four_bit=source.record.settings["four_bit"] or None)
    loss = HeldOutLoss(replace(rows, source=other).predictor(speed), None)
    with ProgressDisplay() as display:
        on_rows = display.rows("Scoring the reference's", count)
        for window in windows(record for _, record in rows):
            loss.add([record for record in window if isinstance(record, Record)], BadRows(skip=True))
            on_rows(len(window))
    return loss.values.as_reference()


def score(
    predictor: Predictor,
    records: Iterable[Record | BadRow],
    bad_rows: BadRows,
    *,
    with_loss: bool,
    references: ReferenceScores | None = None,
    corpus: Corpus | None = None,
    metric: UserMetric | None = None,
    judge: Judge | None = None,
    keeps_lines: bool = False,
    on_rows: OnRows = lambda _: None,
) -> Scores:
    task = predictor.task
    loss = HeldOutLoss(predictor, references)
    tally = Tally(task, predictor.recipe.labels, metric, keeps_lines=keeps_lines)
    judged: list[Rollouts] = []
    unpredicted: list[Values] = []
    for window in windows(records):
        good = without_bad(window, bad_rows)
        if with_loss and good:
            good = loss.add(good, bad_rows)
        if not task.scores_predictions:
            tally.rows += len(good)
            unpredicted += [record.row or {} for record in good] if keeps_lines else []
            on_rows(len(good))
        elif predictions := without_bad(predict_to_score(predictor, good, on_rows), bad_rows):
            tally.add(predictions)
            judged += _judged(judge, predictor, predictions) if judge else []
    if not tally.rows:
        raise BatchwrightError("\n  ".join(["No row can be scored.", *bad_rows.listed[:5]]), "Mend the rows.")
    scores = tally.scores(reward_figures(judged), new_head=predictor.has_new_head)
    of_the_loss, by_row = loss.metrics(corpus)
    scores.metrics = of_the_loss | scores.metrics
    scores.notices += [*predictor.findings(), *loss.findings(scores.metrics)]
    scores.lines += _lines_of(unpredicted, by_row)
    return scores


def _judged(judge: Judge, predictor: Predictor, predictions: Sequence[Prediction]) -> list[Rollouts]:
    rows = without_bad(predictor.encoder.encode([each.record for each in predictions]), BadRows(skip=False))
    return judge.score([row.examples[0] for row in rows], [[list(each.written)] for each in predictions])


def _lines_of(rows: Sequence[Values], by_row: RowScores) -> Iterator[Line]:
    """Where a task predicts nothing, a row has its own figures. The first of several says whether it is right."""
    for number, row in enumerate(rows):
        added = {name: metrics.finite(own[number, 0] / own[number, 1]) for name, own in by_row.items()}
        verdict = {CORRECT: next(iter(added.values())) == 1} if len(added) > 1 else {}
        yield own_values(row, {*added, CORRECT}.__contains__) | added | verdict


def predict_to_score(predictor: Predictor, records: Sequence[Record], on_rows: OnRows) -> list[Prediction | BadRow]:
    """Predict, and of a written text keep the answer alone. A conversation with tools is asked at each answer."""
    results = predictor.predict(records, on_rows) if records else []
    if not predictor.task.learns_answers:
        return results
    earlier = [_up_to_each_answer(record) for record in records]
    asked = [record for own in earlier for record in own]
    calls = iter(predictor.predict(asked, lambda _: None) if asked else ())
    scored: list[Prediction | BadRow] = []
    for result, own in zip(results, earlier, strict=True):
        made = [as_scored(each, predictor.encoder) for each in islice(calls, len(own)) if isinstance(each, Prediction)]
        if isinstance(result, Prediction):
            result = as_scored(result, predictor.encoder)
            if made:
                result.fields[EARLIER_CALLS] = [[each.value, each.reference] for each in made]
        scored.append(result)
    return scored


def _up_to_each_answer(record: Record) -> list[Record]:
    if (conversation := record.conversation) is None or not uses_tools(conversation):
        return []
    turns = conversation.turns
    ends = [end for end, turn in enumerate(turns[1:-1], 2) if turn.learned and turn.message["role"] == "assistant"]
    return [replace(record, conversation=replace(conversation, turns=turns[:end])) for end in ends]


def as_scored(prediction: Prediction, encoder: Encoder) -> Prediction:
    """Set the reasoning apart, in the prediction and in the reference."""
    text = prediction.fields["prediction"]
    answer = encoder.answer_in(text, prediction.record)
    fields = prediction.fields | {"prediction": answer}
    if text.endswith(answer) and (reasoning := text.removesuffix(answer).strip()):
        fields[REASONING] = reasoning
    return replace(
        prediction, fields=fields, reference=prediction.reference and without_reasoning(prediction.reference)
    )


class Tally:
    """Gathers predictions as they come. Of most rows it keeps only what the metrics need."""

    def __init__(
        self, task: Task, labels: Sequence[str], metric: UserMetric | None, *, keeps_lines: bool = False
    ) -> None:
        self.rows = 0
        self._task = task
        self._labels = labels
        self._metric = metric
        self._keeps_lines = keeps_lines
        self._mistakes = Mistakes(task)
        self._samples: list[Prediction] = []
        self._outcomes: list[Outcome] = []

    def add(self, predictions: Sequence[Prediction]) -> None:
        self.rows += len(predictions)
        self._samples += predictions[: SAMPLES - len(self._samples)]
        self._outcomes += map(self._outcome, predictions)
        self._mistakes.add([each for each in predictions if self._task.asks_the_model or each.reference is not None])

    def _outcome(self, prediction: Prediction) -> Outcome:
        fields = prediction.fields
        if not self._keeps_lines:
            fields = {name: value for name, value in fields.items() if name != "prediction_scores"}
        needs_row = self._keeps_lines or (self._metric is not None and self._metric.wants_rows)
        wanted = None if prediction.reference is None else self._task.wanted(prediction.record, prediction.reference)
        return Outcome(fields, prediction.reference, wanted, (needs_row and prediction.record.row) or {})

    def scores(self, more: Metrics, *, new_head: bool = False) -> Scores:
        """`more` are metrics that are known in another way."""
        task = self._task
        figures, notices = figures_of(task, self._labels, self._outcomes, self._metric, more)
        if not task.asks_the_model and (unanswered := sum(each.reference is None for each in self._outcomes)):
            notices.append(f"Conversations that end with no answer to compare with: {unanswered:,}.")
        if not new_head and (unused := self._mistakes.never_predicted()):
            notices.append(f"Labels that the rows have and the model never gave: {listed_labels(unused)}.")
        lines = [each.line(task) for each in self._outcomes] if self._keeps_lines else []
        return Scores(self._mistakes, figures, self.rows, self._samples, notices, new_head, lines)
