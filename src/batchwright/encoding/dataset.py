"""DATA to stored examples, split for training and evaluation."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Literal

import numpy as np

from batchwright.data.records import Record
from batchwright.data.rows import Row, Splits, Table
from batchwright.data.sources import open_splits
from batchwright.encoding import cache
from batchwright.encoding.hold_out import FEWEST_ROWS, choose_held_out, held_out_size
from batchwright.encoding.inheriting import first_draft
from batchwright.encoding.labelled import listed_labels
from batchwright.encoding.settling import settle_recipe
from batchwright.encoding.store import ExampleStore
from batchwright.encoding.summary import DataSummary, count_overlap, findings, mark, summarize
from batchwright.encoding.tables import encode_table, refuse_unseen_labels
from batchwright.errors import BatchwrightError
from batchwright.model.source import ModelSource
from batchwright.objectives.base import TargetKind
from batchwright.options import DataOptions
from batchwright.recipe import Recipe
from batchwright.reports.progress import OnRows
from batchwright.reports.terminal import print_notice
from batchwright.run.record import RunRecord


@dataclass(frozen=True, kw_only=True)
class Dataset:
    train: ExampleStore
    eval: ExampleStore | None
    recipe: Recipe
    summary: DataSummary
    fingerprint: str
    """A hash of the examples on each side, in order: it changes if content, tokenizer or settings change a token."""
    tables: Splits | None
    """Where each side's rows came from. After a hold-out both are the same table. Launched ranks get None."""

    def rows(self, split: Literal["train", "eval"]) -> Iterator[Record]:
        """The split's source rows, read again, in order."""
        assert self.tables is not None
        store, table = (self.train, self.tables.main) if split == "train" else (self.eval, self.tables.eval)
        if store is None or table is None:
            return
        wanted = set(store.per_row("source_row").to_pylist())
        for number, row in zip(range(max(wanted) + 1), table, strict=False):
            if number in wanted and isinstance(row, Row):
                yield replace(self.recipe.columns.record(row), row=row.values)
        _require_unchanged(table, store.facts["content"])


def prepare_dataset(
    source: ModelSource,
    data: Any,
    options: DataOptions,
    *,
    hold_out: bool = True,
    resumed: RunRecord | None = None,
    on_rows: OnRows = lambda _: None,
) -> Dataset:
    """With `hold_out=False`, no rows are taken from the main split. `resumed` is the record of a run that goes on."""
    splits = open_splits(data, options)
    encoding = _CachedEncoding(source, options, on_rows)
    draft = first_draft(source, splits.main, options, resumed)
    eval_table = _eval_table(splits, draft, options, encoding.notices, hold_out=hold_out)
    recipe, train = encoding.training_rows(splits.main, draft)
    if draft.learns_answers and not draft.columns.conversational and source.tokenizer.chat_template:
        encoding.notices.append("The model's chat template is not used. To learn these rows as chats, pass --as-chat.")
    _check_classes(recipe, train, splits.main, encoding.notices, training=hold_out)
    evaluation = None
    if eval_table is not None:
        evaluation = encoding.eval_rows(eval_table, recipe, skip_unseen_labels=options.max_rows is not None)
    elif hold_out and options.eval_fraction != 0:
        train, evaluation = _hold_out(train, options, encoding.notices)
    held_out = evaluation is not None and eval_table is None
    return Dataset(
        train=train,
        eval=evaluation,
        recipe=recipe,
        summary=_summary(source, recipe, train, evaluation, encoding.notices, held_out=held_out),
        fingerprint=_fingerprint(train, evaluation),
        tables=Splits(splits.main, splits.main if held_out else eval_table),
    )


