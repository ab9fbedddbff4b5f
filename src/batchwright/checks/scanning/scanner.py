"""Fill a split's ledger. Views wait until there are enough for a sheet, so memory does not grow with the data."""

from collections.abc import Callable, Sequence

import numpy as np

from batchwright.checks.scanning.collation import Fetched
from batchwright.checks.scanning.ledger import Affected, Ledger, Trouble
from batchwright.checks.scanning.sheets import Sheet
from batchwright.checks.scanning.splits import Split
from batchwright.checks.scanning.views import Array, View
from batchwright.checks.subject import Subject

Measure = Callable[[Sheet], dict[str, Array]]
_SHEET_TOKENS = 1 << 16


class Scanner:
    def __init__(self, split: Split, subject: Subject, measures: Sequence[Measure]) -> None:
        self.ledger = Ledger(split)
        self._subject, self._measures = subject, measures
        self._total = split.total()
        self._waiting: list[View] = []
        self._rows = self._width = 0

    def add(self, fetched: Fetched | None, view: View | None) -> None:
        """`fetched` is None where the loop makes its batches itself."""
        if fetched is not None:
            self._note_troubles(fetched)
        by_row = fetched is not None and self.ledger.split.batch_size is not None
        count = len(fetched.numbers) if fetched and by_row else 0 if view is None else len(view.ids)
        numbers = fetched.numbers if fetched and by_row else range(self.ledger.read, self.ledger.read + count)
        self.ledger.read = min(self.ledger.read + count, self._total or self.ledger.read + count)
        if view is not None:
            self.add_view(view, fetched if by_row else None, numbers)
        if self._subject.options.on_progress:
            self._subject.options.on_progress(self.ledger.split.name, self.ledger.read, self._total)

    def add_view(self, view: View, fetched: Fetched | None, numbers: Sequence[int]) -> None:
        size = len(view.ids)
        view.numbers = [numbers[index * len(numbers) // size] for index in range(size)]
        if fetched is not None:
            view.rows = fetched.rows
            view.mended |= fetched.error is not None or bool(fetched.troubles)
        if self._waiting and view.kind != self._waiting[0].kind:
            self.flush()
        self._waiting.append(view)
        self._rows, self._width = self._rows + size, max(self._width, view.ids.shape[1])
        if self._rows * self._width >= _SHEET_TOKENS:
            self.flush()

    def note(self, trouble: Trouble, fetched: Fetched) -> None:
        affected = self.ledger.troubles.setdefault(trouble.rule, Affected(trouble, fetched.error, fetched.rows))
        affected.numbers += fetched.numbers if trouble.only is None else [fetched.numbers[i] for i in trouble.only]

    def _note_troubles(self, fetched: Fetched) -> None:
        for trouble in fetched.troubles:
            self.note(trouble, fetched)
        if fetched.error is not None and not fetched.troubles and not self._subject.other_crashes:
            if fetched.numbers:
                rows = f"{fetched.numbers[0]} to {fetched.numbers[-1]}"
                fetched.error.add_note(f"(while collating {self.ledger.split.name} rows {rows})")
            self._subject.other_crashes.append(fetched.error)

    def flush(self) -> None:
        if not self._waiting:
            return
        assert self._subject.profile is not None
        sheet = Sheet(self._waiting, self._subject.profile)
        facts = {
            "row": np.ones(len(sheet.ids), dtype=bool),
            "number": np.array([view.numbers[index] for view, index in sheet.origins]),
            "merged": sheet.per_view([len(view.rows) > len(view.ids) for view in sheet.views]),
            "labelled": sheet.has_labels,
            "length": sheet.real.sum(1, dtype=np.int32),
        }
        for measure in self._measures:
            facts |= measure(sheet)
        self.ledger.record(facts, sheet.origins)
        self.ledger.profile = sheet.profile
        self.ledger.kind = sheet.kind if sheet.kind != "other" else self.ledger.kind
        self._waiting, self._rows, self._width = [], 0, 0
