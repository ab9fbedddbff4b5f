"""Run the user's collator; where it fails, find out why from the rows, and make a batch another way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from batchwright.checks.findings import worked
from batchwright.checks.scanning import salvage
from batchwright.checks.scanning.ledger import Trouble
from batchwright.checks.scanning.splits import Split
from batchwright.checks.subject import Subject
from batchwright.checks.tokenization import PAD_TOKEN_FIX

EXAMPLES_FIX = """from datasets import Dataset
dataset = Dataset.from_dict({"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels})"""
LABEL_NAMES_FIX = 'dataset = dataset.class_encode_column("label")  # names become ids; set num_labels to match'
SQUEEZE_FIX = """# Give each row one flat list of ids: tokenize one text for each row, without return_tensors.
dataset = dataset.map(lambda row: tokenizer(row["text"], truncation=True))"""


@dataclass
class Fetched:
    numbers: list[int]
    rows: list[Any]
    batch: Any = None
    """None where no batch could be made."""
    error: Exception | None = None
    troubles: list[Trouble] = field(default_factory=list)


def fetch(split: Split, subject: Subject) -> Iterator[Fetched]:
    """Every batch of the split. An error in reading the rows ends it."""
    mended = salvage.rows_of_columns(split.dataset) if split.batch_size else None
    source = split if mended is None else replace(split, dataset=mended, sampler=None, collate=_padder(subject))
    done = 0
    try:
        for numbers, rows in source.read(subject.options.stream_rows):
            fetched = collate(source, numbers, rows, subject)
            if mended is not None:
                fetched.troubles.append(_columns_for_rows(split.dataset))
                if fetched.batch is None and salvage.holds_text(rows[0]):
                    fetched.troubles.append(not_tokenized(rows[0]))
            done = numbers[-1] + 1
            yield fetched
    except Exception as error:
        error.add_note(f"(while reading the {split.name} rows from row {done} on)")
        yield Fetched([], [], error=error)


def collate(split: Split, numbers: list[int], rows: list[Any], subject: Subject) -> Fetched:
    try:
        # Collators may change the rows that they are given, and the rules compare before with after.
        copies = [dict(row) if type(row) is dict else row for row in rows]
        batch = split.collate(copies if split.batch_size else copies[0])
    except Exception as error:
        batch, troubles = _look_past(split, rows, subject)
        return Fetched(numbers, rows, batch, error, troubles)
    fetched = Fetched(numbers, rows, batch)
    if split.for_trainer and not (isinstance(batch, Mapping) and batch):
        fetched.troubles = list(_faults_of_form(split, rows))
        fetched.batch = _attempt(_padder(subject), rows) if fetched.troubles else batch
    elif split.for_trainer and isinstance(rows[0], Mapping) and "labels" not in batch:
        fetched.troubles = list(_empty_labels(rows))  # the default collator drops them all if the first is None
    return fetched


def _empty_labels(rows: list[Any]) -> Iterator[Trouble]:
    if empty := [index for index, row in enumerate(rows) if salvage.fields_of(row).get("labels", 0) is None]:
        fix = 'dataset = dataset.filter(lambda row: row["label"] is not None)'
        yield Trouble("missing-labels", "Some rows have None for a label.", fix, only=empty)


def _padder(subject: Subject) -> Callable[[Any], Any]:
    return lambda rows: salvage.pad_rows(rows, _pad_id(subject))


def _pad_id(subject: Subject) -> int:
    return getattr(subject.encoding_tokenizer, "pad_token_id", None) or 0


def _attempt(function: Callable[[Any], Any], rows: list[Any]) -> Any:
    with suppress(Exception):
        return function([dict(row) if isinstance(row, Mapping) else row for row in rows])
    return None


def _look_past(split: Split, rows: list[Any], subject: Subject) -> tuple[Any, list[Trouble]]:
    """Remove one suspect after another, until the collator works."""
    troubles = list(_faults_of_form(split, rows))
    if troubles:
        return _attempt(_padder(subject), rows), troubles
    if (extra := _text_columns(rows)) and _attempt(split.collate, rows[:1]) is None:
        trimmed = [{name: value for name, value in row.items() if name not in extra} for row in rows]
        if _attempt(split.collate, trimmed[:1]) is not None:
            rows = trimmed
            message = f"The rows still hold {_listed(extra)}, which {split.collator_name} cannot make into tensors."
            troubles.append(Trouble("unexpected-column", message, worked(f"dataset = dataset.remove_columns({extra})")))
    if troubles and (batch := _attempt(split.collate, rows)) is not None:
        return batch, troubles
    singles = [_attempt(split.collate, [row]) for row in rows]
    if all(single is not None for single in singles) and (ragged := _ragged(split, rows, singles, subject)):
        with suppress(Exception):
            return salvage.merge(singles, _pad_id(subject)), [*troubles, ragged]
        troubles.append(ragged)
    elif getattr(subject.encoding_tokenizer, "pad_token", "") is None and _works_with_pad_token(split, rows, subject):
        troubles.append(_no_pad_token(split))
    return _attempt(_padder(subject), rows), troubles


def _faults_of_form(split: Split, rows: list[Any]) -> Iterator[Trouble]:
    """Faults that the rows show by themselves. A collator of the user's own may expect any form, so it is spared."""
    first = salvage.fields_of(rows[0])
    stock = type(getattr(split.collate, "data_collator", split.collate)).__module__.startswith(("transformers", "trl"))
    stock |= split.collator_name in ("default_data_collator", "torch_default_data_collator")
    from_torch = split.collator_name == "default_collate"
    if not (stock or from_torch):
        return
    if "input_ids" not in first and salvage.holds_text(first | split.dropped_columns) and not _has_tokens(first):
        yield not_tokenized(first | split.dropped_columns)
    elif stock and not isinstance(rows[0], Mapping):
        kind = type(rows[0]).__name__
        message = f"Each row is a {kind}, but {split.collator_name} needs a dict that names the model's arguments."
        yield Trouble("dataset-not-examples", message, EXAMPLES_FIX)
    elif salvage.depth(first.get("input_ids")) > 1:
        yield Trouble("extra-dimension", "Each row's input_ids is a list of lists, not a list of ids.", SQUEEZE_FIX)
    labels = [salvage.fields_of(row).get("labels") for row in rows]
    if texts := [index for index, label in enumerate(labels) if salvage.holds_text(label)]:
        message = f"The labels are text, such as {str(labels[texts[0]])[:40]!r}; the model needs numbers."
        if "input_ids" in first and stock:
            yield Trouble("label-type-mismatch", message, LABEL_NAMES_FIX, only=texts)
    yield from _empty_labels(rows)


def _has_tokens(fields: dict[str, Any]) -> bool:
    return any(
        salvage.holds_numbers(value) and salvage.depth(value) and "ids" in name for name, value in fields.items()
    )


def not_tokenized(fields: Mapping[str, Any]) -> Trouble:
    column = next((name for name, value in fields.items() if isinstance(value, str)), "text")
    message = f"The rows are raw text: they hold {_listed(list(fields))}, and no input_ids."
    fix = f"dataset = dataset.map(lambda rows: tokenizer(rows[{column!r}], truncation=True), batched=True)"
    return Trouble("dataset-not-tokenized", message, fix)


def _columns_for_rows(dataset: Any) -> Trouble:
    kind = type(dataset).__name__
    if kind.endswith("DatasetDict"):
        message = f"The data set is a {kind} of the splits {_listed(list(dataset))}, not one of those splits."
        return Trouble("dataset-not-examples", message, f"dataset = dataset[{next(iter(dataset))!r}]")
    message = f"The data set is a {kind} of columns, so indexing it by a number does not give one example."
    fix = "from datasets import Dataset\ndataset = Dataset.from_pandas(frame)" if kind == "DataFrame" else EXAMPLES_FIX
    return Trouble("dataset-not-examples", message, fix)


def _text_columns(rows: list[Any]) -> list[str]:
    if not isinstance(rows[0], Mapping):
        return []
    return [name for name, value in rows[0].items() if not salvage.holds_numbers(value)]


def _ragged(split: Split, rows: list[Any], singles: list[Any], subject: Subject) -> Trouble | None:
    """Each row collates alone, so the cause lies between them."""
    named = [salvage.fields_of(row) for row in rows]
    if not any(salvage.is_sequence(value) for value in named[0].values()):
        named = [{name: value[0] for name, value in _tensors(single).items()} for single in singles]
    lengths = {name: {len(row[name]) for row in named if salvage.is_sequence(row.get(name))} for name in named[0]}
    uneven = [name for name, sizes in lengths.items() if len(sizes) > 1]
    if not uneven:
        return None
    if getattr(subject.encoding_tokenizer, "pad_token", "") is None and _works_with_pad_token(split, rows, subject):
        return _no_pad_token(split)
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    others = [name for name in uneven if name not in inputs]
    if others and isinstance(rows[0], Mapping):
        bare = [{name: row[name] for name in inputs if name in row} for row in rows]
        uneven = uneven if _attempt(split.collate, bare) is None else others
    message = f"Rows differ in length, and {split.collator_name} does not pad {_listed(uneven)}."
    return Trouble("ragged-batch", message, "# Pad every field in the collator: ids with the pad id, labels with -100.")


def _tensors(batch: Any) -> dict[str, Any]:
    return {name: value for name, value in salvage.named_batch(batch).items() if getattr(value, "ndim", 0)}


def _works_with_pad_token(split: Split, rows: list[Any], subject: Subject) -> bool:
    tokenizer = subject.encoding_tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    try:
        return _attempt(split.collate, rows) is not None
    finally:
        tokenizer.pad_token = None


def _no_pad_token(split: Split) -> Trouble:
    message = f"{split.collator_name} pads the rows, but the tokenizer has no pad token."
    return Trouble("no-pad-token", message, worked(PAD_TOKEN_FIX))


def _listed(names: list[str]) -> str:
    return ", ".join(map(str, names)) or "nothing"
