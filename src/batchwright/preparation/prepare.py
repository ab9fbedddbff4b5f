"""DATA to stored examples, split for training and evaluation."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwright.data.records import Record
from batchwright.data.rows import Row, Splits, Table
from batchwright.data.sources import open_splits
from batchwright.errors import BatchwrightError
from batchwright.model_info import ModelInfo
from batchwright.options.data import DataOptions
from batchwright.preparation import cache
from batchwright.preparation.encoding import Job, Progress
from batchwright.preparation.hold_out import FEWEST_ROWS, choose_held_out, held_out_size
from batchwright.preparation.marking import mark
from batchwright.preparation.recipe import Recipe, plan_recipe
from batchwright.preparation.store import ExampleStore
from batchwright.preparation.summary import DataSummary, count_overlap, findings, summarize
from batchwright.tasks.labels import named


@dataclass(frozen=True, kw_only=True)
class Prepared:
    train: ExampleStore
    eval: ExampleStore | None
    recipe: Recipe
    summary: DataSummary
    fingerprint: str
    """A hash of the examples on each side, in order: it changes if content, tokenizer or settings change a token."""
    tables: Splits
    """Where each side's rows came from. After a hold-out both are the same table."""

    def rows(self, split: Literal["train", "eval"]) -> Iterator[Record]:
        """The split's source rows, read again, in order."""
        store, table = (self.train, self.tables.main) if split == "train" else (self.eval, self.tables.eval)
        if store is None or table is None:
            return
        wanted = set(store.per_row("source_row").to_pylist())
        for number, row in zip(range(max(wanted) + 1), table, strict=False):
            if number in wanted and isinstance(row, Row):
                yield self.recipe.columns.record(row)


def prepare_data(
    info: ModelInfo,
    data: Any,
    options: DataOptions,
    *,
    recipe: Recipe | None = None,
    hold_out: bool = True,
    on_progress: Progress | None = None,
) -> Prepared:
    """A given `recipe` is followed as it is. With `hold_out=False`, no rows are taken from the main split."""
    splits = open_splits(data, options)
    encoder = _Encoder(info, options, on_progress)
    eval_table = _eval_table(splits, options, encoder.notices, hold_out=hold_out)
    if recipe is None:
        recipe, train = encoder.decide(splits.main)
        _check_classes(recipe, train, splits.main, encoder.notices, training=hold_out)
    else:
        train = encoder.follow(splits.main, recipe)
    evaluation = None
    if eval_table is not None:
        evaluation = encoder.follow(eval_table, recipe, skip_unseen_labels=options.max_rows is not None)
    elif hold_out and options.eval_fraction != 0:
        train, evaluation = _hold_out(train, options, encoder.notices)
    held_out = evaluation is not None and eval_table is None
    return Prepared(
        train=train,
        eval=evaluation,
        recipe=recipe,
        summary=_summary(info, recipe, train, evaluation, encoder.notices, held_out=held_out),
        fingerprint=_fingerprint(train, evaluation),
        tables=Splits(splits.main, splits.main if held_out else eval_table),
    )


class _Encoder:
    """Encodes tables through the cache, and gathers what there is to say about them."""

    def __init__(self, info: ModelInfo, options: DataOptions, on_progress: Progress | None) -> None:
        self._info, self._options, self._on_progress = info, options, on_progress
        self._model = cache.model_fingerprint(info)
        self.notices: list[str] = []

    def decide(self, table: Table) -> tuple[Recipe, ExampleStore]:
        recipe = plan_recipe(self._info, table, self._options)
        store = self._encode(table, recipe, decides=True, skip_unseen_labels=False)
        decided = store.facts["settings"]
        longest_answer = int(store.supervised().max()) if recipe.columns.task == "generate" else 0
        recipe = recipe.with_settings(
            labels=tuple(decided["labels"]), newline=decided["newline"], longest_answer=longest_answer
        )
        return recipe, store

    def follow(self, table: Table, recipe: Recipe, *, skip_unseen_labels: bool = False) -> ExampleStore:
        if table.sample:
            recipe.columns.for_table(table, need_target=True)
        return self._encode(table, recipe, decides=False, skip_unseen_labels=skip_unseen_labels)

    def _encode(self, table: Table, recipe: Recipe, *, decides: bool, skip_unseen_labels: bool) -> ExampleStore:
        choices = {
            "decides": decides,
            "skip_bad_rows": self._options.bad_rows == "skip",
            "skip_unseen_labels": skip_unseen_labels,
        }
        job = Job(info=self._info, table=table, recipe=recipe, on_progress=self._on_progress, **choices)
        # The name is part of the key because the file holds each row's place.
        key = cache.key_of(table.fingerprint(), table.name, self._model, recipe.to_json(), choices)
        store, cache_notices = cache.cached(key, job.write)
        found = findings(store, table.name, recipe.settings)
        if not len(store):
            raise BatchwrightError(
                "\n".join([f"{table.name} has no usable rows.", *found]), "Mend them, or give other data."
            )
        self.notices += [*table.notices, *recipe.columns.notices, *store.facts["notices"], *found, *cache_notices]
        return store


