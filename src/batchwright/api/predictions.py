"""Rows with their predictions, in the input's order, computed a window at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchwright.api.opening import Opened
from batchwright.data.records import Record
from batchwright.data.rows import BadRow, Row
from batchwright.data.templates import Template
from batchwright.errors import BatchwrightError
from batchwright.inference import rows
from batchwright.inference.predictor import Prediction, Predictor
from batchwright.inference.recipes import rows_of_text
from batchwright.inference.writing import Line
from batchwright.preparation.preamble import PART_NAMES
from batchwright.preparation.reading import BadRows
from batchwright.preparation.recipe import has_labels
from batchwright.reports.scores import row_progress

_EARLIER = "earlier_"
_ADDED = {
    "classify": ("prediction_score", "prediction_scores"),
    "multilabel": ("prediction_scores",),
    "masked": ("prediction_scores",),
    "tag": ("prediction_tags",),
    "regress": (),
}


class Predictions:
    def __init__(
        self, model: Any, data: Any, text: str | Sequence[str] | None, tokenizer: Any, options: dict[str, Any]
    ) -> None:
        if (data is None) == (text is None):
            given = "Neither DATA nor --text is" if data is None else "Both DATA and --text are"
            raise BatchwrightError(f"{given} given.", "Give one of them.")
        self.opened = opened = Opened.of(model, tokenizer, options)
        if text is not None:
            data = _with_preamble(opened, _one_row(opened, [text] if isinstance(text, str) else list(text)))
        self._table = opened.table(data, by_line=True)
        self._recipe = recipe = opened.recipe(self._table, need_target=False)
        if has_labels(recipe.objective) and not recipe.labels:
            raise opened.no_head()
        self._bad_rows = BadRows(opened.options.bad_rows == "skip", suggests_skipping=text is None)
        self._count = rows.count_rows(self._table, recipe.columns, need_target=False, skip=self._bad_rows.skip)
        self._added = ("prediction", *_ADDED.get(recipe.objective, ("prediction_stopped",)))

    def columns(self) -> list[str]:
        """Rows of a JSON file may bring new fields at any point, so all are read."""
        own = dict.fromkeys(name for row in self._table if isinstance(row, Row) for name in self._own(row))
        return [*own, *self._added]

    def __iter__(self) -> Iterator[Line]:
        model = self.opened.load_trained(self._recipe.objective, self._recipe.labels)
        predictor = self.opened.predictor(model, self._recipe)
        with row_progress("Predicting", self._count) as on_rows:
            for window in rows.windows(rows.read(self._table, self._recipe.columns, need_target=False)):
                yield from self._lines(predictor, window, on_rows)
        for sentence in (*predictor.findings(), *rows.skipped(self._bad_rows)):
            self.opened.notify(sentence)

    def _lines(
        self, predictor: Predictor, window: Sequence[tuple[Row | None, Record | BadRow]], on_rows: Callable[[int], None]
    ) -> Iterator[Line]:
        """A skipped row keeps its line, with no prediction, so that output and input stay aligned."""
        records = [record for _, record in window if isinstance(record, Record)]
        results = iter(predictor.predict(records, on_rows) if records else ())
        for row, record in window:
            result: Prediction | BadRow = record if isinstance(record, BadRow) else next(results)
            if isinstance(result, BadRow):
                self._bad_rows.meet(result)
            fields = dict.fromkeys(self._added) if isinstance(result, BadRow) else result.fields
            yield (self._own(row) if row else {}) | fields

    def _own(self, row: Row) -> Line:
        """The row's values. One that has the name of a new field is kept under another."""
        values = {}
        for name, value in row.values.items():
            kept = _EARLIER + name if self._is_displaced(name, row) else name
            if kept != name:
                self.opened.notify(f"The rows' own {name!r} is kept as {kept!r}.")
            values[kept] = value
        return values

    def _is_displaced(self, name: str, row: Row) -> bool:
        """By a new field, or by a value that one displaces. So the oldest prediction has the longest name."""
        newer = name.removeprefix(_EARLIER)
        return name in self._added or (newer != name and newer in row.values and self._is_displaced(newer, row))


def _one_row(opened: Opened, texts: list[str]) -> list[Line]:
    if not any(str(text).strip() for text in texts):
        raise BatchwrightError("--text is empty.", "Give the model's input, in quotes.")
    stored = opened.stored_recipe
    if stored is not None and not opened.options.input:
        return rows_of_text(texts, stored.columns.inputs, as_messages=stored.columns.form == "messages")
    sources = opened.options.input or ("text", "text_pair")[: len(texts)]
    opened.options = dataclasses.replace(opened.options, input=sources)
    return rows_of_text(texts, [Template.parse(source, ()) for source in sources], as_messages=False)


def _with_preamble(opened: Opened, lines: list[Line]) -> list[Line]:
    """A bare text cannot bring the system prompt or the tools that every training row shared."""
    shared = {name: value for name, value in opened.preamble.items() if value is not None}
    if shared:
        opened.notify(
            f"As in every training row, the text is given {' and '.join(map(PART_NAMES.__getitem__, shared))}."
        )
    return [shared | line for line in lines]
