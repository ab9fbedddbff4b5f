"""`batchwright preview`: what the model will see and learn. No weights are loaded."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from batchwright.batching.savings import computed_tokens_by_layout
from batchwright.batching.steps import Steps
from batchwright.errors import BatchwrightError, why_unwritable
from batchwright.example import Example, Objective, supervised_items
from batchwright.model_info import ModelInfo, describe_model
from batchwright.options.data import DataOptions
from batchwright.options.declare import build
from batchwright.preparation.arrow_file import PARTS
from batchwright.preparation.marking import mark
from batchwright.preparation.prepare import Prepared, prepare_data
from batchwright.preparation.store import ExampleStore
from batchwright.reports.charts import Bin, round_step
from batchwright.reports.console import console, print_notice
from batchwright.reports.examples import counted, elided
from batchwright.reports.preview import USUAL, Preview, ShownExample, Work
from batchwright.reports.preview_page import preview_page
from batchwright.reports.preview_terminal import print_preview
from batchwright.training.defaults import GENERATING, LABELLING

_ROWS_SHOWN, _PLACES_SHOWN, _CUT_CHARACTERS_SHOWN = 3, 5, 600
_MOST_BINS = 14
_STEPS_MEASURED, _MICRO_BATCH_TOKENS = 20, 4096


def preview(
    model: str, data: str, *, rows: int | None, html: Path | None, as_json: bool, batch_size: int | None, **options: Any
) -> None:
    chosen = build(DataOptions, options)
    if html is not None:
        _check_destination(html, data, chosen.eval_data)
    info = describe_model(model, trust_remote_code=chosen.trust_remote_code)
    prepared = prepare_data(info, data, chosen, hold_out=bool(chosen.eval_fraction) and not as_json)
    if as_json:
        for notice in prepared.summary.notices:
            print_notice(notice)
        sys.stdout.writelines(_json_lines(prepared.train, rows))
        if html is None:
            return
    view = _describe(info, prepared, rows, batch_size, chosen.seed)
    if not as_json:
        print_preview(console(), view)
    if html is not None:
        _write(html, preview_page(view))


def _json_lines(store: ExampleStore, rows: int | None) -> Iterator[str]:
    for row in islice(store, rows):
        for example in row.examples:
            line = {"row": row.source_row, "input_ids": example.input_ids, "labels": example.labels}
            if example.token_type_ids is not None:
                line["token_type_ids"] = example.token_type_ids
            yield json.dumps(line) + "\n"


def _describe(info: ModelInfo, prepared: Prepared, rows: int | None, batch_size: int | None, seed: int) -> Preview:
    train, objective = prepared.train, prepared.recipe.objective
    lengths = {"Source lengths" if objective == "seq2seq" else "Example lengths": _bins(train.lengths())}
    if objective == "seq2seq":
        lengths["Answer lengths"] = _bins(train.supervised())
    rules = GENERATING if objective in ("causal", "seq2seq", "masked") else LABELLING
    return Preview(
        model=info.name,
        data=prepared.tables.main.name,
        summary=prepared.summary,
        examples=[shown for row in _rows_to_show(train, rows) for shown in _shown(info, prepared, row)],
        lengths=lengths,
        duplicates=_repeated(train, train, "row_key"),
        overlap=[] if prepared.eval is None else _repeated(prepared.eval, train, "input_key"),
        work=_work(train, objective, batch_size or rules.batch_size, seed),
    )


def _rows_to_show(store: ExampleStore, rows: int | None) -> list[int]:
    """The first rows. Unless the user counts them, also the first with each kind of cut."""
    first = range(min(len(store), _ROWS_SHOWN if rows is None else rows))
    if rows is not None:
        return list(first)
    cut = (np.flatnonzero(store.per_row(f"cut_{part}").is_valid().to_numpy())[:1] for part in PARTS)
    return sorted({*first, *(int(row) for found in cut for row in found)})


def _shown(info: ModelInfo, prepared: Prepared, number: int) -> Iterator[ShownExample]:
    row, recipe = prepared.train.row(number), prepared.recipe
    for index, example in enumerate(row.examples):
        cuts = [cut for cut in row.cuts if cut.example == index]
        segments = [
            (kind, elided(text, _CUT_CHARACTERS_SHOWN) if kind == "cut" else text)
            for kind, text in mark(example, cuts, recipe.objective, info.tokenizer, recipe.labels)
        ]
        which = f", example {index + 1} of {len(row.examples)}" if len(row.examples) > 1 else ""
        size = f"{counted(len(example.input_ids), 'token')}, {supervised_items(example, recipe.objective):,} learned"
        lost = f", {sum(cut.tokens for cut in cuts):,} cut" if cuts else ""
        yield ShownExample(f"{row.place}{which}: {size}{lost}", segments)


def _bins(lengths: np.ndarray) -> list[Bin]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = int(round_step(math.ceil((longest - shortest + 1) / _MOST_BINS)))
    start = shortest // width * width
    counts = np.bincount((lengths - start) // width).tolist()
    return [(start + n * width, start + (n + 1) * width - 1, count) for n, count in enumerate(counts)]


def _repeated(store: ExampleStore, source: ExampleStore, key: str) -> list[tuple[str, str]]:
    """The first few rows of `store` whose key is that of another row, in `source`."""
    known, first_rows = np.unique(source.per_row(key).to_numpy(), return_index=True)
    keys = store.per_row(key).to_numpy()
    at = np.searchsorted(known, keys).clip(max=len(known) - 1)
    found = known[at] == keys
    if store is source:
        found &= first_rows[at] != np.arange(len(keys))
    return [(store.place(row), source.place(first_rows[at[row]])) for row in np.flatnonzero(found)[:_PLACES_SHOWN]]


def _work(store: ExampleStore, objective: Objective, batch_size: int, seed: int) -> Work:
    steps = Steps(len(store), batch_size, seed)
    measured, room = min(steps.per_epoch, _STEPS_MEASURED), max(_MICRO_BATCH_TOKENS, store.longest)
    computed: Counter[str] = Counter()
    for step in range(1, measured + 1):
        examples = store.examples(steps.rows_of(step))
        computed[USUAL] += _padded_to_longest(examples, objective)
        computed.update(computed_tokens_by_layout(examples, objective, room))
    return Work(measured, batch_size, dict(computed))


def _padded_to_longest(examples: Sequence[Example], objective: Objective) -> int:
    width = max(len(example.input_ids) for example in examples)
    if objective == "seq2seq":
        width += max(supervised_items(example, objective) for example in examples)
    return width * len(examples)


def _check_destination(html: Path, *inputs: object) -> None:
    if html.is_dir():
        raise BatchwrightError(f"--html {html} is a folder.", f"Name a file, such as {html / 'preview.html'}.")
    if any(isinstance(name, str) and Path(name).resolve() == html.resolve() for name in inputs):
        raise BatchwrightError(f"--html {html} would overwrite the data.", "Name another file.")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BatchwrightError(
            f"Cannot write {path}: {why_unwritable(error)}.", "Give --html another place."
        ) from error
    print_notice(f"Wrote {path}")
