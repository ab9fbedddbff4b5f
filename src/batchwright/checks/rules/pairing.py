"""Does each row's term in the loss rest on that row's own label, all the way from the script's table?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchwright.checks.facts import Array, LossKind
from batchwright.checks.findings import Finding
from batchwright.checks.raw_rows import columns_of, decides, rows_reached
from batchwright.checks.rehearsal.events import BatchesFollowed, ScoresPulled
from batchwright.checks.rules.base import Rule

if TYPE_CHECKING:
    from batchwright.checks.observations import Observations, TokenizerCalls
    from batchwright.checks.scanning.row_facts import RowFacts

_FEWEST_BATCHES = 3
_FEWEST_PULLED = 6
_FEWEST_TRACED = 20
_SURE = 0.7
"""A hinge loss rightly leaves a row alone from about this probability on."""


class LabelsOfOtherRows(Rule):
    """Rows are trained on the labels of other rows.

    The texts and their labels were shuffled, sorted or split apart from each other, or the loop gives the model a
    variable that is left over from an earlier batch. The model then learns only how common each class is. It is a
    warning where the sign is that a table in the script gives the same texts other labels.
    """

    name = "labels-of-other-rows"
    setting = "classification"
    example = """
    for batch in DataLoader(rows, 4, collate_fn=collator):
        order = batch["attention_mask"].sum(1).argsort(descending=True)
        inputs = {name: batch[name][order] for name in ("input_ids", "attention_mask")}
    -     model(**inputs, labels=batch["labels"]).loss.backward()
    +     model(**inputs, labels=batch["labels"][order]).loss.backward()
    """

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        for event in seen.recorded(BatchesFollowed):
            if event.fed == 1 and event.made >= _FEWEST_BATCHES:
                message = "The model gets the same input_ids at every step, whatever the batch holds."
                evidence = f"{event.made:,} different batches were made, and one reached the model"
                fix = "# Give the model the loop's own batch, not a variable from before the loop."
            elif event.parted >= max(_FEWEST_BATCHES, event.kept / 3) and event.parted + event.kept == event.batches:
                message = "After the collator, the rows and their labels are put in different orders."
                evidence = f"in {event.parted:,} of {event.batches:,} batches, rows met the labels of other rows"
                fix = "labels = labels[order]  # the same order as the inputs"
            else:
                continue
            yield self.finding("error", message, evidence, event.location, fix)

    def in_split(self, seen: Observations, facts: RowFacts) -> Iterator[Finding]:
        if facts.kind is not LossKind.TEXT_CLASSES:
            return
        for calls in list(seen.tokenizer_calls.values()):
            if evidence := _contradiction(facts, calls):
                message = f"The labels of the {facts.split.name} rows are not those that the script's own table gives."
                fix = "# Shuffle, sort, filter and split the texts and their labels together."
                yield self.finding("warning", message, evidence, facts.location(), fix)


def _contradiction(facts: RowFacts, calls: TokenizerCalls) -> str | None:
    """A table holds the texts, and a column with classes as common as theirs, but no column decides their labels."""
    texts = list(dict.fromkeys(calls.texts))
    reached = rows_reached(facts, calls, texts) if len(texts) >= _FEWEST_TRACED else {}
    classes = {texts[number]: row.class_id for number, row in reached.items() if row.class_id is not None}
    for name, table in calls.variables.items() if len(classes) >= _FEWEST_TRACED else ():
        columns = columns_of(table)
        found = (_places(classes, values) for values in columns.values())
        places = max(found, key=len, default={})
        if len(places) < _FEWEST_TRACED:
            continue
        labels = [classes[text] for text in places]
        beside = {key: [values[place] for place in places.values()] for key, values in columns.items()}
        beside = {key: values for key, values in beside.items() if all(isinstance(one, Hashable) for one in values)}
        if any(len(set(values)) <= len(values) / 2 and decides(values, labels) for values in beside.values()):
            continue
        for key in (key for key, values in beside.items() if _as_common(values, labels)):
            return f"over {len(labels):,} rows, they do not follow the column {key!r} of {name}"
    return None


def _places(texts: dict[str, int], values: list[object]) -> dict[str, int]:
    """Of the texts that stand in the column once."""
    found = [(value, place) for place, value in enumerate(values) if isinstance(value, str) and value in texts]
    counts = Counter(text for text, _ in found)
    return {text: place for text, place in found if counts[text] == 1}


def _as_common(values: Sequence[object], labels: Sequence[int]) -> bool:
    own, other = (sorted(Counter(one).values()) for one in (values, labels))
    return len(own) == len(other) > 1 and np.allclose(own, other, rtol=0, atol=0.1 * len(labels))


class LossAgainstLabels(Rule):
    """The loss does not pull the rows' scores towards their labels.

    The check reads the gradient at the last layer. A lost minus sign pushes every row away from its class, a target
    that is taken from the outputs only confirms the model's guesses, and `ignore_index=0` silences a real class. Each
    may be meant, so this is a warning.
    """

    name = "loss-against-labels"
    setting = "classification"
    example_severity = "warning"
    explained_by = ("softmax-before-loss", "labels-of-other-rows")
    example = """
    for batch in DataLoader(rows, 4, collate_fn=collator):
        labels = batch.pop("labels")
        chosen = model(**batch).logits.log_softmax(-1)[range(len(labels)), labels]
    -     chosen.mean().backward()
    +     (-chosen).mean().backward()
    """

    def in_events(self, seen: Observations) -> Iterator[Finding]:
        pulls = seen.recorded(ScoresPulled)
        pulls = [one for one in pulls if one.scores.shape[1] == pulls[0].scores.shape[1]]
        if sum(len(one.scores) for one in pulls) < _FEWEST_PULLED:
            return
        columns = zip(*((one.scores, one.gradient, one.labels, one.targets) for one in pulls), strict=True)
        scores, gradient, labels, targets = map(np.concatenate, columns)
        if fault := _wrong_pull(scores, gradient, labels.astype(int), targets.astype(int)):
            evidence = f"from the gradient at the last layer, for {len(scores)} rows"
            yield self.finding("warning", fault[0], evidence, seen.location(None), fault[1])


def _wrong_pull(scores: Array, gradient: Array, labels: Array, targets: Array) -> tuple[str, str] | None:
    rows = np.arange(len(scores))
    pulled = gradient.argmin(1)
    silent = ~gradient.any(1)
    # Where a column has no gradient, the others do not stand for one class each.
    if gradient.all() and (gradient[rows, targets] > 0).all() and (gradient.min(1) < 0).all():
        return "The loss pushes every row away from its own class.", "loss = -log_probabilities.mean()  # the sign"
    renumbered = len(set(zip(labels, pulled, strict=True))) == len(set(labels)) == len(set(pulled))
    if gradient.all() and (pulled == scores.argmax(1)).all() and (pulled != labels).sum() > 1 and not renumbered:
        message = "The loss pulls every row towards the model's own guess, also where its label says otherwise."
        return message, "loss = cross_entropy(logits, labels)  # the batch's labels"
    with np.errstate(invalid="ignore"):  # scores that are not numbers are another rule's finding
        chances = np.exp(scores[rows, labels] - np.logaddexp.reduce(scores, 1))
    for number in np.unique(labels):
        own = labels == number
        if 2 < own.sum() < len(own) and (silent == own).all() and chances[own].min() < _SURE:
            fix = "# Mark rows that have no class with -100, and give every real class a weight above 0."
            return f"Rows of class {number} give no gradient, so that class is never learned.", fix
    return None
