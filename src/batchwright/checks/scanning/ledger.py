"""What is kept of a split: a few numbers for each row, and the first row that showed each trait."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from batchwright.checks.findings import Finding, Severity
from batchwright.checks.profile import IGNORE, Kind, Profile
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import SEQUENCE_KINDS, Array, View

_RANGES_LISTED = 5
_EDGE_TOKENS = 14


@dataclass(frozen=True)
class Trouble:
    """Why a batch could not be made or used."""

    rule: str
    message: str
    fix: str
    only: Sequence[int] | None = field(default=None, compare=False)
    """The rows of the batch that are at fault, where not all are."""


@dataclass
class Affected:
    trouble: Trouble
    error: Exception | None
    rows: list[object]
    numbers: list[int] = field(default_factory=list)


@dataclass
class Ledger:
    split: Split
    profile: Profile | None = None
    kind: Kind = "other"
    read: int = 0
    finished: bool = False
    troubles: dict[str, Affected] = field(default_factory=dict)
    samples: dict[str, tuple[View, int]] = field(default_factory=dict)
    _size: int = 0
    _facts: dict[str, list[tuple[int, Array]]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, fact: str) -> Array:
        """The fact for every row; zero or false where it was not measured."""
        parts = self._facts.get(fact, [])
        whole = np.zeros(self._size, dtype=parts[0][1].dtype if parts else bool)
        for start, values in parts:
            whole[start : start + len(values)] = values
        return whole

    def record(self, facts: dict[str, Array], origins: Sequence[tuple[View, int]]) -> None:
        for name, values in facts.items():
            if values.any():
                self._facts.setdefault(name, []).append((self._size, values))
                if values.dtype == bool and name not in self.samples:
                    self.samples[name] = origins[int(values.argmax())]
        self._size += len(origins)

    def share(self, fact: str) -> float:
        return float(self[fact].mean()) if self._size else 0.0

    def which(self, numbers: Sequence[int] | Array) -> str:
        """Such as "24 of 400 train rows (280-303)"."""
        distinct = np.unique(numbers)
        if len(distinct) >= self.read:
            return f"all {self.read:,} {self.split.name} rows"
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) != 1)[:_RANGES_LISTED] + 1)
        listed = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_RANGES_LISTED]]
        more = ", ..." * (len(runs) > _RANGES_LISTED)
        return f"{len(distinct):,} of {self.read:,} {self.split.name} rows ({', '.join(listed)}{more})"

    def rows_with(self, flags: Array) -> str:
        one_each = not self["merged"].any()
        counted = f"{int(flags.sum()):,} of {len(self):,} packed {self.split.name} sequences"
        return self.which(self["number"][flags].astype(int)) if one_each else counted

    def finding(
        self,
        rule: str,
        severity: Severity,
        fact: str,
        message: str,
        fix: str,
        *,
        more: str = "",
        collator: bool = False,
    ) -> Finding:
        """A finding whose evidence is the rows that have `fact`, and the first of them decoded."""
        lines = [self.rows_with(self[fact]), *([more] if more else []), self.show(fact)]
        return Finding(rule, severity, message, "\n".join(lines), self.location(collator), fix)

    def location(self, collator: bool = False) -> str:
        return str((self.split.collator_place if collator else None) or self.split.place or "")

    def show(self, fact: str) -> str:
        view, index = self.samples[fact]
        assert self.profile is not None
        return f"row {view.numbers[index]}: {_decoded(view, index, self.profile)}"


def _decoded(view: View, index: int, profile: Profile) -> str:
    """The row's text, with what is learned between « and »."""
    ids = view.ids[index, : view.widths[index]]
    plain = _marked(ids, np.zeros(len(ids), dtype=bool), profile)
    if view.labels is None:
        return plain
    labels = view.labels[index]
    if view.kind not in SEQUENCE_KINDS or view.kind == "tag":
        shown = " ".join(f"{value:g}" for value in labels[: 2 * _EDGE_TOKENS].tolist())
        return f"{plain}\n  labels: {shown}{' ...' * (len(labels) > 2 * _EDGE_TOKENS)}"
    learned = labels != IGNORE
    if view.kind == "causal" and len(labels) == view.ids.shape[1]:
        own = learned[: len(ids)]
        if (labels[: len(ids)][own] == ids[own]).all():
            return _marked(ids, own, profile)
    return f"{plain}\n  labels: {_marked(labels[learned].astype(int), learned[learned], profile)}"


def _marked(ids: Array, learned: Array, profile: Profile) -> str:
    pieces = []
    for is_learned, group in groupby(zip(ids.tolist(), learned.tolist(), strict=True), key=lambda pair: pair[1]):
        text = _shortened([token for token, _ in group], profile)
        pieces.append(f"«{text}»" if is_learned else text)
    kept = pieces if len(pieces) <= 9 else [*pieces[:6], " ... ", *pieces[-3:]]
    return "".join(kept).replace("\n", "\\n").strip()


def _shortened(tokens: list[int], profile: Profile) -> str:
    """Long repeats are counted, and the middle of a long text is left out."""
    parts, text = [], list[int]()
    for token, group in [*((token, len(list(run))) for token, run in groupby(tokens)), (None, 0)]:
        if token is not None and group <= 3 and 0 <= token < profile.tokenizer_size:
            text += [token] * group
            continue
        long = len(text) > 3 * _EDGE_TOKENS
        edges = [text[:_EDGE_TOKENS], text[-_EDGE_TOKENS:]] if long else [text] if text else []
        parts.append(" ... ".join(profile.decode(edge) for edge in edges))
        parts.append("" if token is None else profile.decode([token]) + f"(x{group})" * (group > 1))
        text = []
    whole = "".join(parts)
    return whole if len(whole) < 400 else f"{whole[:200]} ... {whole[-150:]}"
