"""A collator for other people's loops: pads any task's examples, and changes nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchwright.errors import BatchwrightError
from batchwright.example import IGNORE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LABEL_NAMES = ("labels", "label", "label_ids")


class Collator:
    """Pad a list of examples into one batch, for `Trainer` or a `DataLoader`.

    Pads on the right to the longest example. Labels are kept as given: lists of integers are token labels and are
    padded with -100, a class id or a score is stacked, and so is a list of floats (multi-label). Padding is masked by
    position, so the tokenizer needs no pad token and one equal to EOS does no harm.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, pad_to_multiple_of: int | None = None) -> None:
        if not hasattr(tokenizer, "pad_token_id"):
            raise BatchwrightError(f"Collator was given a {type(tokenizer).__name__}.", "Pass the model's tokenizer.")
        self._pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)
        self._multiple = pad_to_multiple_of or 1

    def __call__(self, examples: Sequence[Mapping[str, object]]) -> dict[str, Tensor]:
        fields = _fields(examples)
        lengths = [len(ids) for ids in fields["input_ids"]]
        fields.setdefault("attention_mask", [torch.ones(length, dtype=torch.long) for length in lengths])
        return {name: self._batch(name, values, lengths) for name, values in fields.items()}

    def _batch(self, name: str, values: list[Tensor], lengths: list[int]) -> Tensor:
        if name in ("attention_mask", "token_type_ids", "position_ids"):
            for index, (value, length) in enumerate(zip(values, lengths, strict=True)):
                if value.shape != (length,):
                    raise _malformed(index, name, value, f"It needs one entry for each of the {length} input_ids.")
        sequences = all(value.ndim == 1 for value in values)
        per_token = sequences and [len(value) for value in values] == lengths
        floats = any(value.is_floating_point() for value in values)
        if name == "labels" and sequences and not floats:
            return self._padded(values, IGNORE, round_up=per_token)
        if name != "labels" and (per_token or (sequences and name.startswith("decoder_"))):
            return self._padded(values, self._pad_id if name.endswith("input_ids") else 0, round_up=per_token)
        for index, value in enumerate(values):
            if value.shape != values[0].shape:
                raise _malformed(index, name, value, f"Give it the shape that example 0 has, {tuple(values[0].shape)}.")
        return torch.stack([value.float() if floats else value for value in values])

    def _padded(self, values: list[Tensor], fill: int, *, round_up: bool) -> Tensor:
        width = max(len(value) for value in values)
        width += -width % self._multiple if round_up else 0
        return torch.stack([torch.nn.functional.pad(value, (0, width - len(value)), value=fill) for value in values])


def _fields(examples: Sequence[Mapping[str, object]]) -> dict[str, list[Tensor]]:
    if isinstance(examples, Mapping) or len(examples) == 0:
        raise BatchwrightError("The collator was not given a list of examples.", "Pass one dict for each example.")
    for index, example in enumerate(examples):
        if not isinstance(example, Mapping):
            raise BatchwrightError(
                f"Example {index} of the batch is a {type(example).__name__}, not a dict.",
                "Make each example a dict with input_ids and labels; batchwright.prepare() does that.",
            )
        if "input_ids" not in example:
            raise BatchwrightError(
                f"Example {index} of the batch has no input_ids, only {list(example)}.",
                "Tokenize the data set first; batchwright.prepare() does that.",
            )
        if odd := set(example) ^ set(examples[0]):
            raise BatchwrightError(
                f"Examples 0 and {index} of the batch differ in the fields {sorted(odd)}.",
                "Give every example the same fields.",
            )
    label_name = next((name for name in _LABEL_NAMES if name in examples[0]), None)
    return {
        "labels" if name == label_name else name: [_tensor(i, name, e[name]) for i, e in enumerate(examples)]
        for name in examples[0]
    }


def _tensor(index: int, name: str, value: object) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BatchwrightError(
            f"In example {index} of the batch, {name!r} is not a number or a flat list of numbers: {value!r:.60}",
            "Encode that field as numbers, or remove the column.",
        ) from error
    if name == "input_ids" and (tensor.ndim != 1 or len(tensor) == 0 or tensor.is_floating_point()):
        raise _malformed(index, name, tensor, "It must be one flat, non-empty list of ids: drop return_tensors='pt'.")
    if name in _LABEL_NAMES and tensor.ndim > 1:
        raise _malformed(index, name, tensor, "It must be one number or one flat list: drop return_tensors='pt'.")
    return tensor.float() if tensor.is_floating_point() and tensor.numel() else tensor.long()


def _malformed(index: int, name: str, value: Tensor, cure: str) -> BatchwrightError:
    return BatchwrightError(f"In example {index} of the batch, {name!r} has shape {tuple(value.shape)}.", cure)
