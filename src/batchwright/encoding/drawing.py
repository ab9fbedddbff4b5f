"""Which stored rows each step draws, and how much each counts: --mix, --balance and --weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwright.batching.steps import DrawnSteps, Steps
from batchwright.encoding.store import ExampleStore
from batchwright.errors import BatchwrightError
from batchwright.example import Example
from batchwright.objectives.base import Coupled, TargetKind
from batchwright.options import DataOptions

_SKEWED = 10


@dataclass(frozen=True)
class Drawing:
    """By default every row is drawn once an epoch, and all count alike."""

    groups: Sequence[np.ndarray] = ()
    shares: Sequence[float] = ()
    """Of the rows drawn, each group's."""
    weights: np.ndarray | None = None
    """By row. Their mean over all supervised items is 1, so their unit does not change the size of an update."""

    @classmethod
    def of(cls, train: ExampleStore, sizes: Sequence[int], options: DataOptions) -> "Drawing":
        """`sizes`: how many of the rows come from each DATA."""
        weights = _weights(train, options.weight) if options.weight else None
        if not (options.mix or options.balance):
            return cls(weights=weights)
        classes = _rarest_labels(train) if options.balance else np.zeros(len(train), dtype=np.int64)
        groups, shares = [], []
        for rows, share in zip(
            np.split(np.arange(len(train)), np.cumsum(sizes)[:-1]), options.mix or sizes, strict=True
        ):
            own = [rows[classes[rows] == label] for label in np.unique(classes[rows])]
            groups += own
            shares += [share / len(own)] * len(own)
        return cls(groups, shares, weights)

    def fingerprint(self) -> Iterator[bytes]:
        if self.groups:
            yield np.array([*map(len, self.groups), *np.divide(self.shares, sum(self.shares)).round(12)]).tobytes()
        if self.weights is not None:
            yield self.weights.astype(np.float32).tobytes()


class StoredSteps:
    """A store's rows, in the steps that the seed chooses."""

    def __init__(self, store: ExampleStore, drawing: Drawing, batch_size: int, seed: int) -> None:
        self._store, self._weights = store, drawing.weights
        self.order = (
            DrawnSteps(drawing.groups, drawing.shares, batch_size, seed)
            if drawing.groups
            else Steps(len(store), batch_size, seed)
        )

    def examples(self, step: int) -> list[Example]:
        rows, weights = self.order.rows_of(step), self._weights
        if weights is None:
            return self._store.examples(rows)
        return [replace(each, weight=float(weights[row])) for row in rows for each in self._store.examples([row])]

    def drawn(self, steps: int) -> Iterator[list[Example]]:
        """Row by row, in the store's order, which keeps rows with one prompt together."""
        rows: set[int] = set()
        for step in range(1, steps + 1):
            rows.update(self.order.rows_of(step))
            if len(rows) == len(self._store):
                break
        return (self._store.examples([row]) for row in sorted(rows))

    def places(self, step: int) -> list[str]:
        return [self._store.place(row) for row in sorted(self.order.rows_of(step))]


def refuse_misfit_shares(mix: Sequence[float], sources: int) -> None:
    if mix and sources == 1:
        raise BatchwrightError("--mix shares the rows among several DATA, and there is one.", "Give more, or drop it.")
    if mix and (len(mix) != sources or min(mix) <= 0):
        raise BatchwrightError(
            f"--mix is {','.join(f'{share:g}' for share in mix)}, for {sources} DATA.",
            f"Give each a share above 0, in their order, such as --mix {','.join('3' + '1' * (sources - 1))}.",
        )


def skew_notices(label_counts: dict[str, int], kind: TargetKind, options: DataOptions) -> list[str]:
    """Tags are always skewed, and a tagger learns the rare ones from the same rows as the rest."""
    counts = sorted((count, name) for name, count in label_counts.items() if count)
    if not counts or (kind is TargetKind.TAGS and not options.balance):
        return []
    (least, rarest), (most, commonest) = counts[0], counts[-1]
    spread = f"{commonest!r} is in {most:,} rows, and {rarest!r} in {least:,}"
    if options.balance:
        return [f"Rows of each label are drawn equally often, so rare ones repeat: {spread}."]
    if most < _SKEWED * least or options.weight:
        return []
    return [
        f"The labels are skewed: {spread}. Rare ones may never be predicted. To give them their due, use --balance."
    ]


def _weights(train: ExampleStore, column: str) -> np.ndarray:
    weights: np.ndarray = train.per_row("weight").to_numpy()
    if not weights.any():
        raise BatchwrightError(f"Every training row has 0 in {column!r}.", "Give --weight another column.")
    weights = np.array(weights / weights.max())
    by_row = isinstance(train.recipe.objective, Coupled)
    weights /= np.average(weights, weights=None if by_row else train.supervised_by_row())
    return weights


def _rarest_labels(train: ExampleStore) -> np.ndarray:
    """Each row's class is the rank of its rarest label. Rows with no label are a class too."""
    if not train.recipe.objective.named_labels:
        raise BatchwrightError(
            f"--balance evens out classes, and the task {train.recipe.columns.task!r} has none.",
            "Drop it. --weight weighs rows, and --mix shares them among several DATA.",
        )
    rows, ids = train.label_ids()
    ranks = np.argsort(np.argsort(np.bincount(ids), kind="stable"), kind="stable")
    rarest = np.full(len(train), len(ranks))
    np.minimum.at(rarest, rows, ranks[ids])
    return rarest
