"""Make a batch where the user's collator cannot, so that the faults behind a crash can still be found."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from batchwright.checks.facts import is_sequence
from batchwright.example import IGNORE

_MOST_COLUMNS = 6


def depth(value: Any) -> int:
    """0 for a number, 1 for a list of them, and so on."""
    return 1 + (depth(value[0]) if len(value) else 0) if is_sequence(value) else 0


def holds_text(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(holds_text(item) for item in value.values())
    return holds_text(value[0]) if isinstance(value, list | tuple) and value else isinstance(value, str)


def fields_of(row: Any) -> dict[str, Any]:
    """A row's values by name. Those of a tuple are named by what they look like."""
    if isinstance(row, Mapping):
        return {"labels" if name in ("label", "label_ids") else name: value for name, value in row.items()}
    if hasattr(row, "ids"):
        return {"input_ids": row.ids, "attention_mask": row.attention_mask}
    if not is_sequence(row):
        return {"text": row} if isinstance(row, str) else dict(getattr(row, "__dict__", {}))
    if depth(row) == 1 and not holds_text(row) and not any(is_sequence(value) for value in row):
        return {"input_ids": row}
    return dict(
        zip(_names([np.asarray(value) for value in row if not holds_text(value)], 1), _numeric(row), strict=True)
    )


def _numeric(values: Sequence[object]) -> list[object]:
    return [value for value in values if not holds_text(value)]


def _names(values: Sequence[Any], token_dimensions: int) -> list[str]:
    names: list[str] = []
    for position, value in enumerate(values):
        tokens = getattr(value, "ndim", 0) >= token_dimensions and 0 not in value.shape
        if tokens and "input_ids" not in names:
            name = "input_ids"
        elif tokens and value.shape == values[names.index("input_ids")].shape and 0 <= value.min() <= value.max() <= 1:
            name = "token_type_ids" if "attention_mask" in names else "attention_mask"
        else:
            name = "labels"
        names.append(f"field {position}" if name in names else name)
    return names


def named_batch(batch: object) -> dict[str, object]:
    """A batch's values by name, where the loop's own use of them was not seen."""
    if isinstance(batch, Mapping):
        return fields_of(batch)
    parts = [part for part in (batch if isinstance(batch, list | tuple) else [batch]) if torch.is_tensor(part)]
    return dict(zip(_names(parts, 2), parts, strict=True))


def tensors_in(batch: object) -> dict[Any, Any]:
    """By the path of keys and positions that leads to each."""
    if isinstance(batch, Mapping):
        return {(key, *inner): part for key, value in batch.items() for inner, part in tensors_in(value).items()}
    if isinstance(batch, list | tuple) and len(batch) < 10:
        return tensors_in(dict(enumerate(batch)))
    return {(): batch} if torch.is_tensor(batch) else {}


def rows_of_columns(dataset: Any) -> Any:
    """The rows of a "data set" that is really a set of columns or of splits; None for any other."""
    if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
        return dataset.to_dict("records")
    if isinstance(dataset, Mapping) and dataset and all(isinstance(name, str) for name in dataset):
        first = dataset.get("train", next(iter(dataset.values())))
        if hasattr(first, "column_names"):
            return first
        return [dict(zip(dataset, values, strict=True)) for values in zip(*dataset.values(), strict=False)]
    if isinstance(dataset, list | tuple) and 1 < len(dataset) <= _MOST_COLUMNS and all(map(is_sequence, dataset)):
        same_length = len({len(column) for column in dataset}) == 1
        if same_length and depth(dataset[0]) == 2 and len(dataset[0]) > len(dataset):
            return [fields_of(values) for values in zip(*dataset, strict=True)]
    return None


def pad_rows(rows: Sequence[object], pad: int) -> dict[str, Any] | None:
    """Collate the numbers in the rows, whatever their form."""
    named = [fields_of(row) for row in rows]
    names = [name for name in named[0] if all(holds_numbers(row.get(name)) for row in named)]
    if "input_ids" not in names:
        return None
    return dict(merge([{name: torch.as_tensor(row[name])[None] for name in names} for row in named], pad))


def merge(batches: Sequence[Any], pad: int, name: str = "input_ids") -> Any:
    """Join batches of one row each, padded on the right, in the form that the collator gave them."""
    first = batches[0]
    if isinstance(first, Mapping):
        joined = {key: merge([batch[key] for batch in batches], pad, key) for key in first}
        return same_kind(first, joined)
    if torch.is_tensor(first):
        filler = {"input_ids": pad, "decoder_input_ids": pad, "labels": IGNORE, "label": IGNORE}.get(name, 0)
        shape = [max(sizes) for sizes in zip(*(batch.shape for batch in batches), strict=True)]
        return torch.cat([_grown(batch, shape, filler) for batch in batches]) if shape else sum(batches)
    if isinstance(first, list | tuple) and first and all(getattr(part, "shape", None) == (1,) for part in first):
        return merge([torch.stack(list(batch), dim=1) for batch in batches], pad, name)  # a list, as torch collates it
    if isinstance(first, list | tuple) and any(torch.is_tensor(part) for part in first):
        names = _names(first, 2)
        return [merge(parts, pad, key) for key, parts in zip(names, zip(*batches, strict=True), strict=True)]
    return [item for batch in batches for item in batch] if isinstance(first, list | tuple) else first


def same_kind(batch: object, values: Mapping[str, object]) -> object:
    """A new batch of the same class: a loop may call `.to()` on a BatchEncoding."""
    return type(batch)(dict(values)) if isinstance(batch, dict | UserDict) else dict(values)


def _grown(tensor: torch.Tensor, shape: list[int], filler: int) -> torch.Tensor:
    grown = tensor.new_full([len(tensor), *shape[1:]], filler)
    grown[tuple(slice(size) for size in tensor.shape)] = tensor
    return grown


def holds_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or holds_numbers(value[0])
    return isinstance(value, Number | np.ndarray | torch.Tensor)
