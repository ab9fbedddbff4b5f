"""A tag for each word, and the stretches of words that the tags name."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple, Self

from batchwright.errors import require
from batchwright.objectives.base import (
    Decode,
    Fields,
    ModelFiles,
    ModelOutput,
    Objective,
    TargetKind,
    added_later,
    short,
)
from batchwright.objectives.metrics import Metrics, Scorer, Values, accuracy_and_f1

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)", re.DOTALL)
_AS_BIOES = {"L": "E", "U": "S"}


@dataclass(frozen=True)
class Tag(Objective):
    """Labels: a tag's id at the first token of each word, and IGNORE elsewhere."""

    name = "tag"
    tasks = {"tag": TargetKind.TAGS}
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    pipeline = "token-classification"
    pipeline_options = ', aggregation_strategy="first", stride={overlap}'
    named_labels = True
    added_fields = ("prediction_tags",)

    learns_every_window: bool = added_later(False, compare=False)
    """Otherwise the loss is over a long text's first window. Predictions always read them all."""

    def as_saved(self, model: ModelFiles) -> Self:
        return replace(self, learns_every_window=True)

    def is_head_of(self, config: Any) -> bool:
        return any(name.endswith("TokenClassification") for name in config.architectures)

    def label_notes(self, labels: Mapping[int, int], names: Sequence[str], decode: Decode, end: int) -> dict[int, str]:
        word_ends = [*list(labels)[1:], end]
        return {after: f"/{names[label]}" for after, label in zip(word_ends, labels.values(), strict=True)}

    def decode(self, output: ModelOutput) -> Fields:
        words, starts = output.record.words or (), output.prompt.word_starts or ()
        scores, ids = (values.tolist() for values in output.logits.softmax(-1).max(-1))
        tags = [None if start is None else output.labels[ids[start]] for start in starts]
        text, offsets = output.record.raw_text or " ".join(words), output.record.offsets or _offsets_when_joined(words)
        found = [
            {
                **span._asdict(),
                "start_char": (start := offsets[span.start][0]),
                "end_char": (end := offsets[span.end - 1][1]),
                "text": text[start:end],
                "score": short(fmean(scores[first or 0] for first in starts[span.start : span.end])),
            }
            for span in spans(tags, output.labels)
        ]
        return {"prediction": found, "prediction_tags": tags}

    def scorers(self, labels: Sequence[str]) -> list[Scorer]:
        return [_words, _entities] if marks_entities(labels) else [_parts_of_speech]

    def label_pairs(self, references: Sequence[Any], predictions: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
        return (pair for row in zip(references, predictions, strict=True) for pair in zip(*row, strict=True))

    def miss(self, reference: Any, fields: Fields) -> float:
        return sum(wanted != found for wanted, found in zip(reference, fields["prediction_tags"], strict=True))


class Span(NamedTuple):
    label: str
    start: int
    end: int
    """The word after its last."""


def _offsets_when_joined(words: Sequence[str]) -> list[tuple[int, int]]:
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def marks_entities(labels: Collection[str]) -> bool:
    """Whether the tags leave words outside (BIO, BIOES, BILOU, IO), unlike parts of speech."""
    return OUTSIDE in labels or all(_PREFIXED.fullmatch(label) for label in labels)


def in_bioes(tag: str | None) -> str:
    """A word with no tag is outside, and a tag with no prefix goes on from the word before."""
    if tag is None or tag == OUTSIDE:
        return OUTSIDE
    match = _PREFIXED.fullmatch(tag)
    return f"{_AS_BIOES.get(match[1], match[1])}-{match[2]}" if match else f"I-{tag}"


def spans(tags: Sequence[str | None], labels: Collection[str]) -> list[Span]:
    """As conlleval reads them: an inside tag with nothing to go on from starts a span."""
    if not marks_entities(labels):
        return [Span(tag, index, index + 1) for index, tag in enumerate(tags) if tag is not None]
    found: list[Span] = []
    unfinished = None
    for index, tag in enumerate(map(in_bioes, tags)):
        prefix, _, label = tag.partition("-")
        if prefix in "IE" and label == unfinished:
            found[-1] = found[-1]._replace(end=index + 1)
        elif label:
            found.append(Span(label, index, index + 1))
        unfinished = label if prefix in "BI" else None
    return found


def _parts_of_speech(predictions: Values, references: Values) -> Metrics:
    """A word with no tokens has no tag, and counts as wrong."""
    return accuracy_and_f1(
        [tag or "" for row in predictions for tag in row], [tag for row in references for tag in row]
    )


def _words(predictions: Values, references: Values) -> Metrics:
    return {"accuracy": _parts_of_speech(predictions, references)["accuracy"]}


def _entities(predictions: Values, references: Values) -> Metrics:
    seqeval = require("seqeval.metrics", package="seqeval", purpose="Entity F1")
    wanted, found = ([[in_bioes(tag) for tag in row] for row in side] for side in (references, predictions))
    names = ("f1", "precision", "recall")
    return {name: getattr(seqeval, f"{name}_score")(wanted, found, zero_division=0) for name in names}
