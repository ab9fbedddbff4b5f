"""What was understood of the data, as plain values and as sentences."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright.example import Objective
from batchwright.preparation.arrow_file import PARTS
from batchwright.preparation.marking import Segment
from batchwright.preparation.preamble import Preamble
from batchwright.preparation.recipe import has_labels
from batchwright.preparation.store import ExampleStore
from batchwright.tasks.base import Part, TaskSettings
from batchwright.tasks.labels import named

_MOST_CHARACTERS, _MOST_SKIPPED_SHOWN = 20, 20


@dataclass(frozen=True)
class CutCount:
    rows: int
    tokens: int


@dataclass(frozen=True)
class UnknownCount:
    rows: int
    characters: str
    """The commonest first."""


@dataclass(frozen=True, kw_only=True)
class SplitSummary:
    rows: int
    examples: int
    tokens: int
    supervised: int
    shortest: int
    median: int
    longest: int
    cuts: dict[Part, CutCount]
    unknown: dict[Part, UnknownCount]
    skipped: int
    skipped_rows: list[str]
    """The first thousand, each with its place and its problem."""
    duplicates: int
    """Rows that repeat an earlier one."""
    label_counts: dict[str, int]
    """Rows that have each label, by id."""


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    task: str
    objective: Objective
    columns: str
    max_length: int | None
    max_target_length: int | None
    train: SplitSummary
    eval: SplitSummary | None
    held_out: bool
    """The eval rows were taken from the training file."""
    overlap: int
    """Eval rows whose input is also a training row's."""
    preamble: Preamble
    example: list[Segment]
    notices: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def summarize(store: ExampleStore, *, with_skipped: bool = True) -> SplitSummary:
    lengths = store.lengths()
    return SplitSummary(
        rows=len(store),
        examples=len(lengths),
        tokens=store.tokens,
        supervised=int(store.supervised().sum()),
        shortest=int(lengths.min()),
        median=int(np.median(lengths)),
        longest=int(lengths.max()),
        cuts=_cuts(store),
        unknown=_unknown(store),
        skipped=store.facts["skipped"] if with_skipped else 0,
        skipped_rows=store.facts["skipped_rows"] if with_skipped else [],
        duplicates=len(store) - len(store.per_row("row_key").unique()),
        label_counts=_label_counts(store),
    )


def count_overlap(train: ExampleStore, evaluation: ExampleStore) -> int:
    return int(np.isin(evaluation.per_row("input_key").to_numpy(), train.per_row("input_key").to_numpy()).sum())


def findings(store: ExampleStore, name: str, settings: TaskSettings) -> list[str]:
    """Sentences on all that one table lost on its way to tokens."""
    sentences = [
        _cut_sentence(part, count, f"{count.rows:,} of the {len(store):,} rows of {name}", settings)
        for part, count in _cuts(store).items()
    ]
    for part, unknown in _unknown(store).items():
        where = f"{unknown.rows:,} of the {len(store):,} {'answers' if part == 'answer' else 'inputs'} in {name}"
        effect = "write" if part == "answer" else "read"
        sentences.append(
            f"The model cannot {effect} some characters of {where}. "
            f"They become the unknown token or are dropped: {_shown(unknown.characters)}"
        )
    return [*sentences, *store.facts["warnings"], *_skipped(store.facts, name)]


def _cuts(store: ExampleStore) -> dict[Part, CutCount]:
    tokens = {part: store.per_row(f"cut_{part}").drop_null().to_numpy() for part in PARTS}
    return {part: CutCount(len(cut), int(cut.sum())) for part, cut in tokens.items() if len(cut)}


def _unknown(store: ExampleStore) -> dict[Part, UnknownCount]:
    found = {}
    for part in PARTS:
        if rows := store.per_row(f"unknown_{part}").drop_null().to_pylist():
            found[part] = UnknownCount(len(rows), "".join(item for item, _ in Counter("".join(rows)).most_common()))
    return found


def _label_counts(store: ExampleStore) -> dict[str, int]:
    settings = store.facts["settings"]
    if not has_labels(settings["objective"]):
        return {}
    counts = np.bincount(store.label_ids()[1], minlength=len(settings["labels"]))
    return dict(zip(settings["labels"], counts.tolist(), strict=True))


def _cut_sentence(part: Part, count: CutCount, where: str, settings: TaskSettings) -> str:
    limit = f"an example's limit of {settings.max_length} tokens (--max-length)"
    if part == "answer" and settings.max_target_length is not None:
        own = f"its limit of {settings.max_target_length} tokens (--max-target-length)"
        limit = own if settings.objective == "seq2seq" else f"{own} and {limit}"
    what = {"input": "The input was cut", "answer": "The answer was cut", "turns": "The oldest turns were cut"}[part]
    sentence = f"{what} in {where}, by {count.tokens:,} tokens in all, to fit {limit}."
    return sentence + " A cut answer gets no end token." if part == "answer" else sentence


def _shown(characters: str) -> str:
    if not characters:
        return "some whole words"
    shown = [item if item.isprintable() else f"U+{ord(item):04X}" for item in characters[:_MOST_CHARACTERS]]
    rest = len(characters) - len(shown)
    return " ".join(shown) + (f" and {rest:,} more" if rest else "")


def _skipped(facts: dict[str, Any], name: str) -> list[str]:
    sentences = []
    if count := facts["skipped"]:
        listed = facts["skipped_rows"][:_MOST_SKIPPED_SHOWN]
        more = [f"and {count - len(listed):,} more"] if count > len(listed) else []
        sentences.append("\n  ".join([f"Skipped {count:,} bad row{'s' * (count > 1)} of {name}:", *listed, *more]))
    if unseen := facts["unseen_labels"]:
        sentences.append(
            f"Rows of {name} are left out for labels that the first --max-rows training rows lack "
            f"({sum(unseen.values()):,} in all): {named(unseen)}."
        )
    return sentences