class _CachedEncoding:
    """Encodes tables through the cache, and gathers what there is to say about them."""

    def __init__(self, source: ModelSource, options: DataOptions, on_rows: OnRows) -> None:
        self._source, self._on_rows, self._skip_bad_rows = source, on_rows, options.bad_rows == "skip"
        self._model = cache.encoding_fingerprint(source)
        self.notices = list(source.notices)

    def training_rows(self, table: Table, draft: Recipe) -> tuple[Recipe, ExampleStore]:
        """The file holds the settled recipe, so rows that are cached are not read to settle it again."""

        def write(file: BinaryIO, content: str) -> None:
            recipe = settle_recipe(self._source, draft, table)
            self._encode(table, recipe, file, content, skip_unseen_labels=False)

        store = self._cached(table, draft, "training", write)
        longest_answer = int(store.supervised().max()) if draft.learns_answers else 0
        return replace(store.recipe, columns=draft.columns, longest_answer=longest_answer), store

    def eval_rows(self, table: Table, recipe: Recipe, *, skip_unseen_labels: bool) -> ExampleStore:
        def write(file: BinaryIO, content: str) -> None:
            if recipe.objective.named_labels and not (self._skip_bad_rows or skip_unseen_labels):
                refuse_unseen_labels(table, recipe)
            self._encode(table, recipe, file, content, skip_unseen_labels=skip_unseen_labels)

        if table.sample:
            recipe.columns.for_table(table, need_target=True)
        return self._cached(table, recipe, ("eval", skip_unseen_labels), write)

    def _encode(self, table: Table, recipe: Recipe, file: BinaryIO, content: str, *, skip_unseen_labels: bool) -> None:
        encode_table(
            self._source,
            table,
            recipe,
            file,
            content=content,
            skip_bad_rows=self._skip_bad_rows,
            skip_unseen_labels=skip_unseen_labels,
            on_rows=self._on_rows,
        )

    def _cached(
        self, table: Table, recipe: Recipe, purpose: object, write: Callable[[BinaryIO, str], None]
    ) -> ExampleStore:
        # The name is part of the key because the file holds each row's place.
        content = table.fingerprint()

        def write_if_unchanged(file: BinaryIO) -> None:
            write(file, content)
            _require_unchanged(table, content)

        key = cache.key_of(content, table.name, self._model, recipe.to_json(), purpose, self._skip_bad_rows)
        store, cache_notices = cache.cached(key, write_if_unchanged)
        found = findings(store, table.name)
        if not len(store):
            raise BatchwrightError(
                "\n".join([f"{table.name} has no usable rows.", *found]), "Mend them, or give other data."
            )
        self.notices += [*table.notices, *recipe.columns.notices, *store.facts["notices"], *found, *cache_notices]
        return store


def _require_unchanged(table: Table, fingerprint: str) -> None:
    if table.fingerprint() != fingerprint:
        raise BatchwrightError(
            f"{table.name} changed while it was being read.", "Let its writer finish, and try again."
        )


def _eval_table(
    splits: Splits, draft: Recipe, options: DataOptions, notices: list[str], *, hold_out: bool
) -> Table | None:
    """What the user asks for goes before an eval split that merely came with the data."""
    if options.eval_data is not None and options.eval_fraction:
        raise BatchwrightError("--eval-data and --eval-fraction both say what to evaluate on.", "Give one of them.")
    if splits.eval is not None and options.eval_data is None and not draft.columns.finds_targets_in(splits.eval):
        notices.append(f"{splits.eval.name} has no targets, so it is not evaluated on. `batchwright predict` reads it.")
        return None
    if splits.eval is None or options.eval_data is not None or options.eval_fraction is None:
        return splits.eval
    if options.eval_fraction and hold_out:
        notices.append(f"{splits.eval.name} is not used, since --eval-fraction holds out training rows instead.")
    return None


def _check_classes(recipe: Recipe, store: ExampleStore, table: Table, notices: list[str], *, training: bool) -> None:
    labels, kind = recipe.labels, recipe.columns.target_kind
    if recipe.objective.named_labels and len(labels) < 2 - (kind is TargetKind.CLASSES):
        cause = f"The rows of {table.name} have {'only the label ' + listed_labels(labels) if labels else 'no labels'}."
        cure = "Check --target. If the file is sorted by label, --max-rows reads too few of them."
        if training:
            raise BatchwrightError(f"{cause} There is nothing to tell apart.", cure)
        notices.append(f"{cause} {cure}")
    elif kind is TargetKind.CLASS and len(store) >= 2 * FEWEST_ROWS:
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
    source: ModelSource,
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
        schema=recipe.columns.schema,
        columns=recipe.columns.describe(),
        max_length=recipe.max_length,
        max_target_length=recipe.max_target_length,
        train=summarize(train),
        eval=None if evaluation is None else summarize(evaluation, with_skipped=not held_out),
        held_out=held_out,
        overlap=overlap,
        shared_context=train.facts["shared_context"],
        example=mark(first.examples[0], cuts, recipe.objective, source.tokenizer, recipe.labels),
        notices=tuple(dict.fromkeys(notices)),
    )


def _fingerprint(train: ExampleStore, evaluation: ExampleStore | None) -> str:
    sides = [store.per_row("row_key").to_numpy().tobytes() for store in (train, evaluation) if store is not None]
    return hashlib.sha256(b"|".join(sides)).hexdigest()


def prepare_for_others(source: ModelSource, data: Any, options: DataOptions) -> Any:
    """A `datasets.Dataset` of every row; or a `DatasetDict`, where the options ask for eval rows."""
    import datasets

    both_sides = options.eval_data is not None or bool(options.eval_fraction)
    options = options if both_sides else replace(options, eval_fraction=0)
    dataset = prepare_dataset(source, data, options, hold_out=both_sides)
    for sentence in dataset.summary.notices:
        print_notice(sentence)
    train = dataset.train.to_dataset()
    if not both_sides:
        return train
    return datasets.DatasetDict(train=train, eval=dataset.eval.to_dataset() if dataset.eval else train.select([]))
