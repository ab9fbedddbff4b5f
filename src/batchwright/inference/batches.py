"""Prompts of unequal length as batches, each of which gives what its rows would alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from batchwright.encoding.encoder import Prompt
from batchwright.model.anatomy import pad_id
from batchwright.model.comparison import Comparison
from batchwright.model.cpu.allocator import keep_freed_memory
from batchwright.model.cpu.layers import use_cpu_kernels
from batchwright.model.patching import Patches
from batchwright.objectives.base import Fields
from batchwright.reports.progress import OnRows
from batchwright.reports.terminal import Notify

Ids = list[int]
Result = TypeVar("Result")

# A batch ends where its next row would be mostly padding.
_LEAST_FILL, _FREE_PADDING = 0.6, 8


@dataclass(frozen=True)
class BatchLimits:
    rows: int = 64
    pass_tokens: int = 2048
    """In one forward pass over whole sequences."""
    cache_bytes: int = 2**30
    """For the keys and values of a batch that is being generated."""


def by_length(lengths: Sequence[int], rows: int, tokens: int, *, growth: int = 0) -> list[list[int]]:
    """Indices, longest first, so that a lack of memory shows at once. Each row will grow by up to `growth` tokens."""
    batches: list[list[int]] = []
    width = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index] + growth
        has_room = batches and len(batches[-1]) < rows and (len(batches[-1]) + 1) * width <= tokens
        if has_room and length + _FREE_PADDING >= _LEAST_FILL * width:
            batches[-1].append(index)
        else:
            batches.append([index])
            width = length
    return batches


def padded(rows: Sequence[Ids], fill: int, device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """[B, L] ids and attention mask. The mask follows the lengths, so `fill` may be a token of the text."""
    width = max(map(len, rows))

    def pad(row: Ids, value: int) -> Ids:
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    ids, mask = [pad(row, fill) for row in rows], [pad([1] * len(row), 0) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def halving(run: Callable[[list[int]], list[Result]], batch: list[int]) -> list[Result]:
    """`run(batch)`, in halves if the device runs out of memory."""
    try:
        return run(batch)
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
    middle = len(batch) // 2
    return halving(run, batch[:middle]) + halving(run, batch[middle:])


@contextmanager
def fast_kernels(model: Any) -> Iterator[None]:
    patches = Patches(model)
    use_cpu_kernels(patches, model, model.device)
    if model.device.type == "cpu":
        patches.enter(keep_freed_memory)
    with patches.applied():
        yield


class Labeller:
    """Batches by length. The first padded row is run again alone, and if that differs, all rows go alone."""

    def __init__(self, model: Any, batch_limits: BatchLimits, notify: Notify) -> None:
        self._model, self._limits, self._notify = model, batch_limits, notify
        self._pads_safely: bool | None = None

    def fields(self, prompts: Sequence[Prompt], read: Callable[[int, Tensor], Fields], on_rows: OnRows) -> list[Fields]:
        """`read` takes a prompt's index and its logits."""

        def run(batch: list[int]) -> list[Fields]:
            return list(map(read, batch, self._checked_logits([prompts[row] for row in batch])))

        results: dict[int, Fields] = {}
        lengths = [len(prompt.input_ids) for prompt in prompts]
        for batch in by_length(lengths, self._limits.rows, self._limits.pass_tokens):
            results.update(zip(batch, halving(run, batch), strict=True))
            on_rows(len(batch))
        return [results[row] for row in range(len(prompts))]

    def _checked_logits(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        if self._pads_safely is not False:
            logits = self._logits(prompts)
            if self._pads_safely or len(prompts[0].input_ids) == len(prompts[-1].input_ids):
                return logits
            self._pads_safely = Comparison.in_use(self._model).agree(logits[-1], self._logits(prompts[-1:])[0])
            if self._pads_safely:
                return logits
            self._notify("This model reads one row at a time: padding changes its result.")
        return [self._logits([prompt])[0] for prompt in prompts]

    def _logits(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        device = self._model.device
        ids, mask = padded([prompt.input_ids for prompt in prompts], pad_id(self._model), device)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if prompts[0].token_type_ids is not None:
            inputs["token_type_ids"] = padded([prompt.token_type_ids or [] for prompt in prompts], 0, device)[0]
        logits = self._model(**inputs).logits.float().cpu()
        return [row[: len(p.input_ids)] if row.ndim == 2 else row for row, p in zip(logits, prompts, strict=True)]
