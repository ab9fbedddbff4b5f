"""What is kept of a split: a few numbers for each row, and the first row that showed each trait."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np

from batchwright.checks.events import BatchFault
from batchwright.checks.facts import SEQUENCE_KINDS, Array, Basic, Fact, LossKind
from batchwright.checks.model_profile import ModelProfile
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import BatchView
from batchwright.example import IGNORE

_RANGES_LISTED = 5
_EDGE_TOKENS = 14


Fault = TypeVar("Fault", bound=BatchFault)


@dataclass
class Affected(Generic[Fault]):
    """The first batch that showed a kind of fault, and the numbers of all the rows that did."""

    fault: Fault
    error: Exception | None
    rows: list[object]
    numbers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class KeptRow:
    """One of a sample of rows, without its padding."""

    number: int
    ids: Array
    labels: Array | None
    """Where there is one for each token."""
    class_id: int | None
    value: float | None
    """The number that it is to predict."""
    span: tuple[int, int] | None


@dataclass
class RowFacts:
    split: Split
    profile: ModelProfile | None = None
    kind: LossKind = LossKind.OTHER
    read: int = 0
    uncollated: int = 0
    """Rows of the batches on which the collator crashed."""
    kept: list[KeptRow] = field(default_factory=list)
    finished: bool = False
    faults: dict[type[BatchFault], Affected[Any]] = field(default_factory=dict)
    samples: dict[Fact, tuple[BatchView, int]] = field(default_factory=dict)
    _size: int = 0
    _facts: dict[Fact, list[tuple[int, Array]]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, fact: Fact) -> Array:
        """The fact for every row; zero or false where it was not measured."""
        parts = self._facts.get(fact, [])
        whole = np.zeros(self._size, dtype=parts[0][1].dtype if parts else bool)
        for start, values in parts:
            whole[start : start + len(values)] = values
        return whole

    def record(self, facts: dict[Fact, Array], origins: Sequence[tuple[BatchView, int]]) -> None:
        for name, values in facts.items():
            if values.any():
                self._facts.setdefault(name, []).append((self._size, values))
                if values.dtype == bool and name not in self.samples:
                    self.samples[name] = origins[int(values.argmax())]
        self._size += len(origins)

    def affected(self, kind: type[Fault]) -> Affected[Fault] | None:
        return self.faults.get(kind)

    def share(self, fact: Fact) -> float:
        return float(self[fact].mean()) if self._size else 0.0

    def which(self, numbers: Sequence[int] | Array) -> str:
        """Such as "24 of 400 train rows (280-303)"."""
        distinct = np.unique(numbers)
        if len(distinct) >= self.read:
            return f"all {self.read:,} {self.split.name} rows"
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) != 1)[:_RANGES_LISTED] + 1)
        listed = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_RANGES_LISTED]]
        more = ", ..." if len(runs) > _RANGES_LISTED else ""
        return f"{len(distinct):,} of {self.read:,} {self.split.name} rows ({', '.join(listed)}{more})"

    def rows_with(self, flags: Array) -> str:
        one_each = not self[Basic.MERGED].any()
        counted = f"{int(flags.sum()):,} of {len(self):,} packed {self.split.name} sequences"
        return self.which(self[Basic.NUMBER][flags].astype(int)) if one_each else counted

    def location(self, collator: bool = False) -> str:
        return str((self.split.collator_place if collator else None) or self.split.place or "")

    def show(self, fact: Fact) -> str:
        view, index = self.samples[fact]
        assert self.profile is not None
        return f"row {view.numbers[index]}: {_decoded(view, index, self.profile)}"


def _decoded(view: BatchView, index: int, profile: ModelProfile) -> str:
    """The row's text, with what is learned between « and »."""
    ids = view.ids[index, : view.widths[index]]
    plain = _marked(ids, np.zeros(len(ids), dtype=bool), profile)
    if view.labels is None:
        return plain
    labels = view.labels[index]
    if view.kind not in SEQUENCE_KINDS or view.kind is LossKind.TOKEN_CLASSES:
        shown = " ".join(f"{value:g}" for value in labels[: 2 * _EDGE_TOKENS].tolist())
        return f"{plain}\n  labels: {shown}{' ...' if len(labels) > 2 * _EDGE_TOKENS else ''}"
    learned = labels != IGNORE
    if view.kind is LossKind.CAUSAL and len(labels) == view.ids.shape[1]:
        own = learned[: len(ids)]
        if (labels[: len(ids)][own] == ids[own]).all():
            return _marked(ids, own, profile)
    return f"{plain}\n  labels: {_marked(labels[learned].astype(int), learned[learned], profile)}"


def _marked(ids: Array, learned: Array, profile: ModelProfile) -> str:
    pieces = []
    for is_learned, group in groupby(zip(ids.tolist(), learned.tolist(), strict=True), key=lambda pair: pair[1]):
        text = _shortened([token for token, _ in group], profile)
        pieces.append(f"«{text}»" if is_learned else text)
    kept = pieces if len(pieces) <= 9 else [*pieces[:6], " ... ", *pieces[-3:]]
    return "".join(kept).replace("\n", "\\n").strip()


def _is_filler(token: int, profile: ModelProfile) -> bool:
    return token in (0, profile.pad, *profile.specials)


def _shortened(tokens: list[int], profile: ModelProfile) -> str:
    """Long repeats are counted, and the middle of a long text is left out."""
    parts = []
    text = list[int]()
    for token, group in [*((token, len(list(run))) for token, run in groupby(tokens)), (None, 0)]:
        known = token is not None and 0 <= token < profile.tokenizer_size
        if token is not None and known and (group <= 3 or (group <= _EDGE_TOKENS and not _is_filler(token, profile))):
            text += [token] * group
            continue
        long = len(text) > 3 * _EDGE_TOKENS
        edges = [text[:_EDGE_TOKENS], text[-_EDGE_TOKENS:]] if long else [text] if text else []
        parts.append(" ... ".join(profile.decode(edge) for edge in edges))
        parts.append("" if token is None else _repeated(token, group, profile))
        text = []
    whole = "".join(parts)
    return whole if len(whole) < 400 else f"{whole[:200]} ... {whole[-150:]}"


def _repeated(token: int, count: int, profile: ModelProfile) -> str:
    """A repeat of ordinary text is set apart, so that the count is not read as part of it."""
    text = profile.decode([token])
    if count == 1:
        return text
    return f"{text}(x{count})" if _is_filler(token, profile) else f"[{text!r} x{count}]"
