"""Training steps as a stock loop takes them, with transformers' own collators and loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from batchwright.example import Example, padded_rows
from batchwright.heads import Head
from batchwright.model.anatomy import on_device, pad_id
from batchwright.model.device.hardware import DTYPES
from batchwright.training.run import Settings

if TYPE_CHECKING:
    from batchwright.model_types import Model

Inputs = dict[str, Any]
Collate = Callable[[Any, Head, Sequence[Example]], Inputs]


def padded(model: Model, head: Head, examples: Sequence[Example]) -> Inputs:
    arrays = {
        "input_ids": padded_rows([example.input_ids for example in examples], pad_id(model)),
        "attention_mask": padded_rows([[1] * len(example.input_ids) for example in examples], 0),
        "labels": head.stacked([example.labels for example in examples]),
    }
    return {name: on_device(array, model.device) for name, array in arrays.items()}


def padding_free(model: Model, head: Head, examples: Sequence[Example]) -> Inputs:
    """One row with no mask, in which transformers finds the examples by their positions."""
    batch = transformers.DataCollatorWithFlattening()(
        [{"input_ids": e.input_ids, "labels": e.labels} for e in examples]
    )
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


@contextmanager
def at_precision(model: Model, precision: str) -> Iterator[None]:
    """Without cuDNN's attention, which builds a plan for each new shape. That would flatter us, and take minutes."""
    if precision == "fp32":
        yield
        return
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.autocast(model.device.type, DTYPES[precision]), sdpa_kernel(kernels):
        yield


def summed_loss(model: Model, head: Head, examples: Sequence[Example], collate: Collate = padded) -> Tensor:
    mean: Tensor = model(**collate(model, head, examples)).loss
    return mean * sum(map(head.items, examples))


class StockLoop:
    """Autocast, accumulation, clipping and fused AdamW, as in `Trainer`. It never waits to read the loss."""

    def __init__(self, model: Model, head: Head, settings: Settings, collate: Collate, rows: int) -> None:
        """`rows` go through the model at a time."""
        self._model = model
        self._head = head
        self._settings = settings
        self._collate = collate
        self._rows = rows
        self._optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=settings.precision == "fp16")

    def step(self, examples: Sequence[Example]) -> None:
        items = sum(map(self._head.items, examples))
        for first in range(0, len(examples), self._rows):
            with at_precision(self._model, self._settings.precision):
                loss = summed_loss(self._model, self._head, examples[first : first + self._rows], self._collate)
            self._scaler.scale(loss / items).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._settings.max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
