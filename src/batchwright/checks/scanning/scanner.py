"""Fill a split's facts. Views wait until there are enough for a block, so memory does not grow with the data."""

from collections.abc import Callable, Sequence

import numpy as np

from batchwright.checks.events import BatchFault
from batchwright.checks.facts import Array, Basic, Fact, LossKind
from batchwright.checks.observations import Observations
from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.row_facts import Affected, KeptRow, RowFacts
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import BatchView, RowBlock

Measure = Callable[[RowBlock], dict[Fact, Array]]
_BLOCK_TOKENS = 1 << 16
_FIRST_KEPT = 64
_MOST_KEPT = 1500


class SplitScanner:
    def __init__(self, split: Split, seen: Observations, measures: Sequence[Measure]) -> None:
        self.facts = RowFacts(split)
        self._seen = seen
        self._measures = measures
        self._total = split.total()
        self._waiting: list[BatchView] = []
        self._rows = self._width = 0
        self._distance = 1

    def add(self, fetched: Fetched | None, view: BatchView | None) -> None:
        """`fetched` is None where the loop makes its batches itself."""
        if fetched is not None:
            self._note_troubles(fetched)
        by_row = fetched is not None and self.facts.split.batch_size is not None
        count = len(fetched.numbers) if fetched and by_row else 0 if view is None else len(view.ids)
        numbers = fetched.numbers if fetched and by_row else range(self.facts.read, self.facts.read + count)
        self.facts.read = min(self.facts.read + count, self._total or self.facts.read + count)
        if view is not None:
            self.add_view(view, fetched if by_row else None, numbers)
        if on_progress := self._seen.options.on_progress:
            on_progress(f"Checking {self.facts.split.name} rows", self.facts.read, self._total)

    def add_view(self, view: BatchView, fetched: Fetched | None, numbers: Sequence[int]) -> None:
        size = len(view.ids)
        view.numbers = [numbers[index * len(numbers) // size] for index in range(size)]
        if fetched is not None:
            view.rows = fetched.rows
            view.mended |= fetched.error is not None or bool(fetched.faults)
        if self._waiting and view.kind != self._waiting[0].kind:
            self.flush()
        self._waiting.append(view)
        self._width = max(self._width, view.ids.shape[1])
        self._rows = self._rows + size
        if self._rows * self._width >= _BLOCK_TOKENS:
            self.flush()

    def note(self, fault: BatchFault, fetched: Fetched) -> None:
        affected = self.facts.faults.setdefault(type(fault), Affected(fault, fetched.error, fetched.rows))
        affected.numbers += fetched.numbers if fault.only is None else [fetched.numbers[i] for i in fault.only]

    def _note_troubles(self, fetched: Fetched) -> None:
        self.facts.uncollated += len(fetched.numbers) * (fetched.error is not None)
        for fault in fetched.faults:
            self.note(fault, fetched)
        if fetched.error is not None and not fetched.faults and not self._seen.other_crashes:
            if fetched.numbers:
                rows = f"{fetched.numbers[0]} to {fetched.numbers[-1]}"
                fetched.error.add_note(f"(while collating {self.facts.split.name} rows {rows})")
            self._seen.other_crashes.append(fetched.error)

    def _keep_rows(self, block: RowBlock) -> None:
        """The first rows, and the others at a distance that doubles whenever there are too many."""
        kept = self.facts.kept
        for row, (view, index) in enumerate(block.origins):
            position = len(self.facts) + row
            real = block.real[row]
            if position >= _FIRST_KEPT and position % self._distance:
                continue
            ends = [view.inputs[name] for name in ("start_positions", "end_positions") if name in view.inputs]
            span = [int(end[index]) - int(block.start[row]) for end in ends if np.prod(np.shape(end)) == len(view.ids)]
            labels = block.labels[row][real].astype(np.int32) if block.aligned[row] else None
            ids = block.ids[row][real].astype(np.int32)
            answer = (span[0], span[1]) if len(span) == 2 else None
            kept.append(KeptRow(view.numbers[index], ids, labels, view.class_of(index), view.value_of(index), answer))
            if len(kept) > _MOST_KEPT:
                kept[_FIRST_KEPT:] = kept[_FIRST_KEPT::2]
                self._distance = 2 * self._distance

    def flush(self) -> None:
        if not self._waiting:
            return
        assert self._seen.profile is not None
        block = RowBlock(self._waiting, self._seen.profile)
        measured: dict[Fact, Array] = {
            Basic.ROW: np.ones(len(block.ids), dtype=bool),
            Basic.NUMBER: np.array([view.numbers[index] for view, index in block.origins]),
            Basic.MERGED: block.per_view([len(view.rows) > len(view.ids) for view in block.views]),
            Basic.LABELLED: block.has_labels,
            Basic.LENGTH: block.real.sum(1, dtype=np.int32),
        }
        for measure in self._measures:
            measured |= measure(block)
        self._keep_rows(block)
        self.facts.record(measured, block.origins)
        self.facts.profile = block.profile
        self.facts.kind = block.kind if block.kind is not LossKind.OTHER else self.facts.kind
        self._waiting = []
        self._rows = 0
        self._width = 0