def _eval_table(splits: Splits, options: DataOptions, notices: list[str], *, hold_out: bool) -> Table | None:
    """What the user asks for goes before an eval split that merely came with the data."""
    if options.eval_data is not None and options.eval_fraction:
        raise BatchwrightError("--eval-data and --eval-fraction both say what to evaluate on.", "Give one of them.")
    if splits.eval is None or options.eval_data is not None or options.eval_fraction is None:
        return splits.eval
    if options.eval_fraction and hold_out:
        notices.append(f"{splits.eval.name} is not used, since --eval-fraction holds out training rows instead.")
    return None


def _check_classes(recipe: Recipe, store: ExampleStore, table: Table, notices: list[str], *, training: bool) -> None:
    labels = recipe.labels
    if recipe.objective in ("classify", "tag", "multilabel") and len(labels) < 2 - (recipe.objective == "multilabel"):
        cause = f"The rows of {table.name} have {'only the label ' + named(labels) if labels else 'no labels'}."
        cure = "Check --target. If the file is sorted by label, --max-rows reads too few of them."
        if training:
            raise BatchwrightError(f"{cause} There is nothing to tell apart.", cure)
        notices.append(f"{cause} {cure}")
    elif recipe.objective == "classify" and len(store) >= 2 * FEWEST_ROWS:
        used = len(np.unique(store.label_ids()[1]))
        if used > len(store) / 2:
            notices.append(
                f"{len(store):,} rows have {used:,} different labels, too few rows for each. "
                "If the target is free text or a number, pass --task generate or --task regress."
            )


def _hold_out(
    store: ExampleStore, options: DataOptions, notices: list[str]
) -> tuple[ExampleStore, ExampleStore | None]:
    size = held_out_size(len(store), options.eval_fraction)
    held = choose_held_out(store, size, options.seed)
    if not held.any():
        reason = "there are too few" if size == 0 else "the rows share their inputs or have labels of their own"
        notices.append(f"No rows are held out for evaluation: {reason}. Pass --eval-data to give some.")
        return store, None
    if held.sum() != size:
        notices.append(
            f"The held-out rows number {held.sum():,}, not {size:,}: "
            "rows with the same input stay together, and every label stays in training."
        )
    return store.select(np.flatnonzero(~held)), store.select(np.flatnonzero(held))


def _summary(
    info: ModelInfo,
    recipe: Recipe,
    train: ExampleStore,
    evaluation: ExampleStore | None,
    notices: list[str],
    *,
    held_out: bool,
) -> DataSummary:
    overlap = 0 if evaluation is None else count_overlap(train, evaluation)
    if overlap and evaluation is not None:
        sentence = f"The input of {overlap:,} of the {len(evaluation):,} eval rows is also in training"
        notices = [*notices, f"{sentence}, so their scores say little about new rows."]
    first = train.row(0)
    cuts = [cut for cut in first.cuts if cut.example == 0]
    return DataSummary(
        task=recipe.columns.task,
        objective=recipe.objective,
        columns=recipe.columns.describe(),
        max_length=recipe.settings.max_length,
        max_target_length=recipe.settings.max_target_length,
        train=summarize(train),
        eval=None if evaluation is None else summarize(evaluation, with_skipped=not held_out),
        held_out=held_out,
        overlap=overlap,
        preamble=train.facts["preamble"],
        example=mark(first.examples[0], cuts, recipe.objective, info.tokenizer, recipe.labels),
        notices=tuple(dict.fromkeys(notices)),
    )


def _fingerprint(train: ExampleStore, evaluation: ExampleStore | None) -> str:
    sides = [store.per_row("row_key").to_numpy().tobytes() for store in (train, evaluation) if store is not None]
    return hashlib.sha256(b"|".join(sides)).hexdigest()
