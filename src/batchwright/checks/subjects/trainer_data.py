"""A Trainer's splits, and the columns that it removes although the user's code needs them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from batchwright.checks.findings import Finding, worked
from batchwright.checks.scanning.salvage import rows_of_columns
from batchwright.checks.scanning.splits import Split
from batchwright.checks.subject import Subject
from batchwright.checks.subjects.trainer_step import Stepper


def open_splits(subject: Subject, trainer: Any, stepper: Stepper) -> Iterator[Split]:
    evals = trainer.eval_dataset
    several = isinstance(evals, dict) and all(
        not isinstance(value, list) or _has_rows(value) for value in evals.values()
    )
    named = {f"eval {name}": name for name in evals} if several else {} if evals is None else {"eval": None}
    sources = [("train", trainer.train_dataset, trainer.get_train_dataloader)]
    for name, key in named.items():
        sources.append((name, evals[key] if several else evals, partial(trainer.get_eval_dataloader, key)))
    for name, dataset, make_loader in sources:
        split = _split(subject, trainer, name, dataset, make_loader)
        while split and (column := _needed_column(split, stepper)) is not None:
            _report_dropped(subject, split, column)
            trainer._signature_columns = [*trainer._signature_columns, column]
            split = _split(subject, trainer, name, dataset, make_loader)
        if split is not None:
            yield split
        elif name == "train":
            return


def _has_rows(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], Mapping)


def _split(subject: Subject, trainer: Any, name: str, dataset: Any, make_loader: Callable[[], Any]) -> Split | None:
    role = "train" if name == "train" else "eval"
    more: dict[str, Any] = {"held_out": role == "eval", "for_trainer": True, "place": subject.places.get(role)}
    more["collator_place"] = subject.places.get("collator")
    first = _first_row(dataset)
    try:
        split = Split.of_loader(name, make_loader(), **more)
    except Exception as error:
        if first is None:
            subject.other_crashes.append(error)
            return None
        trainer._set_signature_columns_if_needed()
        if set(first) & set(trainer._signature_columns):
            subject.other_crashes.append(error)
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
        size = trainer.args.per_device_train_batch_size
        split = Split(name=name, dataset=dataset, collate=collate, batch_size=size, **more)
    kept = trainer._signature_columns if trainer.args.remove_unused_columns else None
    dropped = {column: value for column, value in (first or {}).items() if kept and column not in kept}
    return replace(split, dropped_columns=dropped)


def _first_row(dataset: Any) -> Mapping[str, Any] | None:
    with suppress(Exception):
        rows = rows_of_columns(dataset) or dataset
        row = rows[0] if hasattr(rows, "__len__") else next(iter(rows))
        return row if isinstance(row, Mapping) else None
    return None


def _needed_column(split: Split, stepper: Stepper) -> str | None:
    """Hand the collator and the loss dicts that note which absent keys are asked for."""
    if not split.dropped_columns or split.batch_size is None:
        return None
    missed: list[Any] = []

    class Listening(dict[str, Any]):
        def __missing__(self, key: str) -> Any:
            missed.append(key)
            raise KeyError(key)

        def __contains__(self, key: object) -> bool:
            missed.append(key)
            return super().__contains__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

        def pop(self, key: str, *default: Any) -> Any:
            return super().pop(key) if key in self or not default else default[0]

    try:
        rows = next(split.read(split.batch_size))[1]
        kept = [
            Listening({key: value for key, value in row.items() if key not in split.dropped_columns}) for row in rows
        ]
        collate = getattr(split.collate, "data_collator", split.collate)
        stock = type(collate).__module__.startswith(("transformers", "trl"))  # these do without optional columns
        batch = collate([dict(row) for row in kept] if stock else kept)
        if stepper.is_custom and isinstance(batch, Mapping):
            stepper.rehearse(Listening(batch))
            stepper.spy.take()
    except Exception as error:
        if not missed and isinstance(error, KeyError):
            missed += error.args
    return next((key for key in missed if isinstance(key, str) and key in split.dropped_columns), None)


def _report_dropped(subject: Subject, split: Split, column: str) -> None:
    message = (
        f'Your code needs the column "{column}", but Trainer removes it first, because the model has no argument of '
        "that name."
    )
    evidence = f"removed from the {split.name} rows: {', '.join(split.dropped_columns)}"
    fix = worked("TrainingArguments(..., remove_unused_columns=False)  # and remove unused text columns yourself")
    subject.findings.append(Finding("column-dropped", "error", message, evidence, subject.place("arguments"), fix))
